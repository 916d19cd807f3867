"""The rewarder's loop, and when it stops a run."""

import threading

import pytest

from rollbook_core.errors import RunError
from rollbook_core.types import Score, Verdict
from rollbook_rewarder.worker import FailureMonitor, Rewarder
from rollbook_storage.queues.groups import insert_trajectories
from rollbook_storage.queues.scoring import ScoringQueue
from rollbook_storage.runs.workers import WorkerSession
from tests.rewarder.support import (
    SETTINGS,
    column,
    embedded_only,
    entries,
    running_rewarders,
    sampled_run,
    score_all,
    scorer_of,
    sql,
    statuses,
    stored_rewards,
    task_of,
    trajectory,
    until,
)

GOOD, BAD = Verdict(1, ()), Verdict(None, (Score("format", "1", None, "boom"),))


def test_replicas_score_every_trajectory_once(store):
    run = sampled_run(store, [(task_of(n), [str(n), "no"]) for n in range(30)])
    score_all(run, "last_number", "reward_think_length", replicas=2, max_groups=4)
    assert stored_rewards(run) == [1, 0] * 30
    assert sql(run, "SELECT function, version, count(*) FROM scores GROUP BY 1, 2 ORDER BY 1") == [
        ("last_number", "2", 60),
        ("reward_think_length", "2", 60),
    ]


@embedded_only
def test_a_rewarder_refuses_to_start_with_an_edited_reward(store):
    run = sampled_run(store, [(task_of(1), ["1"])])
    with run.change() as db:
        run.update(db, identity={"reward_versions": {"last_number": "old"}})
    with pytest.raises(RunError, match="last_number was edited"):
        Rewarder(run, entries("last_number"), SETTINGS).run()
    assert statuses(run) == ["sampled"]


def test_a_failure_is_null_and_a_repaired_group_scores_only_its_new_rollouts(store, plugin):
    name = plugin("def f(completion, completion_ids): return int(completion) + sum(completion_ids)")
    run = sampled_run(store, [(task_of(), ["1", "x"])])
    score_all(run, name)
    with run.change() as db:
        insert_trajectories(db, {1: [trajectory("3")]})
    sql(run, "UPDATE rb_groups SET status = 'sampled'")
    score_all(run, name)
    assert stored_rewards(run) == [16, None, 18]
    assert sql(run, "SELECT status, reason FROM trajectories WHERE reward IS NULL") == [
        ("failed", "no_score")
    ]
    assert column(run, "error FROM scores WHERE value IS NULL")[0].startswith("ValueError")


@embedded_only
def test_a_function_that_always_raises_stops_the_run_with_its_errors_stored(store, plugin):
    run = sampled_run(store, [(task_of(), list("abcd"))] * 4)
    name = plugin("def f(completion): raise KeyError('level')")
    with pytest.raises(RunError, match=r"100% of the rewards .* KeyError: 'level'"):
        Rewarder(run, entries(name), SETTINGS).run()
    assert sql(run, "SELECT count(value), count(error) FROM scores") == [(0, 16)]


@embedded_only
def test_a_slow_group_holds_up_no_other_and_is_given_back_on_stopping(store, judge):
    released = threading.Event()
    judge.script = lambda body: ("slow" not in str(body) or released.wait(60)) and "score: 1"
    run = sampled_run(store, [(task_of("a"), [text]) for text in ("slow", "b", "c")])
    with running_rewarders(run, "llm", judge=judge.settings(), max_groups=2):
        until(lambda: statuses(run) == ["scoring", "scored", "scored"])
    released.set()
    assert statuses(run) == ["sampled", "scored", "scored"]


def test_a_rewarder_that_lost_its_lease_cannot_write(store):
    run = sampled_run(store, [(task_of(1), ["1"])])
    with WorkerSession(run, "rewarder") as late:
        [lease] = ScoringQueue(late).claim(1)
        sql(run, "UPDATE rb_workers SET expires_at = 0")
        score_all(run, "last_number")
        assert ScoringQueue(late).submit({lease: {1: Verdict(0, ())}}) == set()
    assert stored_rewards(run) == [1]


@pytest.mark.parametrize(
    ("groups", "settings", "stops_at"),
    [
        ([[BAD] * 64] + [[GOOD] * 64] * 9, {}, None),
        ([[GOOD, BAD]] * 99, {}, None),
        ([[BAD]] * 99, {}, 16),
        ([[GOOD] * 8] * 500 + [[BAD] * 8] * 99, {}, 517),
        ([[BAD] * 8] * 99, {"max_failure_rate": 1}, None),
        ([[Verdict(None, ())] * 8] * 99, {}, 4),
    ],
)
def test_only_a_high_recent_failure_rate_stops_the_run(groups, settings, stops_at):
    watch, stopped = FailureMonitor(scorer_of("format", **settings)), None
    for count, group in enumerate(groups, 1):
        try:
            watch.add(group)
        except RunError:
            stopped = stopped or count
    assert stopped == stops_at
