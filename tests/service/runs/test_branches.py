"""Whole runs that branch. tests/storage/runs/test_branches.py has the place in the data."""

import hashlib
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rollbook.analysis.trace import branch_command
from rollbook.config import load_config
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store

SYNCHRONOUS = (
    *("sampler.max_staleness=0", "data.max_eval_tasks=4", "learner.eval_steps=2"),
    *("learner.lr_scheduler_type=cosine", "learner.warmup_steps=1", "objective.kl_coef=0.1"),
)
ROLLOUTS = """SELECT j.trained_step, t.key, j.epoch, j.seed, j.completion FROM trajectories j
              JOIN tasks t USING (task_id) WHERE j.trained_step > 2 ORDER BY 1, 2, 3, 4"""
METRICS = """SELECT value FROM metrics WHERE step > 2
             AND name IN ('learning_rate', 'grad_norm', 'kl') ORDER BY step, name"""


def content_of(folder):
    with closing(sqlite3.connect(folder / "rollbook.db")) as db:
        rows = list(db.iterdump())
    files = sorted(path for path in folder.glob("blobs/**/*") if path.is_file())
    return rows, {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def test_with_nothing_changed_it_takes_its_synchronous_parents_steps(project):
    project.write_tasks("train.jsonl", [{"prompt": f"Task {i}"} for i in range(8)])
    project.train(*SYNCHRONOUS)
    project.run("export", "parent-model")
    parent = content_of(Path("runs/toy"))

    branch = ("branch", "toy.yaml", *SYNCHRONOUS, "--name", "new", "--step")
    assert "It has kept steps 0, 2, 4." in project.refusal(*branch, 3)
    assert "Raise learner.max_steps" in project.refusal(*branch, 4)
    refusal = project.refusal(*branch, 2, "model.use_peft=true")
    assert "model.use_peft was false and is now true" in refusal
    assert "rollbook train toy.yaml" in refusal
    assert "model.name=run:toy@2" in refusal
    assert not Path("runs/new").exists()
    with Store(StoreSettings(), Path("runs/toy")) as store:
        offered = branch_command(store.run("toy"), 2, name="new")
    shown = project.run(*shlex.split(offered)[1:])

    assert "Branching from step 2 of run toy." in shown
    assert "changed:" not in shown
    assert content_of(Path("runs/toy")) == parent
    assert project.sql(ROLLOUTS, run="new") == project.sql(ROLLOUTS) != []
    expected = [value for (value,) in project.sql(METRICS)]
    assert len(expected) == 6
    found = [value for (value,) in project.sql(METRICS, run="new")]
    assert found == pytest.approx(expected, rel=1e-4)
    evals = "SELECT step, reward FROM evals ORDER BY step"
    assert project.sql(evals, run="new") == project.sql(evals)[1:]
    assert project.sql("SELECT parent, parent_step, step FROM runs", run="new") == [("toy", 2, 4)]

    shutil.rmtree("runs/toy")
    assert "Every check holds" in project.run("verify")
    assert "is the branch of toy at step 2" in project.refusal(*branch, 0)
    assert "Training ended at step 4" in project.run(*branch, 2)
    project.run("export", "branch-model")
    weights = (load_file(f"{name}-model/model.safetensors") for name in ("branch", "parent"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)
    card = Path("branch-model/README.md").read_text()
    assert "Steps 1 to 2 were taken by the run `toy`" in card
    assert "Steps 1 to 4:" in card


def test_it_mends_the_reward_of_a_warm_started_adapter_and_outlives_its_parent(project):
    chats = [
        {"messages": [{"role": "user", "content": f"Q{i}"}, {"role": "assistant", "content": "a"}]}
        for i in range(2)
    ]
    project.write_tasks("chats.jsonl", chats)
    same = ("model.use_peft=true", "warm_start={train: chats.jsonl, max_steps: 1}")
    project.train(*same, "data.eval=null", "learner.max_steps=1")
    Path("other.py").write_text("def short(completion):\n    return -len(completion)\n")
    changed = (*same, "rewards=[other.py:short]", "data.max_eval_tasks=5")

    shown = project.run(
        *("branch", "toy.yaml", "--step", 1, "--name", "new", *changed, "learner.max_steps=2")
    )

    assert 'changed: rewards.0.name "mine.py:letters" → "other.py:short"' in shown
    assert "as the run has trained on them: 2" in shown
    shutil.rmtree("runs/toy")
    shown = project.train(*changed, "run.name=new", "learner.max_steps=3")
    assert "Resuming from the checkpoint of step 2" in shown
    assert project.sql("SELECT run, parent, step FROM runs", run="new") == [("new", "toy", 3)]
    assert project.sql("SELECT DISTINCT function FROM scores", run="new") == [("other.py:short",)]
    assert "Every check holds" in project.run("verify")
    project.run("export", "model", "--merge")
    card = Path("model/README.md").read_text()
    assert all(text in card for text in ("run:toy-warm-start", "mine.py:letters", "other.py:short"))


def test_the_arguments_that_are_kept_for_a_branch_hold_no_secret():
    secret = [
        "store.database_url=postgresql://me:pw@localhost/db",
        "store.blob_url=minio://me:a/b@localhost:9000/bucket",
        "rewards=[{name: 'mine.py:f', options: {api_key: abc}}]",
        "rewards.0.options.password=abc",
    ]
    kept = load_config("quickstart", ["learner.max_steps=3", *secret]).arguments
    masked = [each.partition("=")[0] + "=***" for each in secret]
    assert kept == ["quickstart", "learner.max_steps=3", *masked]
