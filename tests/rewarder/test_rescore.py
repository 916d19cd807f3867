"""Scoring a stored run again."""

import pytest

from rollbook.cli import main
from rollbook_core.errors import RunError
from rollbook_rewarder.rescore import rescore
from rollbook_rewarder.settings import RewarderSettings
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.rewarder.support import (
    SETTINGS,
    column,
    embedded_only,
    entries,
    sampled_run,
    score_all,
    sql,
    statuses,
    stored_rewards,
    task_of,
)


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
    assert (report.trajectories, report.reward.rose, report.reopened) == (8, 3, 2)
    assert stored_rewards(run) == [1] * 7 + [0]
    assert statuses(run) == ["trained", "ready", "scored", "scored"]
    judged = [(0.5, None), (-0.5, "unbalanced")]
    assert sql(run, "SELECT advantage, left_out FROM rb_trajectories ORDER BY id") == (
        judged * 2 + [(None, None)] * 4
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
    outcome = "SELECT status, reason FROM trajectories WHERE trajectory_id = 2"
    assert sql(run, outcome) == [("abandoned", "scored_late")]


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


@embedded_only
def test_rescoring_refuses_a_live_run(store):
    store.settings = store.settings.model_copy(update={"lease_seconds": 4})
    run = sampled_run(store, [(task_of(1), ["1"])])
    with WorkerSession(run, "driver") as driver:
        Lifecycle(driver).become_driver()
        with pytest.raises(RunError, match="is live"):
            rescore(run, entries("last_number"), SETTINGS)
    assert stored_rewards(run) == [None]


@embedded_only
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


def test_rescore_reports_what_changed(tmp_path, capsys):
    with Store(StoreSettings(), tmp_path, create=True) as store:
        run = sampled_run(store, [(task_of(4), ["4", "so 4"])])
        command = ["rescore", "quickstart", "run.name=test", f"run.dir={tmp_path}"]
        assert main([*command, "rewards=[exact_match]"]) == 0
        assert main([*command, "--dry-run"]) == 0
        assert sql(run, "SELECT sum(reward) FROM trajectories") == [(1,)]
        assert main(command) == 0
        assert sql(run, "SELECT sum(reward) FROM trajectories") == [(2,)]
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines.count(["(reward)", "-", "0.5000", "1.0000", "1", "0", "0", "0"]) == 2
