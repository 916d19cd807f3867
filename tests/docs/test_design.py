"""The design page's paths exist, and its example of an algorithm trains."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ALGORITHMS, ObjectiveSettings
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from tests.support.learning import STALE, make_groups, make_policy
from tests.support.models import load, make_model

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/design.md").read_text()


def test_every_path_from_the_root_or_the_tests_exists():
    tops = "core|storage|sampler|rewarder|learner|glimpse|service|stored|tests"
    paths = re.findall(rf"`((?:{tops})/[\w/.]*)`", PAGE)
    assert len(paths) > 40
    assert [p for p in paths if not (ROOT / p).exists() and not (ROOT / "tests" / p).exists()] == []


def test_the_example_brings_the_policy_closer_to_its_teacher(tiny_model, tmp_path, monkeypatch):
    [source] = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    monkeypatch.setitem(sys.modules, "distillation", example := ModuleType("distillation"))
    exec(source, vars(example))
    monkeypatch.setitem(ALGORITHMS, "Distillation", example.Distillation)

    class Registered(ObjectiveSettings, example.DistillationOptions):
        pass

    with pytest.raises(ValueError, match="teacher_model has no effect unless loss is Distillation"):
        Registered(teacher_model="other")
    teacher, objective = make_model(tmp_path, seed=1), Registered(loss="distillation")
    policy = make_policy(tiny_model, frozen={"teacher_model": teacher})
    trainer = Trainer(policy, objective, LearnerSettings(learning_rate=1e-4))
    groups = make_groups(load(tiny_model), [[20]])
    batch = [assign_advantages(group, objective, 0, None) for group in groups]
    inputs, compute = [], example.Distillation.compute_loss

    def noting(algorithm, given, update):
        inputs.append(given.logprobs.detach() - given.frozen_logprobs["teacher_model"])
        return compute(algorithm, given, update)

    monkeypatch.setattr(example.Distillation, "compute_loss", noting)
    outcomes = [trainer.train_step(batch, step, STALE) for step in range(3)]

    assert outcomes[0].metrics["teacher_kl"] == pytest.approx(inputs[0].mean().item(), abs=1e-6)
    assert inputs[-1].square().mean() < inputs[0].square().mean()
