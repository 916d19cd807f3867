"""Policy-gradient losses, for tokens that may have been sampled some steps ago.

Each token has two importance ratios. `ratio` is the policy over the proximal policy, and is
clipped as in PPO. `weight` is the proximal policy over the sampler's, and is capped. A token
whose two ratios together have left a window around 1, in the direction that its advantage
pushes, gets no gradient. docs/reference/objectives.md has the formulas.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from random import Random
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from rollbook_core.errors import RunError
from rollbook_core.plugins.loading import call_by_name, load_function
from rollbook_learner.objectives.advantages import group_advantages, thin_out
from rollbook_learner.objectives.algorithm import (
    REFERENCE,
    Algorithm,
    Loss,
    LossInputs,
    ReferenceOptions,
    Update,
)
from rollbook_learner.objectives.masks import MaskOptions, masked_tokens
from rollbook_learner.objectives.turn_credit import TurnCreditOptions, credit_turns
from rollbook_learner.schedules import Coefficient, extremes

if TYPE_CHECKING:
    from torch import Tensor

    from rollbook_storage.queues.groups import Record

# Far beyond any cap, and small enough that a product of two ratios stays finite.
_LARGEST_LOG_RATIO = 40.0


class PolicyGradientOptions(TurnCreditOptions, MaskOptions, ReferenceOptions):
    proximal: Literal["behaviour", "recompute"] = Field(
        "behaviour",
        description="Clip around the sampler's log-probs, or the learner's own. The default is "
        "`recompute` in a synchronous run with `epsilon` below 0.1.",
    )
    kl_coef: Coefficient = Field(0.0, description="Weight of the k3 KL to the reference.")
    token_level_loss: bool = Field(True, description="Mean over tokens; false: over rows.")
    skip_length_normalization: bool = Field(False, description="A row counts its sum, not mean.")


class CapOptions(PolicyGradientOptions):
    importance_weight_cap_ratio: Coefficient = Field(
        4.0, description="Caps a token's weight, and widens the window."
    )

    @model_validator(mode="after")
    def _spares_fresh_tokens(self) -> Self:
        if extremes(self.importance_weight_cap_ratio)[0] < 1:
            raise ValueError(
                "importance_weight_cap_ratio must be at least 1, the on-policy weight."
            )
        return self


class ClipOptions(CapOptions):
    epsilon: Coefficient = Field(0.2, description="The ratio is clipped below 1 − this.")
    epsilon_higher: Coefficient = Field(0.1, description="And above 1 + `epsilon` + this.")


class WindowOptions(ClipOptions):
    out_of_date_decay: float = Field(0.0, ge=0, description="How fast age narrows the window.")
    strict_in_bound: bool = Field(False, description="Make the window the clip band.")


class GrpoOptions(WindowOptions):
    beta1: Coefficient | None = Field(
        None, description="Gradient kept for tokens clipped low. CE-GRPO: 0.75."
    )
    beta2: Coefficient | None = Field(
        None, description="Gradient kept for tokens clipped high. CE-GRPO: 1."
    )


@dataclass(frozen=True)
class ClipBounds:
    """Those options as they stand at one step."""

    low: float = 0.8
    high: float = 1.3
    cap: float = 4.0
    beta1: float | None = None
    beta2: float | None = None
    decay: float = 0.0
    strict: bool = False


class TokenLosses(NamedTuple):
    losses: Tensor
    clipped: Tensor
    out_of_window: Tensor
    capped: Tensor


def grpo(inputs: LossInputs, bounds: ClipBounds) -> TokenLosses:
    """PPO's clipped surrogate, as in GRPO (Shao et al., arXiv 2402.03300).

    With a beta, that side's clipped tokens keep a gradient (CE-GPPO, arXiv 2509.20712).
    """
    return _clipped_surrogate(inputs, bounds, by_row=False)


def gspo(inputs: LossInputs, bounds: ClipBounds) -> TokenLosses:
    """Each token has the geometric mean of its row's ratios (Zheng et al., arXiv 2507.18071)."""
    return _clipped_surrogate(inputs, bounds, by_row=True)


def minirl(inputs: LossInputs, bounds: ClipBounds) -> TokenLosses:
    """Weighted REINFORCE that masks clipped tokens (Zheng et al., arXiv 2512.01374)."""
    ratio, weight = importance_ratios(inputs)
    low, high = _clipped_sides(inputs, ratio, bounds)
    gain = (ratio * inputs.advantages * inputs.logprobs).masked_fill(low | high, 0.0)
    out_of_window = _out_of_window(inputs, _lag(inputs, by_row=False), bounds)
    return _weighted(gain, ratio, weight, low | high, out_of_window, bounds)


