"""Lost workers, absent servers and bad blobs, one at a time, on forked workers."""

import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rollbook
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from rollbook_storage.weights import versions
from tests.support import local_workers, sabotage
from tests.support.servers import on_store

SHORT = ("data.eval=null", "learner.save_steps=2", "learner.learning_rate=1e-3")
SYNCHRONOUS = (*SHORT, "sampler.max_staleness=0", "learner.max_steps=8", "learner.save_steps=3")


def assert_whole(project, steps, *where):
    assert "Every check holds" in project.run("verify", *where or ("--dir", "runs/toy"))
    url = {"url": where[1]} if where else {}
    assert project.sql("SELECT status, step FROM runs", **url) == [("finished", steps)]


def spoil(project, step, name):
    with Store(StoreSettings(), project.folder / "runs" / "toy") as store:
        digest = versions.stored_version(store.run("toy"), step).checkpoint[name]
    [file] = project.folder.glob(f"runs/toy/blobs/*/weights/{digest}")
    file.write_bytes(file.read_bytes()[:-8] + b"bit rot!")


def assert_same_as_a_calm_run(project):
    project.train(*SYNCHRONOUS, "run.name=calm")
    trained = """SELECT j.trained_step, t.key, j.completion FROM trajectories j
                 JOIN tasks t USING (task_id) WHERE j.trained_count > 0 ORDER BY 1, 2, j.seed"""
    assert project.sql(trained) == project.sql(trained, run="calm")
    assert project.sql("SELECT DISTINCT max_staleness FROM steps") == [(0,)]
    assert project.value("SELECT max(value) FROM metrics WHERE name = 'clip_ratio'") == 0
    for name in ("toy", "calm"):
        project.run("export", f"{name}-model", "--run", name)
    ours, calm = (load_file(f"{name}-model/model.safetensors") for name in ("toy", "calm"))
    torch.testing.assert_close(ours, calm, rtol=0, atol=1e-6)


def test_a_synchronous_run_that_loses_its_workers_is_on_policy_and_ends_the_same(
    project, monkeypatch
):
    local_workers.install(monkeypatch, sabotage.kill_each_role_once)
    shown = project.train(*SYNCHRONOUS)

    assert sorted(project.sql("SELECT role FROM restarts")) == [
        (role,) for role in ("learner", "rewarder", "sampler")
    ]
    assert "Replacing the learner: its process died" in shown
    assert project.value("SELECT count(*) FROM policy_versions WHERE status = 'abandoned'") == 2
    assert_whole(project, 8)
    local_workers.install(monkeypatch)
    assert_same_as_a_calm_run(project)


@pytest.mark.cluster
def test_a_synchronous_run_that_loses_its_driver_ends_with_the_same_weights(project):
    driver = local_workers.context.Process(
        target=sabotage.train_until_all_are_killed, args=(project.folder, "toy.yaml", SYNCHRONOUS)
    )
    driver.start()
    driver.join()
    assert driver.exitcode == -signal.SIGKILL

    assert "checkpoint of step 3. Steps 4 to 5 had none" in project.train(*SYNCHRONOUS)
    assert_whole(project, 8)
    assert_same_as_a_calm_run(project)


def test_a_frozen_sampler_is_replaced_even_if_it_holds_the_write_lock(project, monkeypatch):
    local_workers.install(monkeypatch, sabotage.freeze_the_sampler_in_a_transaction)
    assert "did not answer" in project.train(*SHORT, "run.frozen_seconds=1")
    assert project.sql("SELECT role FROM restarts") == [("sampler",)]
    assert_whole(project, 4)


def test_a_frozen_worker_is_noticed_while_the_driver_waits_for_its_lock(project, monkeypatch):
    fault = sabotage.freeze_the_sampler_in_a_transaction_and_kill_the_rewarder
    local_workers.install(monkeypatch, fault)
    shown = project.train(*SHORT, "run.frozen_seconds=2", "store.patience_seconds=30")
    assert "Replacing the rewarder: its process died" in shown
    assert "Replacing the sampler: it did not answer" in shown
    assert_whole(project, 4)


