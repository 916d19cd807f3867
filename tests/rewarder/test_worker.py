"""The rewarder and rescoring, against both stores."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from rollbook_core.errors import RunError
from rollbook_core.types import Score, Verdict
from rollbook_rewarder.failures import FailureWatch
from rollbook_rewarder.rescore import rescore
from rollbook_rewarder.settings import RewarderSettings
from rollbook_rewarder.worker import Rewarder
from rollbook_storage.queues.groups import insert_trajectories
from rollbook_storage.queues.scoring import ScoringQueue
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.workers import WorkerSession
from tests.rewarder.support import entries, sampled_run, scorer_of, sql, task_of, trajectory, until

SETTINGS = RewarderSettings()
GOOD, BAD = Verdict(1, ()), Verdict(None, (Score("format", "1", None, "boom"),))


@contextmanager
def working(run, *rewards, replicas=1, system_prompt=None, **settings):
    sql(run, "UPDATE rb_runs SET status = 'running'")
    with ThreadPoolExecutor(replicas) as threads:
        workers = [
            threads.submit(
                Rewarder(run, entries(*rewards), RewarderSettings(**settings), system_prompt).run
            )
            for _ in range(replicas)
        ]
        try:
            yield
        finally:
            sql(run, "UPDATE rb_runs SET status = 'stopped'")
    for worker in workers:
        worker.result()


def score_all(run, *rewards, **settings):
    with working(run, *rewards, **settings):
        until(lambda: set(statuses(run)) == {"scored"})


def statuses(run):
    return column(run, "status FROM rb_groups ORDER BY id")


def column(run, query):
    return [row[0] for row in sql(run, f"SELECT {query}")]


def stored_rewards(run):
    return column(run, "reward FROM trajectories ORDER BY trajectory_id")


def test_replicas_score_every_trajectory_once(store):
    run = sampled_run(store, [(task_of(n), [str(n), "no"]) for n in range(30)])
    score_all(run, "last_number", "reward_think_length", replicas=2, max_groups=4)
    assert stored_rewards(run) == [1, 0] * 30
    assert sql(run, "SELECT function, version, count(*) FROM scores GROUP BY 1, 2 ORDER BY 1") == [
        ("last_number", "2", 60),
        ("reward_think_length", "2", 60),
    ]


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


def test_a_function_that_always_raises_stops_the_run_with_its_errors_stored(store, plugin):
    run = sampled_run(store, [(task_of(), list("abcd"))] * 4)
    name = plugin("def f(completion): raise KeyError('level')")
    with pytest.raises(RunError, match=r"100% of the rewards .* KeyError: 'level'"):
        Rewarder(run, entries(name), SETTINGS).run()
    assert sql(run, "SELECT count(value), count(error) FROM scores") == [(0, 16)]


def test_a_slow_group_holds_up_no_other_and_is_given_back_on_stopping(store, judge):
    released = threading.Event()
    judge.script = lambda body: ("slow" not in str(body) or released.wait(60)) and "score: 1"
    run = sampled_run(store, [(task_of("a"), [text]) for text in ("slow", "b", "c")])
    with working(run, "llm", judge=judge.settings(), max_groups=2):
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
    watch, stopped = FailureWatch(scorer_of("format", **settings)), None
    for count, group in enumerate(groups, 1):
        try:
            watch.add(group)
        except RunError:
            stopped = stopped or count
    assert stopped == stops_at


def test_rescoring_keeps_old_scores_and_history_and_reopens_waiting_groups(store):
    run = sampled_run(store, [(task_of(4), ["4", "it is 4"])] * 3 + [(task_of(4), ["4", "5"])])
    score_all(run, "exact_match")
    sql(run, "UPDATE rb_trajectories SET advantage = reward - 0.5")
    sql(run, "UPDATE rb_trajectories SET left_out = 'unbalanced' WHERE reward = 0")
    sql(run, "UPDATE rb_groups SET status = 'ready'")
    sql(run, "UPDATE rb_groups SET trained_count = 1, trained_step = 1 WHERE id < 3")
    sql(run, "UPDATE rb_groups SET status = 'trained' WHERE id = 1")
    sql(run, """UPDATE rb_runs SET identity = '{"model": "m"}'""")

    preview = rescore(run, entries("last_number"), SETTINGS, dry_run=True)
    assert (preview.reward.rose, stored_rewards(run)) == (3, [1, 0] * 4)
    report = rescore(run, entries("last_number"), SETTINGS)

    assert (report.reward.before.value, report.reward.after.value) == (0.5, 7 / 8)
    assert (report.trajectories, report.reward.rose, report.reopened) == (8, 3, 1)
    assert stored_rewards(run) == [1] * 7 + [0]
    assert statuses(run) == ["trained", "ready", "scored", "ready"]
    judged = [(0.5, None), (-0.5, "unbalanced")]
    assert sql(run, "SELECT advantage, left_out FROM rb_trajectories ORDER BY id") == (
        judged * 2 + [(None, None)] * 2 + judged
    )
    counts = "SELECT function, counted, count(*) FROM scores GROUP BY 1, 2 ORDER BY 1"
    assert sql(run, counts) == [("exact_match", 0, 8), ("last_number", 1, 8)]
    assert run.row().identity == {"model": "m", "rewards": [["last_number", 1.0]]}

    back = rescore(run, entries({"name": "exact_match", "weight": 2}), SETTINGS)
    assert (back.reused, stored_rewards(run)) == (8, [2, 0] * 4)
    assert sql(run, counts) == [("exact_match", 1, 8), ("last_number", 0, 8)]


def test_rescoring_asks_again_only_for_what_failed(store, judge):
    judge.script = lambda body: "hmm" if "emu" in str(body) else "score: 1"
    run = sampled_run(store, [(task_of("a"), ["dog", "emu"])] * 2)
    score_all(run, "llm", judge=judge.settings())
    sql(
        run,
        "UPDATE rb_groups SET status = 'trained', trained_count = 1, trained_step = 1 WHERE id = 1",
    )
    judge.requests.clear()
    judge.says("score: 0.5")
    report = rescore(run, entries("llm"), RewarderSettings(judge=judge.settings()))
    assert (len(judge.requests), report.reward.gained) == (1, 2)
    assert stored_rewards(run) == [1, 0.5, 1, 0.5]
    assert sql(run, "SELECT count(error), sum(counted) FROM scores") == [(0, 4)]
    assert column(run, "trained_count FROM trajectories ORDER BY trajectory_id") == [1, 0, 0, 0]
    assert column(run, "left_out FROM rb_trajectories WHERE id = 4") == [None]


def test_a_new_version_that_is_broken_changes_no_reward(store, plugin):
    run = sampled_run(store, [(task_of(), ["a", "b"])])
    name = plugin("def f(completion): return 1")
    score_all(run, name)
    plugin("def f(completion): return 1 / 0")
    with pytest.raises(RunError, match="ZeroDivisionError"):
        rescore(run, entries(name), SETTINGS)
    assert stored_rewards(run) == [1, 1]
    assert column(run, "value FROM scores WHERE counted = 1") == [1, 1]

    plugin("def f(completion): return {'a': 2}[completion]")
    report = rescore(run, entries(name), SETTINGS)
    assert (stored_rewards(run), report.reward.lost) == ([2, None], 1)
    assert column(run, "reason FROM trajectories ORDER BY trajectory_id") == [None, "no_score"]
    assert column(run, "count(DISTINCT version) FROM scores") == [3]


def test_rescoring_refuses_a_live_run(store):
    store.settings = store.settings.model_copy(update={"lease_seconds": 4})
    run = sampled_run(store, [(task_of(1), ["1"])])
    with WorkerSession(run, "driver") as driver:
        Lifecycle(driver).take_charge()
        with pytest.raises(RunError, match="is live"):
            rescore(run, entries("last_number"), SETTINGS)
    assert stored_rewards(run) == [None]


def test_a_label_that_passes_to_another_rule_is_scored_anew(store):
    run = sampled_run(store, [(task_of(4), ["4", "it is 4"])])
    score_all(run, {"name": "precision_match", "label": "right"})
    report = rescore(run, entries({"name": "last_number", "label": "right"}), SETTINGS)
    assert (report.reused, stored_rewards(run)) == (0, [1, 1])


def test_a_run_resumes_over_the_scores_that_a_failed_rescoring_left(store, judge):
    run = sampled_run(store, [(task_of(4), ["4", "5"])])
    judge.says((401, {}, "no"))
    with pytest.raises(RunError, match="401"):
        rescore(run, entries("last_number", "llm"), RewarderSettings(judge=judge.settings()))
    judge.says("score: 0.5")
    score_all(run, "last_number", "llm", judge=judge.settings())
    assert stored_rewards(run) == [1.5, 0.5]
    assert sql(run, "SELECT count(*), count(error), sum(counted) FROM scores") == [(4, 0, 4)]
