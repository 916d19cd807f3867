"""An evaluation is of one version, and compared figures share their tasks and settings."""

import random
from statistics import fmean

import pytest

from rollbook_core.types import Score, Task, Verdict
from rollbook_storage.queries import curves, reports
from rollbook_storage.queues import evals
from rollbook_storage.queues.evals import request_eval
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from rollbook_storage.weights import versions


def held_out(played, count=3):
    tasks = [Task(str(i), "question") for i in range(count)]
    return add_dataset(played.run, "eval", "eval.jsonl", "digest", tasks, played.order)


def add_eval(run, prompts, name="held-out"):
    content = [Task(f"e{i}", prompt) for i, prompt in enumerate(prompts)]
    return add_dataset(run, "eval", f"{name}.jsonl", name, content, TaskOrder(None))


def evaluate(played, rewards):
    played.submit([work for work in played.claim() if work.split == "eval"])
    claimed = played.rewarder.claim(1000)
    verdicts = {
        lease: {g.records[0].id: Verdict(r := rewards[g.position], (Score("f", "1", r),))}
        for lease, g in claimed.items()
    }
    played.rewarder.submit(verdicts)


def test_an_evaluation_is_of_one_version_and_shows_only_when_whole(play):
    played = play(1, 1, 2)
    dataset = held_out(played)
    played.fill()
    played.commit(eval_dataset_id=dataset)
    played.commit()

    assert versions.wanted_version(played.run) == 1
    assert played.sampler.claim(2, 100, 2) == []
    *most, last = played.sampler.claim(1, 100, 2)
    assert versions.wanted_version(played.run) == 2
    played.submit(most, version=1)
    played.score(lambda _: 1.0)
    assert played.query("SELECT * FROM evals") == []
    assert played.lifecycle.has_sampling_left()
    played.sampler.skip(last.lease, "prompt_too_long")

    assert played.query("SELECT step, reward, tasks, unscored FROM evals") == [(1, 1.0, 2, 1)]
    assert not played.lifecycle.has_sampling_left()
    assert request_eval(played.run, dataset, 1) == reports.evals(played.run)[0]["eval_id"]
    assert played.learner.scored_groups() == []


def test_compared_means_are_over_the_tasks_that_always_got_a_score(play):
    played, draw = play(1, 0, 10), random.Random(0)
    dataset = add_eval(played.run, [f"q{i}" for i in range(30)])
    table = [[None if draw.random() < 0.3 else draw.random() for _ in range(30)] for _ in range(3)]
    for rewards in table:
        evals.request_extra_evals(played.run, {"eval": dataset}, 0, {})
        evaluate(played, rewards)
    common = [i for i in range(30) if all(rewards[i] is not None for rewards in table)]

    curve = curves.compare(played.run, reports.evals(played.run))

    assert curve.positions == common
    expected = [fmean(rewards[i] for i in common) for rewards in table]
    assert [point.reward for point in curve.points] == pytest.approx(expected)


def test_the_curve_has_one_set_of_tasks_and_settings(play):
    played = play(1, 0, 10)
    own, other = add_eval(played.run, ["a", "b"]), add_eval(played.run, ["c"], "other")
    warm, cold = {"temperature": 1.0}, {"temperature": 0.0}
    on_curve = "SELECT on_curve FROM evals ORDER BY eval_id"
    evals.start_curve(played.run, {"eval": own}, warm)
    evals.request_eval(played.run, own, 0)
    evaluate(played, [1.0, 1.0])
    for dataset, settings in ((other, warm), (own, cold), (own, warm)):
        evals.request_extra_evals(played.run, {"eval": dataset}, 0, settings)
        evaluate(played, [0.0, 0.0])
    assert played.query(on_curve) == [(1,), (0,), (0,), (1,)]
    names = played.query("SELECT eval_set FROM evals ORDER BY eval_id")
    assert names == [("eval",), ("eval-2",), ("eval",), ("eval",)]

    # This one is interrupted, and must not be finished at another temperature.
    evals.request_extra_evals(played.run, {"eval": own}, 0, warm)
    evals.start_curve(played.run, {"eval": own}, cold)
    evaluate(played, [0.0, 0.0])
    assert played.query(on_curve) == [(0,), (0,), (1,), (0,)]
