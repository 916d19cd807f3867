"""Pruned prefill. What it leaves in the cache is decoded like any shorter prompt."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from rollbook_core.models.prefix_tree import pack
from rollbook_core.types import Floats, Ids, Pruning, Sampling
from rollbook_glimpse.layerwise import ContinuationTree, PromptForward
from rollbook_glimpse.masks import Mask, Prompt
from rollbook_glimpse.pruned_model import PrunedCausalLM
from rollbook_sampler.engines import Generation
from rollbook_sampler.engines.transformers.batch import Batch, Lane
from rollbook_sampler.engines.transformers.prefix_cache import PrefixCache
from rollbook_sampler.engines.transformers.requests import Branch, Request
from rollbook_sampler.engines.transformers.shared_decoder import PREFILL_TOKENS, SharedDecoder


class PrunedRequest(Request):
    """Its mask is chosen once, so it outlasts an update of the weights."""

    def __init__(
        self,
        layout: Prompt,
        seeds: Sequence[int],
        sampling: Sampling,
        mask: Mask | Callable[[Floats], Mask],
        max_length: int | None = None,
    ) -> None:
        """`mask` is that of some boxes, or what makes one from the predictor's probabilities."""
        super().__init__(layout.tokens, seeds, sampling, layout.pictures)
        self.layout, self._max_length = layout, max_length
        self.choose = mask if callable(mask) and layout.images else None
        self.pruning = None if callable(mask) else Pruning(mask, layout.grids, "boxes")
        if self.choose is None:
            self._shorten()

    @property
    def survivors(self) -> Ids:
        return self.layout.survivors(self.pruning.kept if self.pruning else None)

    @property
    def room(self) -> int:
        """How many tokens may follow what is left of the prompt."""
        wanted = self.sampling.max_new_tokens
        return min(wanted, self._max_length - len(self.survivors)) if self._max_length else wanted

    def generations(self) -> list[Generation]:
        made = super().generations()
        return [replace(each, row=replace(each.row, pruning=self.pruning)) for each in made]

    def settle(self, keep_probs: Floats) -> None:
        if self.choose:
            self.pruning = Pruning(self.choose(keep_probs), self.layout.grids, "predictor")
            self.choose = None
            self._shorten()

    def _shorten(self) -> None:
        self.sampling = replace(self.sampling, max_new_tokens=max(1, self.room))


class PrunedDecoder(SharedDecoder):
    _lm: PrunedCausalLM

    def admit(self, groups: list[tuple[PrunedRequest, list[Ids]]]) -> Tensor:
        """Append a row for each reply so far of each request, and return their states."""
        lm, requests = self._lm, [request for request, _ in groups]
        prompts = [request.layout for request in requests]
        prompt_pass = None
        if any(request.choose for request in requests):
            keep_probs, prompt_pass = lm.keep_probs(prompts)
            for request, own in zip(requests, keep_probs, strict=True):
                request.settle(own)
        survivors = [request.survivors for request in requests]
        tails = [(number, reply) for number, (_, replies) in enumerate(groups) for reply in replies]
        continuation = ContinuationTree.of(survivors, tails)
        forward = lm.pruned(prompt_pass or PromptForward(lm, prompts), continuation)
        entries = torch.cat(list(forward.entries.values())).permute(2, 0, 1, 3).flatten(1)
        slots: dict[int, int] = {}  # of each request's prompt
        for (number, _), path in zip(tails, continuation.tree.paths, strict=True):
            nodes, split, prompt = lm.tensor(path), len(survivors[number]), prompts[number]
            if number not in slots:
                slots[number] = self._prompts.append(entries[nodes[:split]])
            self._prompt_of.append(slots[number])
            self._reply_of.append(self._replies.append(entries[nodes[split:]]))
            # Positions go on from the whole prompt's, not from the cache's length.
            dropped = len(prompt.tokens) - split
            self._shifts.append(lm.shift_after(prompt.tokens, prompt.pictures) + dropped)
        return forward.states[lm.tensor([path[-1] for path in continuation.tree.paths])]


class PrunedLane(Lane):
    decoder: PrunedDecoder

    def __init__(self, lm: PrunedCausalLM) -> None:
        # No prefix cache: what a prompt's first tokens leave behind depends on its last ones.
        super().__init__(PrunedDecoder(lm, PrefixCache(0)))
        self._chunk = PREFILL_TOKENS[lm.device.type]

    def _add(self, arrivals: list[Request]) -> list[Tensor]:
        running = [cast(PrunedRequest, each) for each in arrivals if not each.finished]
        states = []
        for members in pack([[request.prompt] for request in running], self._chunk):
            groups = [(running[number], _branches(running[number])) for number, _ in members]
            self.branches += [branch for _, branches in groups for branch in branches]
            replies = [(own, [branch[0].reply for branch in branches]) for own, branches in groups]
            states.append(self.decoder.admit(replies))
        return states


class PrunedBatch(Batch):
    def _new_lane(self, *, shared: bool) -> Lane:
        return PrunedLane(cast(PrunedCausalLM, self._policy.lm))


def _branches(request: Request) -> list[Branch]:
    by_reply: dict[bytes, Branch] = {}
    for rollout in request.rollouts:
        if not rollout.ending:
            by_reply.setdefault(rollout.reply.tobytes(), []).append(rollout)
    return list(by_reply.values())
