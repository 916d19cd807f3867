"""The design page's paths exist, and its examples of algorithms train."""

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
from tests.support.models import load, make_model, reference_chosen

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/design.md").read_text()


def test_every_path_from_the_root_or_the_tests_exists():
    tops = "core|storage|sampler|rewarder|learner|glimpse|service|stored|tests"
    paths = re.findall(rf"`((?:{tops})/[\w/.]*)`", PAGE)
    assert len(paths) > 40
    assert [p for p in paths if not (ROOT / p).exists() and not (ROOT / "tests" / p).exists()] == []


@pytest.fixture
def register(monkeypatch):
    """Run one of the page's examples, register it as the page says, and return the section."""

    def register(name):
        [source] = [s for s in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if name in s]
        monkeypatch.setitem(sys.modules, name, example := ModuleType(name))
        exec(source, vars(example))
        monkeypatch.setitem(ALGORITHMS, name, getattr(example, name))

        class Registered(getattr(example, f"{name}Options"), ObjectiveSettings):
            pass

        return Registered

    return register


def steps(objective, policy, groups, count=1):
    trainer = Trainer(policy, objective, LearnerSettings(learning_rate=1e-4))
    batch = [assign_advantages(group, objective, 0, None) for group in groups]
    return [trainer.train_step(batch, step, STALE).metrics for step in range(count)]


def test_on_policy_the_soft_gate_has_grpos_gradient(register, tiny_model):
    section, groups = register("SoftGate"), make_groups(load(tiny_model), [[3, 9]], noise=0)
    with pytest.raises(ValueError, match="gate_width has no effect unless loss is one of SoftGate"):
        section(gate_width=1)
    [gated], [plain] = (
        steps(section(loss=loss, token_level_loss=False), make_policy(tiny_model), groups)
        for loss in ("SoftGate", "GRPO")
    )
    assert (gated["gate"], gated["grad_norm"]) == pytest.approx((1, plain["grad_norm"]), rel=1e-4)


def test_selective_imitation_trains_the_tokens_that_its_guide_prefers(
    register, tiny_model, tmp_path
):
    objective = register("Selective")(loss="selective")
    policy = make_policy(tiny_model, frozen={"guide_model": make_model(tmp_path, seed=1)})
    [group] = make_groups(load(tiny_model), [[20]])
    [row], sampling = group.records[0].trajectory.rows, group.records[0].trajectory.sampling
    ours, guides = (
        reference_chosen(load(folder), row.tokens, row.spans[0].start, sampling)
        for folder in (tiny_model, tmp_path)
    )

    first, *_, last = (metrics["chosen_ratio"] for metrics in steps(objective, policy, [group], 4))

    assert last < first == pytest.approx((guides > ours).float().mean().item())
