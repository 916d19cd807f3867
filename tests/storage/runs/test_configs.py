"""Each step is on record with the config that trained it."""

from rollbook_storage.runs.configs import ConfigSpan, config_spans


def test_steps_are_grouped_by_config_without_those_skipped_or_undone(play):
    played = play(1, 0)
    played.lifecycle.record_config({"lr": 1}, {"reward_versions": {"f": "1"}})
    played.step()
    played.step(checkpoint=True)
    played.lifecycle.record_config({"lr": 2}, {})
    played.step()
    played.restart_learner()
    played.lifecycle.record_config({"lr": 3}, {"reward_versions": {"f": "2"}})
    played.step(skip_reason="non_finite_gradient")
    played.step()
    played.step()

    assert config_spans(played.run, last_step=4) == [
        ConfigSpan(1, 2, {"lr": 1, "versions": {}}, {"f": "1"}),
        ConfigSpan(4, 4, {"lr": 3, "versions": {}}, {"f": "2"}),
    ]
