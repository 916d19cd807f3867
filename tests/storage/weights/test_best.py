"""Which version is the best, and what is kept for it."""

import pytest

from rollbook_storage.queries import curves, reports
from rollbook_storage.queues import evals
from rollbook_storage.weights.best import best_version, best_versions, better_than
from tests.support.evaluations import evaluate, held_out_sets


def evaluated_steps(played, sets, steps, *, checkpoints=()):
    """Take a step for each mapping from a set's name to its tasks' rewards."""
    for rewards in steps:
        played.step(checkpoint=played.version.step + 1 in checkpoints)
        for name, by_task in rewards.items():
            evaluate(played, sets[name], [[each] for each in by_task])


@pytest.mark.parametrize("store", ["embedded"], indirect=True)
@pytest.mark.parametrize(
    ("steps", "best"),
    [
        ([{"a": [0.1, 0.2, 0.3]}, {"a": [0.3, 0.2, 0.1]}, {"a": [0, 0, 0]}], 2),  # a tie
        ([{"a": [1, 1, 0]}, {"a": [0.9, 0.9, None]}], 1),  # only its hard task is missing
        ([{"a": [0.5, 0.5, 0.5]}, {"a": [1, None, None]}], 1),  # a judge was mostly away
        ([{"a": [0, 0, 0], "b": [1]}, {"a": [1, 1, 0], "b": [0]}], 1),  # sets weigh the same
        ([{"a": [0, 0, 0], "b": [0]}, {"a": [1, 1, 1]}], 1),  # it lacks a set
    ],
)
def test_versions_are_compared_on_the_same_tasks(play, steps, best):
    played = play(1, 0, 10)
    evaluated_steps(played, held_out_sets(played, a=3, b=1), steps)
    assert best_version(played.run).step == best


def test_what_may_yet_be_the_best_is_kept(play):
    played = play(1, 0, 10)
    sets = held_out_sets(played, a=1)
    evaluate(played, sets["a"], [[0.9]])
    steps = [{"a": [reward]} for reward in (0.5, 0.1, 0.7, 0.2)]
    evaluated_steps(played, sets, steps, checkpoints=[2])
    played.step(eval_dataset_id=sets["a"])

    with played.run.read() as db:
        assert best_versions(db, played.run) == {1, 3, 5}
    assert best_version(played.run).step == 3
    played.restart_learner()
    assert (best := best_version(played.run)).step == 1
    assert better_than(played.run, best).step == 0


def test_a_curve_goes_on_when_its_set_is_renamed_and_another_is_added(play):
    played = play(1, 0, 10)
    ids = held_out_sets(played, eval=1, code=1)
    evaluated_steps(played, ids, [{"eval": [1]}, {"eval": [0]}])

    evals.start_curve(played.run, sets := {"math": ids["eval"], "code": ids["code"]}, {})
    evaluated_steps(played, sets, [{"math": [0.5], "code": [1]}])
    evals.request_extra_evals(played.run, {"eval": ids["eval"]}, 3, {})  # it keeps its name

    found = curves.comparable_curves(played.run, reports.evals(played.run))
    by_set = {name: [point.reward for point in curve.points] for name, curve in found.items()}
    assert by_set == {"math": [1, 0, 0.5], "code": [1]}
    newest = {each["eval_set"]: each["reward"] for each in curves.newest_evals(played.run)}
    assert newest == {"math": 0.5, "code": 1}
    evals.start_curve(played.run, sets, {"num_generations": 2})
    assert best_version(played.run) is None
