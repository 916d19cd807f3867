"""The figures of an evaluation, against formulas that share nothing with the views."""

import random
from itertools import combinations
from math import comb, sqrt
from statistics import fmean, stdev

import pytest

from rollbook_core.types import ENDING, Score, Verdict
from rollbook_storage.queries import curves, reports
from rollbook_storage.runs.pass_rules import choose_rules, record_rules
from tests.support.evaluations import evaluate, held_out_sets, verdict

FAILED = Verdict(None, (Score("f", "1", None, "it broke"),))


def entries(**weights):
    return [{"name": name, "weight": weight} for name, weight in weights.items()]


def figures(played, eval_id):
    return {name: vars(each) for name, each in curves.metrics_of(played.run, eval_id).items()}


def summary(by_task):
    error = pytest.approx(stdev(by_task) / sqrt(len(by_task)))
    return {"value": pytest.approx(fmean(by_task)), "stderr": error, "tasks": len(by_task)}


def test_every_metric_agrees_with_the_rows_and_pass_at_k_with_all_subsets(play):
    played, draw = play(1, 0, 10), random.Random(1)
    [dataset] = held_out_sets(played, eval=20).values()
    record_rules(played.run, choose_rules(entries(format=1, f=1), {}))

    def rollout(skill):
        if draw.random() < 0.15:
            return FAILED
        return verdict(f=float(draw.random() < skill), format=float(draw.random() < 0.8))

    table = [[rollout(task / 20) for _ in range(6)] for task in range(19)] + [[FAILED] * 6]
    ending = lambda: draw.choice(["stop", "length"])  # noqa: E731
    eval_id = evaluate(
        played, dataset, table, lambda: {"reply": [7] * draw.randint(1, 9), "ending": ending()}
    )

    def by_task(column, function="f"):
        tasks = {}
        for task, value in played.query(
            f"""SELECT task_id, {column} FROM trajectories JOIN scores USING (trajectory_id)
                WHERE function = '{function}' AND {column} IS NOT NULL"""
        ):
            tasks.setdefault(task, []).append(value)
        return list(tasks.values())

    columns = {
        "reward": ["reward"],
        "reward/f": ["value"],
        "reward/format": ["value", "format"],
        "completion_tokens": ["completion_tokens"],
        "truncated_ratio": ["ending = 'length'"],
    }
    expected = {name: summary(list(map(fmean, by_task(*how)))) for name, how in columns.items()}
    for k in range(1, 7):
        enough = [scores for scores in by_task("value") if len(scores) >= k]
        expected[f"pass@{k}"] = summary([fmean(map(any, combinations(x, k))) for x in enough])

    assert figures(played, eval_id) == expected
    assert expected["pass@6"]["tasks"] < expected["pass@1"]["tasks"] == 19
    [line] = reports.evals(played.run)
    assert (line["reward"], line["tasks"], line["unscored"]) == (expected["reward"]["value"], 19, 1)
    assert line["rollouts"] == sum(each.reward is not None for row in table for each in row)
    assert curves.compare(played.run, [line]).points[0].reward == expected["reward"]["value"]


def test_pass_at_k_holds_for_many_rollouts(play):
    played, n, passes = play(1, 0, 10), 300, [0, 1, 150, 300]
    [dataset] = held_out_sets(played, eval=len(passes)).values()

    eval_id = evaluate(played, dataset, [[1.0] * c + [0.0] * (n - c) for c in passes])

    found = {name: each for name, each in figures(played, eval_id).items() if "@" in name}
    assert found == {
        f"pass@{k}": summary([1 - comb(n - c, k) / comb(n, k) for c in passes])
        for k in (*range(1, 11), 16, 32, 50, 64, 100, 128, 256, n)
    }


@pytest.mark.parametrize(
    ("rewards", "first"),
    [
        (entries(format=2, last_number=1), "last_number"),
        (entries(mine=1, math=2), "math"),
        (entries(tags=1, is_int=1, correctness_reward=1), "correctness_reward"),
        (entries(logged=0, penalised=-1, length=0.1), "length"),
        ([{"name": "format", "label": "tidy", "weight": 1}, *entries(iou=1)], "iou"),
    ],
)
def test_the_reward_for_the_answer_decides_a_pass(rewards, first):
    assert choose_rules(rewards, {})[0].function == first


def test_a_pass_follows_the_runs_rules_and_a_failure_is_no_zero(play):
    played = play(1, 0, 10)
    [dataset] = held_out_sets(played, eval=5).values()
    rollouts = [
        verdict(math=1.0, code=None, format=0.0, judge=0.9),
        verdict(math=None, code=1.0, format=1.0, judge=0.2),
        verdict(math=0.5, code=1.0, format=1.0, judge=0.9),
        Verdict(0.0, (Score(ENDING, "2", 0.0),)),  # an episode that hit a limit
        Verdict(1.0, (Score("math", "1", 1.0), Score("judge", "1", None, "no answer"))),
    ]
    evaluate(played, dataset, [[each] for each in rollouts])

    def passes(**thresholds):
        rewards = entries(format=1, math=1, code=1, judge=0)
        record_rules(played.run, choose_rules(rewards, thresholds))
        query = "SELECT value FROM eval_task_metrics WHERE name = 'pass@1' ORDER BY task_id"
        return [value for (value,) in played.query(query)]

    assert passes() == [1, 1, 0, 0, 1]
    assert passes(math=0.5) == [1, 1, 1, 0, 1]
    assert passes(judge=0.5, format=1) == [0, 0, 1, 0]


def test_metrics_show_only_whole_evaluations_of_surviving_versions(play):
    played = play(1, 0, 10)
    sets = held_out_sets(played, math=2, code=1)
    evaluate(played, sets["math"], [[1.0], [1.0]])
    played.step()
    evaluate(played, sets["code"], [[0.25]])
    played.step(eval_dataset_id=sets["math"])
    played.submit(played.sampler.claim(2, 3, 2)[-1:])
    played.score()
    query = "SELECT step, eval_set, value, stderr FROM eval_metrics WHERE name = 'reward'"

    assert sorted(played.query(query)) == [(0, "math", 1, 0), (1, "code", 0.25, None)]
    played.restart_learner()
    assert played.query(query) == [(0, "math", 1, 0)]
