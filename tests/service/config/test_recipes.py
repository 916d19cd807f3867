"""What must hold for every recipe on a GPU."""

import pytest

from rollbook.config import load_config
from rollbook_learner.objectives.policy_gradient import ClippedLoss
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from tests.support.learning import make_groups, make_policy
from tests.support.models import load
from tests.support.recipes import CONFIGS

OWN_GSPO = ["objective.loss=GSPO", "objective.epsilon=3e-4", "sampler.max_staleness=0"]


def test_rounding_alone_clips_and_drops_nothing(tiny_model):
    """The stored log-probs are off by 0.05 a token, as in bfloat16, and the weights stay put."""
    groups = make_groups(load(tiny_model), [[3, 9], [12, 2], [8, 8], [1, 7]], noise=0.06)
    policy = make_policy(tiny_model, max_logprob_gap=0.25)
    policy.engine.optimizer.step = lambda: None
    configs = {path.stem: load_config(path) for path in CONFIGS.glob("*.yaml")}
    configs["a user's own GSPO"] = load_config("quickstart", OWN_GSPO)
    for name, config in configs.items():
        if not isinstance(config.objective.algorithm, ClippedLoss):
            continue
        objective = config.objective.model_copy(update={"kl_coef": 0.0})
        settings = LearnerSettings(mini_batches=config.learner.mini_batches, max_logprob_gap=0.25)
        batch = [assign_advantages(group, objective, 0, None) for group in groups]
        metrics = Trainer(policy, objective, settings).train_step(batch, 0, {0: 0}).metrics
        assert (name, metrics["clip_ratio"], metrics["out_of_date_ratio"]) == (name, 0, 0)


@pytest.mark.parametrize("override", ["objective.proximal=behaviour", "sampler.max_staleness=1"])
def test_a_narrow_clip_is_recentred_only_by_default_in_a_synchronous_run(override):
    assert load_config("quickstart", [*OWN_GSPO, override]).objective.proximal == "behaviour"
