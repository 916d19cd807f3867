"""The losses, as pure functions. Every tensor has one entry per trained token, with no padding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Far beyond any cap, and small enough that a product of two ratios stays finite.
_LARGEST_LOG_RATIO = 40.0


@dataclass(frozen=True)
class Tokens:
    logprobs: Tensor  # the only one with a gradient
    proximal_logprobs: Tensor
    behaviour_logprobs: Tensor
    advantages: Tensor
    ages: Tensor  # steps since the token was sampled
    rows: Tensor  # which row it is in, from 0; a row is never split


@dataclass(frozen=True)
class Bounds:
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


def grpo(tokens: Tokens, bounds: Bounds) -> TokenLosses:
    """The clipped surrogate. With a beta, that side's clipped tokens keep a gradient (CE-GRPO)."""
    return _clipped_surrogate(tokens, bounds, *_ratios(tokens))


def gspo(tokens: Tokens, bounds: Bounds) -> TokenLosses:
    """GRPO in which each token has the geometric mean of its row's ratios."""
    return _clipped_surrogate(tokens, bounds, *_ratios(tokens, by_row=True))


def minirl(tokens: Tokens, bounds: Bounds) -> TokenLosses:
    ratio, weight = _ratios(tokens)
    clipped = torch.logical_or(*_clipped_sides(tokens, ratio, bounds))
    gain = torch.where(clipped, 0.0, ratio * tokens.advantages * tokens.logprobs)
    return _weigh(gain, ratio, weight, clipped, _external(tokens, ratio * weight, bounds), bounds)


def cispo(tokens: Tokens, bounds: Bounds) -> TokenLosses:
    ratio, weight = _ratios(tokens)
    clipped = torch.logical_or(*_clipped_sides(tokens, ratio, bounds))
    factor = ratio.clamp(max=bounds.high)
    gain = factor * tokens.advantages * tokens.logprobs
    return _weigh(gain, factor, weight, clipped, torch.zeros_like(clipped), bounds)


POLICY_LOSSES: dict[str, Callable[[Tokens, Bounds], TokenLosses]] = {
    "GRPO": grpo,
    "CE-GRPO": grpo,
    "GSPO": gspo,
    "MINIRL": minirl,
    "CISPO": cispo,
}


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    difference = (reference_logprobs - logprobs).clamp(max=_LARGEST_LOG_RATIO)
    return difference.exp() - difference - 1


def preference(margins: Tensor, beta: Tensor, loss_type: str) -> Tensor:
    """Return each pair's loss, from the chosen's log-ratio to the reference less the rejected's."""
    if loss_type == "ipo":
        return (margins - 1 / (2 * beta)).square()
    return -torch.nn.functional.logsigmoid(beta * margins)


def row_sums(values: Tensor, rows: Tensor) -> Tensor:
    return values.new_zeros(int(rows.max()) + 1).index_add(0, rows, values)


def _ratios(tokens: Tokens, *, by_row: bool = False) -> tuple[Tensor, Tensor]:
    """Return current / proximal and proximal / behaviour, without gradients."""

    def ratio(above: Tensor, below: Tensor) -> Tensor:
        log = (above - below).detach()
        if by_row:
            log = (row_sums(log, tokens.rows) / tokens.rows.bincount())[tokens.rows]
        return log.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO).exp()

    proximal = tokens.proximal_logprobs
    return ratio(tokens.logprobs, proximal), ratio(proximal, tokens.behaviour_logprobs)


def _clipped_surrogate(
    tokens: Tokens, bounds: Bounds, ratio: Tensor, weight: Tensor
) -> TokenLosses:
    low, high = _clipped_sides(tokens, ratio, bounds)
    factor, live = ratio, torch.ones_like(low)
    for side, edge, beta in ((low, bounds.low, bounds.beta1), (high, bounds.high, bounds.beta2)):
        factor = torch.where(side, edge if beta is None else edge * beta, factor)
        if beta is None:
            live = live & ~side
    # 1 in value, and with the log-prob's gradient: this makes `factor` a live ratio.
    unit = torch.where(live, tokens.logprobs - tokens.logprobs.detach(), 0.0).exp()
    gain = factor * unit * tokens.advantages
    return _weigh(
        gain, factor, weight, low | high, _external(tokens, ratio * weight, bounds), bounds
    )


def _clipped_sides(tokens: Tokens, ratio: Tensor, bounds: Bounds) -> tuple[Tensor, Tensor]:
    advantages = tokens.advantages
    return (advantages < 0) & (ratio < bounds.low), (advantages > 0) & (ratio > bounds.high)


def _external(tokens: Tokens, lag: Tensor, bounds: Bounds) -> Tensor:
    """Return which tokens have already moved too far from the sampler, the way they are pushed."""
    width = 1.0 if bounds.strict else bounds.cap * torch.exp(-bounds.decay * tokens.ages)
    above = (tokens.advantages > 0) & (lag > 1 + (bounds.high - 1) * width)
    return above | ((tokens.advantages < 0) & (lag < 1 - (1 - bounds.low) * width))


def _weigh(
    gain: Tensor, factor: Tensor, weight: Tensor, clipped: Tensor, outside: Tensor, bounds: Bounds
) -> TokenLosses:
    """Apply the window, and a weight capped so that `weight * factor` stays within the cap."""
    losses = torch.where(outside, 0.0, -weight.minimum(bounds.cap / factor) * gain)
    return TokenLosses(losses, clipped, outside, weight * factor > bounds.cap)
