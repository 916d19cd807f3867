"""Worked values and closed-form gradients of each loss."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook_learner.objectives import policy_gradient
from rollbook_learner.objectives.algorithm import LossInputs
from rollbook_learner.objectives.policy_gradient import ClipBounds
from rollbook_learner.objectives.settings import ALGORITHMS

CE = ClipBounds(beta1=0.75, beta2=1.0)


def run(loss, advantages, ratios, bounds=ClipBounds(), *, weights=None, ages=None, rows=None):  # noqa: B008
    """Return the losses, their gradient, and the flags, of tokens with these ratios."""
    count = len(ratios)
    logprobs = torch.full((count,), -2.0, dtype=torch.float64, requires_grad=True)
    proximal = logprobs.detach() - torch.tensor(ratios, dtype=torch.float64).log()
    tokens = LossInputs(
        logprobs,
        proximal,
        proximal - torch.tensor(weights or [1] * count, dtype=torch.float64).log(),
        torch.tensor(advantages, dtype=torch.float64),
        torch.tensor(ages or [0] * count, dtype=torch.float64),
        torch.tensor(rows or range(count)),
    )
    result = loss(tokens, bounds)
    result.losses.sum().backward()
    return result.losses.tolist(), logprobs.grad.tolist(), result


@pytest.mark.parametrize(
    ("advantage", "ratio", "grpo", "ce_grpo", "minirl", "cispo"),
    [
        (1, 1.1, (-1.1, -1.1), (-1.1, -1.1), -1.1, -1.1),
        (1, 1.5, (-1.3, 0), (-1.3, -1.3), 0, -1.3),
        (1, 2.5, (0, 0), (0, 0), 0, -1.3),
        (-1, 0.5, (0.8, 0), (0.6, 0.6), 0, 0.5),
        (-1, 10, (4, 4), (4, 4), 4, 1.3),
    ],
)
def test_one_token_under_the_default_options(advantage, ratio, grpo, ce_grpo, minirl, cispo):
    def one(loss, bounds=ClipBounds()):  # noqa: B008
        values, gradients, _ = run(loss, [advantage], [ratio], bounds)
        return values[0], gradients[0]

    assert one(policy_gradient.grpo) == pytest.approx(grpo)
    assert one(policy_gradient.gspo) == pytest.approx(grpo)
    assert one(policy_gradient.grpo, CE) == pytest.approx(ce_grpo)
    assert one(policy_gradient.minirl)[1] == pytest.approx(minirl)
    assert one(policy_gradient.cispo)[1] == pytest.approx(cispo)


@pytest.mark.parametrize(
    ("bounds", "age", "lower", "upper"),
    [
        (ClipBounds(), 9, 0.2, 2.2),
        (ClipBounds(strict=True), 0, 0.8, 1.3),
        (ClipBounds(decay=math.log(2)), 0, 0.2, 2.2),
        (ClipBounds(decay=math.log(2)), 1, 0.6, 1.6),
    ],
)
def test_the_window_is_one_sided_and_narrows_with_age(bounds, age, lower, upper):
    ratios = [upper - 0.01, upper + 0.01, lower - 0.01] * 2 + [lower + 0.01]
    *_, result = run(
        policy_gradient.grpo, [1, 1, 1, -1, -1, -1, -1], ratios, bounds, ages=[age] * 7
    )
    assert result.out_of_window.tolist() == [False, True, False, False, False, True, False]


def test_gspo_gives_each_token_its_rows_geometric_mean():
    _, gradients, result = run(
        policy_gradient.gspo, [1] * 4, [0.5, 2.42, 1.0, 2.25], rows=[0, 0, 1, 1]
    )
    assert gradients == pytest.approx([-1.1, -1.1, 0, 0])
    assert result.clipped.tolist() == [False, False, True, True]


@settings(max_examples=400)
@given(
    st.sampled_from(["GRPO", "GSPO", "MINIRL", "CISPO"]),
    st.sampled_from([-2.0, -0.5, 0.0, 1.5]),
    st.floats(-3, 3).map(math.exp),
    st.floats(-3, 3).map(math.exp),
    st.sampled_from([None, 0.0, 0.5]),
    st.sampled_from([None, 1.0]),
)
def test_the_gradient_is_the_advantage_times_the_capped_weight(name, advantage, r, w, beta1, beta2):
    high, low = advantage > 0 and r > 1.3, advantage < 0 and r < 0.8
    in_window = not ((advantage > 0 and r * w > 2.2) or (advantage < 0 and r * w < 0.2))
    if name == "CISPO":
        factor, in_window = min(r, 1.3), True
    elif name == "MINIRL":
        factor = 0 if high or low else r
    else:
        factor = 1.3 * (beta2 or 0) if high else 0.8 * (beta1 or 0) if low else r

    bounds = ClipBounds(beta1=beta1, beta2=beta2)
    _, [gradient], _ = run(ALGORITHMS[name].formula, [advantage], [r], bounds, weights=[w])

    assert gradient == pytest.approx(-in_window * advantage * min(w * factor, 4))


@pytest.mark.parametrize("name", ["GRPO", "GSPO", "MINIRL", "CISPO"])
def test_absurd_ratios_stay_finite_in_float32(name):
    logprobs = torch.tensor([-1.0, -200.0, -1.0, -200.0, 0.0], requires_grad=True)
    stored = torch.tensor([-200.0, -1.0, -200.0, -1.0, 0.0])
    advantages = torch.tensor([1.0, 1.0, -1.0, -1.0, 1.0])
    tokens = LossInputs(logprobs, stored, stored, advantages, torch.zeros(5), torch.arange(5))
    ALGORITHMS[name].formula(tokens, ClipBounds()).losses.sum().backward()
    assert logprobs.grad.abs().max() <= 4 + 1e-5


def test_k3_and_its_gradient():
    logprobs = torch.tensor([-1.0, -2.0], requires_grad=True)
    values = policy_gradient.k3(logprobs, torch.tensor([-1.0, -1.5]))
    values.sum().backward()
    assert values.tolist() == pytest.approx([0, math.exp(0.5) - 1.5], abs=1e-6)
    assert logprobs.grad.tolist() == pytest.approx([0, 1 - math.exp(0.5)])
