"""Seeded runs take the steps that release 6e95e94 takes.

`release/run.tar.xz` is a run that it stored, and `release/steps.json` holds what `take_steps`
returned under it for each case.
"""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from rollbook.cli import main
from tests.support import local_workers

RELEASE = Path(__file__).with_name("release")
NEW = ["run.dir=new", "data.eval=null", "data.max_eval_tasks=null", "learner.learning_rate=0.02"]
# A second update in each step moves the ratio off 1, which is where the losses differ.
TWICE = [*NEW, "learner.num_iterations=2"]
PAIRS = [*TWICE, "sampler.num_generations=2"]
CASES = {
    "resumed": ["learner.max_steps=4"],
    "GRPO": [*TWICE, "objective.kl_coef=0.1", "objective.proximal=recompute"],
    "CE-GRPO": [*TWICE, "objective.loss=CE-GRPO", "objective.advantage_estimator=loo"],
    "GSPO": [*TWICE, "objective.loss=GSPO", "objective.token_level_loss=false"],
    "MINIRL": [*TWICE, "objective.loss=MINIRL", "objective.advantage_estimator=mean"],
    "CISPO": [*TWICE, "objective.loss=CISPO"],
    "CrossEntropy": [*TWICE, "objective.loss=CrossEntropy", "objective.minimal_advantage=0"],
    "XPO": [*PAIRS, "objective.loss=XPO", "objective.alpha=0.01"],
    "DPO": [*PAIRS, "objective.loss=DPO", "objective.loss_type=ipo"],
}
STEPS = """SELECT step, loss, trained_tokens, value FROM steps JOIN metrics USING (step)
WHERE name = 'grad_norm' ORDER BY step"""


def take_steps(overrides):
    with tarfile.open(RELEASE / "run.tar.xz") as archive:
        archive.extractall(filter="data")
    folder = "new" if "run.dir=new" in overrides else "run"
    assert main(["train", "kept.yaml", *overrides]) == 0
    assert main(["verify", "--dir", folder]) == 0
    with closing(sqlite3.connect(f"{folder}/rollbook.db")) as db:
        return [list(row) for row in db.execute(STEPS)]


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradient_norms_are_those_of_the_release(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    local_workers.install(monkeypatch)
    recorded = json.loads((RELEASE / "steps.json").read_text())[case]
    assert take_steps(CASES[case]) == [pytest.approx(step, rel=1e-3, abs=1e-5) for step in recorded]
