"""Requests in flight, and drawing their next tokens.

Each rollout has its own stream of random numbers, and a token is drawn by inverting the cumulative
distribution at the stream's next number. So a seed gives the same reply whatever else is in the
batch, and rollouts that share a row of logits can still draw different tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.distribution import History, cut_tokens, keep_allowed, shape_logits
from rollbook_core.types import Experts, Ids, MediaItem, Row, Sampling, Span, Stop
from rollbook_sampler.engines import Generation

if TYPE_CHECKING:
    from rollbook_core.models.grammar import Grammar

_BLOCK = 128


class Request:
    def __init__(
        self,
        prompt: Ids,
        seeds: Sequence[int],
        sampling: Sampling,
        pictures: Sequence[MediaItem] = (),
        grammar: "Grammar | None" = None,
        on_token: Callable[[int], None] | None = None,
    ) -> None:
        self.prompt, self.sampling, self.pictures = prompt, sampling, pictures
        self.grammar, self.on_token = grammar, on_token
        self.rollouts = [Rollout(self, seed) for seed in seeds]
        self.cancelled = False

    @property
    def finished(self) -> bool:
        return all(rollout.ending for rollout in self.rollouts)

    @property
    def length(self) -> int:
        """That of its running rollouts, with the prompt. They all draw in the same steps."""
        return len(self.prompt) + max(len(rollout.draws) for rollout in self.rollouts)

    def generations(self) -> list[Generation]:
        return [rollout.generation() for rollout in self.rollouts]


@dataclass(frozen=True)
class Draw:
    """One sampled token."""

    token: int
    logprob: float
    version: int
    top_ids: list[int]
    top_logprobs: list[float]


class Rollout:
    def __init__(self, request: Request, seed: int) -> None:
        self.request = request
        self.random = np.random.default_rng(seed)
        self.draws: list[Draw] = []
        self.matcher = request.grammar.start() if request.grammar else None
        self._experts: list[Experts] = []

    @property
    def reply(self) -> Ids:
        return np.array([draw.token for draw in self.draws], np.int32)

    @property
    def ending(self) -> Stop | None:
        sampling = self.request.sampling
        if self.draws and self.draws[-1].token in sampling.stop_token_ids:
            return "stop"
        return "length" if len(self.draws) >= sampling.max_new_tokens else None

    def add(self, draw: Draw) -> None:
        self.draws.append(draw)
        if self.matcher:
            self.matcher.consume_token(draw.token)
        if self.request.on_token:
            self.request.on_token(draw.token)

    def note_experts(self, just_run: Experts) -> None:
        """Call before each draw. If newer weights ran the row again, only its end is kept."""
        self._experts.append(just_run[-1:] if self.draws else just_run)

    def generation(self) -> Generation:
        assert self.ending is not None
        spans, start = [], len(self.request.prompt)
        for _, draws in groupby(self.draws, key=lambda draw: draw.version):
            spans.append(self._span(start, list(draws)))
            start = spans[-1].stop
        tokens = np.concatenate([self.request.prompt, self.reply])
        experts = np.concatenate(self._experts) if self._experts else None
        return Generation(Row(tokens, tuple(spans), experts=experts), self.ending)

    def _span(self, start: int, draws: list[Draw]) -> Span:
        span = Span(start, draws[0].version, np.array([d.logprob for d in draws], np.float32))
        if not self.request.sampling.top_logprobs:
            return span
        top_ids = np.array([draw.top_ids for draw in draws], np.int32)
        top_logprobs = np.array([draw.top_logprobs for draw in draws], np.float32)
        return replace(span, top_ids=top_ids, top_logprobs=top_logprobs)


# Rollouts of one request that have drawn the same tokens so far, and so share one batch row.
Branch = list[Rollout]


def draw_next_tokens(branches: Sequence[Branch], logits: Tensor, version: int) -> None:
    """Append a token to every rollout, given one line of logits for each branch."""
    by_settings: dict[Sampling, list[int]] = {}
    for line, branch in enumerate(branches):
        by_settings.setdefault(branch[0].request.sampling, []).append(line)
    for sampling, lines in by_settings.items():
        chosen = logits if len(by_settings) == 1 else logits[lines]
        _draw([branches[line] for line in lines], chosen, sampling, version)


def _draw(branches: list[Branch], logits: Tensor, sampling: Sampling, version: int) -> None:
    firsts = [branch[0] for branch in branches] if sampling.penalises else []
    logits = shape_logits(logits, sampling, [History(r.request.prompt, r.reply) for r in firsts])
    if any(matchers := [branch[0].matcher for branch in branches]):
        logits = keep_allowed(logits, [m.compute_bitmask() if m else None for m in matchers])
    greedy = sampling.temperature == 0
    if sampling.truncates and not greedy:
        logits = logits.masked_fill(cut_tokens(logits, sampling), -torch.inf)
    probs, width = logits.softmax(-1), max(map(len, branches))
    if greedy:
        tokens = logits.argmax(-1, keepdim=True).expand(-1, width)
    else:
        tokens = _invert_cdf(probs, _uniforms(branches, width).to(probs.device))
    top = logits.log_softmax(-1) if sampling.top_logprobs else logits[:, :0]
    best, best_ids = top.topk(sampling.top_logprobs)
    lines = (tokens, probs.gather(-1, tokens).log(), best_ids, best)
    for branch, ids, values, top_ids, top_values in zip(
        branches, *(line.tolist() for line in lines), strict=True
    ):
        for rollout, token, logprob in zip(branch, ids, values, strict=False):
            rollout.add(Draw(token, logprob, version, top_ids, top_values))


def _uniforms(branches: list[Branch], width: int) -> Tensor:
    uniforms = np.zeros((len(branches), width))
    for line, branch in enumerate(branches):
        uniforms[line, : len(branch)] = [rollout.random.random() for rollout in branch]
    return torch.from_numpy(uniforms)


def _invert_cdf(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Find a block of the vocabulary and then a token in it, which spares a long running sum."""
    if short := -probs.shape[1] % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, short))
    blocks = probs.unflatten(1, (-1, _BLOCK))
    masses = blocks.sum(-1)
    if not masses.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    chosen, rest = _locate(masses, uniforms)
    inside = blocks.gather(1, chosen[..., None].expand(-1, -1, _BLOCK))
    return chosen * _BLOCK + _locate(inside, rest[..., None])[0][..., 0]


def _locate(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entries at which these shares of the total are reached, and how far into them."""
    ends = masses.cumsum(-1, dtype=torch.float64)
    total = ends[..., -1:]
    # Strictly below the total, so that rounding can never select an entry of probability 0.
    points = (shares * total).minimum(total.nextafter(torch.zeros_like(total)))
    found = torch.searchsorted(ends, points, right=True)
    return found, (1 - (ends.gather(-1, found) - points) / masses.gather(-1, found)).clamp(min=0)
