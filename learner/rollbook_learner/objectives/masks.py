"""Masks that drop the tokens on which sampler and learner disagree, and measures of that drift.

w is the learner's probability of a token before the step, over the sampler's. The token mask is
IcePop's (Ling Team, arXiv 2510.18855), and the shift mask is DPPO's (Qi et al., arXiv 2602.04879).
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import AfterValidator, Field

from rollbook_core.types import Floats
from rollbook_learner.objectives.algorithm import LossInputs, Options

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_LOG_WEIGHT = 40.0


def _around_one(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 <= bounds[0] < 1 < bounds[1]:
        raise ValueError("must be [low, high] with 0 ≤ low < 1 < high, as in [0.5, 2].")
    return bounds


Bounds = Annotated[tuple[float, float], AfterValidator(_around_one)]


class MaskOptions(Options):
    token_mask: Bounds | None = Field(
        None, description="Drop a token whose w is outside these, as `[0.5, 2]`."
    )
    row_mask: Bounds | None = Field(
        None, description="Drop a row whose geometric mean of w is outside, as `[0.99, 1.01]`."
    )
    shift_mask: float | None = Field(
        None, gt=0, lt=1, description="Drop a token whose probability has moved this far, as 0.2."
    )


def masked_tokens(
    inputs: LossInputs, advantages: Tensor, options: MaskOptions
) -> dict[str, Tensor]:
    """Return the tokens that each mask drops, by its name."""
    found = {}
    if options.token_mask or options.row_mask:
        assert inputs.old_logprobs is not None
        log_weights = inputs.old_logprobs - inputs.behaviour_logprobs
        if options.token_mask:
            found["token"] = _outside(log_weights.exp(), options.token_mask)
        if options.row_mask:
            means = inputs.row_sums(log_weights) / inputs.rows.bincount()
            found["row"] = _outside(means.exp(), options.row_mask)[inputs.rows]
    if options.shift_mask:
        shift = inputs.logprobs.detach().exp() - inputs.behaviour_logprobs.exp()
        found["shift"] = shift * advantages.sign() > options.shift_mask
    return found


def drift(learner: Floats, sampler: Floats) -> dict[str, float]:
    """From the two's log-probs of sampled tokens: k3 of the KL, and Kish's share of useful ones."""
    log_weights = (learner - sampler).astype(float).clip(-_LARGEST_LOG_WEIGHT, _LARGEST_LOG_WEIGHT)
    weights = np.exp(log_weights)
    return {
        "sampler_kl": float(np.mean(np.expm1(log_weights) - log_weights)),
        "effective_sample_size": float(weights.mean() ** 2 / np.square(weights).mean()),
    }


def _outside(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    return (values < bounds[0]) | (values > bounds[1])