def cispo(inputs: LossInputs, bounds: ClipBounds) -> TokenLosses:
    """REINFORCE whose weight is clipped, and no token's gradient (MiniMax, arXiv 2506.13585)."""
    ratio, weight = importance_ratios(inputs)
    low, high = _clipped_sides(inputs, ratio, bounds)
    factor = ratio.clamp(max=bounds.high)
    gain = factor * inputs.advantages * inputs.logprobs
    return _weighted(gain, factor, weight, low | high, low.new_zeros(low.shape), bounds)


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The estimator of the KL divergence that GRPO's paper uses. It is never negative."""
    difference = (reference_logprobs - logprobs).clamp(max=_LARGEST_LOG_RATIO)
    return difference.exp() - difference - 1


class PolicyGradient(Algorithm):
    """A loss for each token, less the masked ones, plus the KL term, averaged over the update."""

    options: PolicyGradientOptions

    @abstractmethod
    def token_losses(self, inputs: LossInputs, update: Update) -> tuple[Tensor, dict[str, Tensor]]:
        """Return each token's loss, and values for each token whose means become metrics."""

    def check_options(self) -> None:
        if self.options.token_level_loss and self.options.skip_length_normalization:
            raise ValueError(
                "skip_length_normalization sums each row, but token_level_loss has no rows. "
                "Set token_level_loss to false."
            )
        if not self.frozen_models():
            self.options.refuse_idle([REFERENCE], "kl_coef is set, or loss is XPO or DPO")

    def frozen_models(self) -> dict[str, str | None]:
        has_kl = extremes(self.options.kl_coef)[1] > 0
        return {REFERENCE: self.options.reference_model} if has_kl else {}

    @property
    def reads_terms(self) -> bool:
        return self.options.normalises_each_reward or self.options.turn_credit != "episode"

    @property
    def needs_old_logprobs(self) -> bool:
        options = self.options
        return bool(options.proximal == "recompute" or options.token_mask or options.row_mask)

    def assign_advantages(self, records: list[Record], rng: Random) -> list[Record]:
        records = credit_turns(group_advantages(records, self.options), self.options)
        return thin_out(records, self.options, rng)

    def token_advantages(self, inputs: LossInputs, update: Update) -> Tensor:
        """Return what pushes each token up or down."""
        return inputs.advantages

    def compute_loss(self, inputs: LossInputs, update: Update) -> Loss:
        losses, by_token = self.token_losses(inputs, update)
        if masks := masked_tokens(inputs, self.token_advantages(inputs, update), self.options):
            by_token |= {f"masked_ratio/{name}": mask for name, mask in masks.items()}
            by_token["masked_ratio"] = reduce(or_, masks.values())
            losses = losses.masked_fill(by_token["masked_ratio"], 0.0)
        if REFERENCE in inputs.frozen_logprobs:
            by_token["kl"] = k3(inputs.logprobs, inputs.frozen_logprobs[REFERENCE])
            losses = losses + update.value(self.options.kl_coef) * by_token["kl"]
        metrics = {name: each.detach().sum() / update.num_tokens for name, each in by_token.items()}
        return Loss(self.aggregate(losses, inputs.rows, update), metrics)

    def aggregate(self, losses: Tensor, rows: Tensor, update: Update) -> Tensor:
        if self.options.token_level_loss:
            return losses.sum() / update.num_tokens
        if self.options.skip_length_normalization:
            return losses.sum() / update.num_rows
        return (losses / rows.bincount()[rows]).sum() / update.num_rows


class UsersLoss(PolicyGradient):
    """A function named as `file.py:function`, which asks for its arguments by name."""

    def token_losses(self, inputs: LossInputs, update: Update) -> tuple[Tensor, dict[str, Tensor]]:
        import torch

        offered = {
            "logprobs": inputs.logprobs,
            "proximal_logprobs": inputs.proximal_logprobs,
            "behaviour_logprobs": inputs.behaviour_logprobs,
            "advantages": inputs.advantages,
            "ages": inputs.ages,
            "rows": inputs.rows,
            "reference_logprobs": inputs.frozen_logprobs.get(REFERENCE),
        }
        result = call_by_name(self.name, load_function(self.name), offered)
        if not torch.is_tensor(result) or result.shape != inputs.rows.shape or not result.grad_fn:
            raise RunError(
                f"objective.loss: {self.name} must return a tensor of one loss for each token, "
                "computed from `logprobs`."
            )
        return result, {}


class ClippedLoss(PolicyGradient):
    options: ClipOptions

    @staticmethod
    @abstractmethod
    def formula(inputs: LossInputs, bounds: ClipBounds) -> TokenLosses: ...

    def check_options(self) -> None:
        super().check_options()
        if extremes(self.options.epsilon)[1] >= 1:
            raise ValueError("epsilon must be below 1, or the clip's lower edge is not positive.")

    def bounds(self, update: Update) -> ClipBounds:
        epsilon = update.value(self.options.epsilon)
        return ClipBounds(
            low=1 - epsilon,
            high=1 + epsilon + update.value(self.options.epsilon_higher),
            cap=update.value(self.options.importance_weight_cap_ratio),
        )

    def token_losses(self, inputs: LossInputs, update: Update) -> tuple[Tensor, dict[str, Tensor]]:
        found = self.formula(inputs, self.bounds(update))
        return found.losses, {
            "clip_ratio": found.clipped,
            "out_of_date_ratio": found.out_of_window,
            "capped_ratio": found.capped,
        }