def test_a_worker_that_always_dies_uses_up_its_restarts(project, monkeypatch):
    local_workers.install(monkeypatch, sabotage.crash_the_learner_at_step_three)
    with pytest.raises(rollbook.RollbookError, match=r"lost, after 2 restarts.*out of memory"):
        rollbook.train("toy.yaml", [*SHORT, "run.max_restarts=2"])
    assert project.sql("SELECT status, step FROM runs") == [("failed", 2)]


def test_a_task_that_kills_its_sampler_ends_with_a_reason_and_alone(project, monkeypatch):
    local_workers.install(monkeypatch, sabotage.die_on_the_second_task)
    project.train(*SHORT, "data.shuffle=false")
    failed = "SELECT prompt, reason FROM tasks WHERE status = 'failed'"
    assert project.sql(failed) == [("Task 1", "workers_died")]
    assert_whole(project, 4)


def test_groups_that_can_never_fill_end_the_run_with_a_reason(project):
    options = ["objective.resample_error_records=true", "rewarder.max_failure_rate=1"]
    options += ["learner.max_skipped_steps=1", "learner.max_replaced_groups=1"]
    message = project.refusal("train", "toy.yaml", *SHORT, "rewards=[mine.py:broken]", *options)
    assert "nothing to train on" in message
    assert "no_score" in message


def test_a_corrupt_newest_checkpoint_falls_back_and_a_last_one_is_an_error(project):
    project.train(*SHORT)
    spoil(project, 4, "optimizer-00000-000.safetensors")
    assert "is corrupt" in project.failure("verify")
    shown = project.train(*SHORT, "learner.max_steps=5", "learner.save_total_limit=1")
    assert "Going back to the checkpoint of step 2." in shown
    assert_whole(project, 5)

    spoil(project, 5, "optimizer-00000-000.safetensors")
    assert "is corrupt" in project.refusal("train", "toy.yaml", *SHORT, "learner.max_steps=6")
    assert project.value("SELECT max(step) FROM steps") == 5


def test_a_run_still_verifies_after_its_failed_scores_are_filled_in(project):
    project.train(*SHORT, "rewards=[mine.py:flaky]", "rewarder.max_failure_rate=1")
    for reward in ("mine.py:letters", "mine.py:flaky"):
        project.run(
            "rescore", "toy.yaml", *SHORT, f"rewards=[{reward}]", "rewarder.max_failure_rate=1"
        )
        assert_whole(project, 4)


def test_a_full_disk_is_a_clear_error_and_the_run_resumes(project, monkeypatch):
    local_workers.install(monkeypatch, sabotage.fill_the_disk_at_step_three)
    assert "Cannot write weights" in project.refusal("train", "toy.yaml", *SHORT)
    local_workers.install(monkeypatch)
    assert "checkpoint of step 2" in project.train(*SHORT)
    assert_whole(project, 4)


@pytest.mark.cluster
@pytest.mark.parametrize("server", ["postgres", "minio"])
def test_a_run_waits_for_a_server_that_restarts(project, new_server_store, monkeypatch, server):
    from rollbook.output.progress import Display

    store, away, show = new_server_store(), getattr(new_server_store, server), Display._show_step

    def restart(self, line):
        show(self, line)
        if line["step"] == 2 and not Path("restarted").exists():
            Path("restarted").touch()
            away.stop(signal.SIGQUIT if server == "postgres" else signal.SIGKILL)
            time.sleep(1.5)  # longer than a lease
            away.start()

    monkeypatch.setattr(Display, "_show_step", restart)
    project.train(*SHORT, *on_store(store), "store.lease_seconds=1", "learner.max_steps=12")
    assert Path("restarted").exists()
    assert_whole(project, 12, "--url", store.database_url, "--blob-url", store.blob_url)
