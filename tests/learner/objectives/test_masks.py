"""The masks and the measures of drift, against their definitions."""

import numpy as np
import pytest
import torch

from rollbook_learner.objectives.algorithm import LossInputs, Update
from rollbook_learner.objectives.masks import drift
from rollbook_learner.objectives.settings import ObjectiveSettings
from tests.support.learning import (
    assert_same,
    flat_gradient,
    gradient,
    make_groups,
    make_policy,
    train,
)
from tests.support.models import load, reference_chosen

MASKS = {"token_mask": (0.5, 2), "row_mask": (0.8, 1.2), "shift_mask": 0.2}


def dropped(name, limit, now, before, sampler, advantage):
    """For one row, from probabilities."""
    if name == "shift_mask":
        return now - sampler > limit if advantage > 0 else sampler - now > limit
    weights = before / sampler
    if name == "row_mask":
        weights = weights.prod().pow(1 / len(weights)).expand(len(weights))
    return (weights < limit[0]) | (weights > limit[1])


@pytest.mark.parametrize("names", [*([name] for name in MASKS), list(MASKS)], ids="+".join)
@pytest.mark.parametrize("loss", ["GRPO", "CE-GRPO", "GSPO", "MINIRL", "CISPO"])
def test_a_mask_takes_its_tokens_out_of_any_loss_and_leaves_the_others(loss, names):
    torch.manual_seed(0)
    shares = torch.rand(3, 30, 4, dtype=torch.float64) * 0.9 + 0.05
    advantages = torch.randn(30, dtype=torch.float64)
    rows = list(zip(*shares, advantages, strict=True))
    masks = {n: torch.cat([dropped(n, MASKS[n], *row) for row in rows]) for n in names}
    is_dropped = torch.stack(list(masks.values())).any(0)
    now, before, sampler = shares.log().flatten(1)
    by_token = advantages.repeat_interleave(4), torch.zeros(120), torch.arange(120) // 4
    inputs = LossInputs(now.requires_grad_(), sampler, sampler, *by_token, old_logprobs=before)
    update, options = Update(120, 30, 0, 1), {name: MASKS[name] for name in names}

    found = ObjectiveSettings(loss=loss, **options).algorithm.compute_loss(inputs, update)

    plain, _ = ObjectiveSettings(loss=loss).algorithm.token_losses(inputs, update)
    expected = plain[~is_dropped].sum() / 120
    torch.testing.assert_close(found.value, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, now) for each in (found.value, expected))
    )
    assert 0.1 < found.metrics["masked_ratio"] == pytest.approx(is_dropped.float().mean())
    for name, mask in masks.items():
        share = found.metrics[f"masked_ratio/{name.removesuffix('_mask')}"]
        assert share == pytest.approx(mask.float().mean())


@pytest.mark.parametrize("tokens", [1, 10_000])
def test_through_the_trainer_with_the_drift_measured(tiny_model, tokens):
    model, masks = load(tiny_model), MASKS | {"shift_mask": 0.001}
    groups = make_groups(model, [[1, 3, 20, 30], [4, 7, 9]], noise=0.6)
    objective = {"loss": "CISPO", "advantage_estimator": "mean"} | masks
    outcome, ours = gradient(make_policy(tiny_model), groups, objective, micro_batch_tokens=tokens)

    losses, weights = [], []
    for each in groups:
        for record in each.records:
            [row], sampling = record.trajectory.rows, record.trajectory.sampling
            advantage = record.reward - np.mean([other.reward for other in each.records])
            own = reference_chosen(model, row.tokens, row.spans[0].start, sampling)
            now, sampler = own.detach().exp(), torch.tensor(row.spans[0].logprobs).exp()
            gone = sum(dropped(*mask, now, now, sampler, advantage) for mask in masks.items())
            losses.append(-(now / sampler).clamp(max=1.3) * advantage * own * (gone == 0))
            weights.append(now / sampler)
    torch.cat(losses).mean().backward()
    assert_same(ours, flat_gradient(model.parameters()))
    w = torch.cat(weights).numpy()
    assert outcome.metrics["sampler_kl"] == pytest.approx((w - 1 - np.log(w)).mean(), rel=1e-4)
    kish = w.sum() ** 2 / (w**2).sum() / len(w)
    assert outcome.metrics["effective_sample_size"] == pytest.approx(kish, rel=1e-4)


def test_later_updates_of_a_step_mask_by_the_weights_before_it(tiny_model):
    groups = make_groups(load(tiny_model), [[9, 20], [4, 7]], noise=0)
    options = {"learning_rate": 0.02, "mini_batches": 2, "num_iterations": 2}
    masks = {"token_mask": (0.99, 1.01), "row_mask": (0.99, 1.01)}
    metrics = train(make_policy(tiny_model), groups, masks, **options).metrics
    assert metrics["masked_ratio"] == 0 < metrics["clip_ratio"]


def test_the_sampler_kl_estimates_the_exact_one():
    random = np.random.default_rng(0)
    sampler, learner = random.dirichlet(np.full(6, 8), 2)
    drawn = random.choice(6, 200_000, p=sampler)
    found = drift(np.log(learner[drawn]), np.log(sampler[drawn]))
    assert found["sampler_kl"] == pytest.approx((sampler * np.log(sampler / learner)).sum(), 0.02)
    assert found["effective_sample_size"] == pytest.approx(1 / (learner**2 / sampler).sum(), 0.02)


@pytest.mark.parametrize("bounds", [[2, 0.5], [1, 2], [-1, 2], [0.5], 0.5])
def test_bounds_must_lie_around_one(bounds):
    with pytest.raises(ValueError, match="token_mask"):
        ObjectiveSettings(token_mask=bounds)