class WindowedLoss(ClippedLoss):
    options: WindowOptions

    def check_options(self) -> None:
        super().check_options()
        if self.options.strict_in_bound:
            self.options.refuse_idle(["out_of_date_decay"], "strict_in_bound is false")

    def bounds(self, update: Update) -> ClipBounds:
        decay, strict = self.options.out_of_date_decay, self.options.strict_in_bound
        return replace(super().bounds(update), decay=decay, strict=strict)


class GRPO(WindowedLoss):
    options: GrpoOptions
    formula = staticmethod(grpo)
    default_betas: tuple[float | None, float | None] = (None, None)

    def bounds(self, update: Update) -> ClipBounds:
        given = self.options.beta1, self.options.beta2
        beta1, beta2 = (
            default if beta is None else update.value(beta)
            for beta, default in zip(given, self.default_betas, strict=True)
        )
        return replace(super().bounds(update), beta1=beta1, beta2=beta2)


class CEGRPO(GRPO):
    default_betas = (0.75, 1.0)


class GSPO(GRPO):
    formula = staticmethod(gspo)


class MiniRL(WindowedLoss):
    formula = staticmethod(minirl)


class CISPO(ClippedLoss):
    formula = staticmethod(cispo)


def importance_ratios(inputs: LossInputs, *, by_row: bool = False) -> tuple[Tensor, Tensor]:
    """Return `ratio` and `weight`, as the top of this file defines them, without gradients."""

    def ratio(above: Tensor, below: Tensor) -> Tensor:
        log = (above - below).detach()
        if by_row:
            log = (inputs.row_sums(log) / inputs.rows.bincount())[inputs.rows]
        return log.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO).exp()

    proximal = inputs.proximal_logprobs
    return ratio(inputs.logprobs, proximal), ratio(proximal, inputs.behaviour_logprobs)


def _clipped_surrogate(inputs: LossInputs, bounds: ClipBounds, *, by_row: bool) -> TokenLosses:
    ratio, weight = importance_ratios(inputs, by_row=by_row)
    low, high = _clipped_sides(inputs, ratio, bounds)
    factor, no_gradient = ratio, low.new_zeros(low.shape)
    for side, edge, beta in ((low, bounds.low, bounds.beta1), (high, bounds.high, bounds.beta2)):
        factor = factor.masked_fill(side, edge if beta is None else edge * beta)
        if beta is None:
            no_gradient = no_gradient | side
    # 1 in value, and with the log-prob's gradient: this makes `factor` a live ratio.
    unit = (inputs.logprobs - inputs.logprobs.detach()).masked_fill(no_gradient, 0.0).exp()
    gain = factor * unit * inputs.advantages
    out_of_window = _out_of_window(inputs, _lag(inputs, by_row=by_row), bounds)
    return _weighted(gain, factor, weight, low | high, out_of_window, bounds)


def _clipped_sides(inputs: LossInputs, ratio: Tensor, bounds: ClipBounds) -> tuple[Tensor, Tensor]:
    advantages = inputs.advantages
    return (advantages < 0) & (ratio < bounds.low), (advantages > 0) & (ratio > bounds.high)


def _lag(inputs: LossInputs, *, by_row: bool) -> Tensor:
    """Return how far the policy has moved from the weights that sampled each token.

    If those are the ones that the step began with, the sampler's log-prob differs from the proximal
    one by rounding alone. In bfloat16 that would be enough to leave a narrow window.
    """
    sampled = inputs.behaviour_logprobs
    if inputs.examples:
        is_fresh = sampled.new_tensor(np.concatenate([each.on_policy for each in inputs.examples]))
        sampled = inputs.proximal_logprobs.where(is_fresh.bool(), sampled)
    ratio, weight = importance_ratios(replace(inputs, behaviour_logprobs=sampled), by_row=by_row)
    return ratio * weight


def _out_of_window(inputs: LossInputs, lag: Tensor, bounds: ClipBounds) -> Tensor:
    """Return which tokens have already moved too far from the sampler, the way they are pushed."""
    width = 1.0 if bounds.strict else bounds.cap * (-bounds.decay * inputs.ages).exp()
    above = (inputs.advantages > 0) & (lag > 1 + (bounds.high - 1) * width)
    return above | ((inputs.advantages < 0) & (lag < 1 - (1 - bounds.low) * width))


def _weighted(
    gain: Tensor,
    factor: Tensor,
    weight: Tensor,
    clipped: Tensor,
    out_of_window: Tensor,
    bounds: ClipBounds,
) -> TokenLosses:
    """Apply the window, and a weight capped so that `weight * factor` stays within the cap."""
    losses = (-weight.minimum(bounds.cap / factor) * gain).masked_fill(out_of_window, 0.0)
    return TokenLosses(losses, clipped, out_of_window, weight * factor > bounds.cap)
