"""From logits to the distribution that tokens are drawn from.

The Transformers engine draws from this and the learner differentiates through it, so equal
weights give a ratio of 1 under any settings. The steps have the effect of vLLM's order: a grammar's
mask, penalties, temperature, min-p, top-k, top-p. `mean_gap` measures how far apart the sides are.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollbook_core.types import Ids, Sampling


class History(NamedTuple):
    """What came before a position. Only penalties read it."""

    prompt: Ids
    reply: Ids


def shape_logits(logits: Tensor, sampling: Sampling, histories: Sequence[History]) -> Tensor:
    """Apply penalties and temperature to [positions, vocabulary] logits, in float32."""
    logits = logits.float()
    if sampling.penalises:
        logits = _penalise(logits, sampling, histories)
    return logits if sampling.temperature in (0, 1) else logits / sampling.temperature


def keep_allowed(logits: Tensor, masks: Sequence[bytes | None]) -> Tensor:
    """Remove from each line the tokens whose bit is 0 in its mask, if it has one."""
    width = logits.shape[-1]
    size = math.ceil(width / 8)
    packed = bytearray().join((mask or b"\xff" * size)[:size].ljust(size, b"\0") for mask in masks)
    octets = torch.frombuffer(packed, dtype=torch.uint8).view(-1, size, 1).to(logits.device)
    bits = octets & 2 ** torch.arange(8, dtype=torch.uint8, device=logits.device)
    return logits.masked_fill(bits.flatten(1)[:, :width] == 0, -torch.inf)


@torch.no_grad()
def cut_tokens(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return which tokens truncation removes from shaped logits. The best always stays."""
    cut = torch.zeros_like(logits, dtype=torch.bool)
    if sampling.min_p > 0:
        probs = logits.softmax(-1)
        cut |= probs < sampling.min_p * probs.amax(-1, keepdim=True)
    if 0 < sampling.top_k < logits.shape[-1]:
        cut |= logits < logits.topk(sampling.top_k).values[:, -1:]
    if sampling.top_p < 1:
        ascending, order = logits.masked_fill(cut, -torch.inf).sort(-1)
        in_tail = ascending.softmax(-1).cumsum(-1) <= 1 - sampling.top_p
        in_tail[:, -1] = False
        cut |= torch.zeros_like(cut).scatter(-1, order, in_tail)
    return cut


def _penalise(logits: Tensor, sampling: Sampling, histories: Sequence[History]) -> Tensor:
    counts = _count([history.reply for history in histories], logits)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = (counts + _count([history.prompt for history in histories], logits)) > 0
        logits = logits * torch.where(seen, torch.where(logits > 0, 1 / penalty, penalty), 1.0)
    return logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)


def _count(sequences: list[Ids], like: Tensor) -> Tensor:
    ids = [torch.tensor(sequence[sequence >= 0], dtype=torch.long) for sequence in sequences]
    return torch.stack([each.bincount(minlength=like.shape[-1]) for each in ids]).to(like)


# Mean absolute log-prob difference. Each is well above what rounding alone gives.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}
ADVICE = "If the gap is expected, raise learner.max_logprob_gap."


def mean_gap(
    left: NDArray[np.floating], right: NDArray[np.floating], ignored_share: float = 0
) -> float:
    """Return the mean absolute difference, leaving out that share of the largest."""
    gaps = np.sort(np.abs(left - right))
    return float(gaps[: max(1, int(len(gaps) * (1 - ignored_share)))].mean())
