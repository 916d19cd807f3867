"""Each step is on record with the config that trained it."""

from rollbook_storage.runs.configs import Stretch, stretches


def test_steps_are_grouped_by_config_without_those_skipped_or_undone(play):
    played = play(1, 0)
    played.lifecycle.describe({"lr": 1}, {"reward_versions": {"f": "1"}})
    played.step()
    played.step(checkpoint=True)
    played.lifecycle.describe({"lr": 2}, {})
    played.step()
    played.restart_learner()
    played.lifecycle.describe({"lr": 3}, {"reward_versions": {"f": "2"}})
    played.step(skip_reason="non_finite_gradient")
    played.step()
    played.step()

    assert stretches(played.run, last_step=4) == [
        Stretch(1, 2, {"lr": 1, "versions": {}}, {"f": "1"}),
        Stretch(4, 4, {"lr": 3, "versions": {}}, {"f": "2"}),
    ]
