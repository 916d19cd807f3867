"""Continuous batching: requests join between any two tokens, and finished rows leave at once.

Each step draws one token for every running rollout. Rollouts that have drawn the same tokens so far
form a branch, and take one row of the batch. A branch forks when its rollouts draw different
tokens. New requests are prefilled in the same step, and their rows are appended.

Rows that one decoder can run together form a lane. Usually there is a single lane for everything.
If the model needs its own kind of cache, each request has a lane to itself.

When the weights change, every cache is dropped. Running requests then join again as if they were
new, with their replies so far, so each token comes from a single version. A request also joins
again when it reaches the length at which the model's position scaling changes.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from rollbook_core.types import Ids, MediaItem, Sampling, Weights
from rollbook_sampler.engines.transformers.expert_log import ExpertLog
from rollbook_sampler.engines.transformers.graphs import Graphs, Recorder
from rollbook_sampler.engines.transformers.native_decoder import NativeDecoder
from rollbook_sampler.engines.transformers.policy import Policy
from rollbook_sampler.engines.transformers.prefix_cache import PrefixCache
from rollbook_sampler.engines.transformers.requests import Branch, Request, draw_next_tokens
from rollbook_sampler.engines.transformers.shared_decoder import SharedDecoder


class Decoder(Protocol):
    """Keeps the caches of a list of rows. Methods return the states for each row's next token."""

    experts: ExpertLog | None  # kept up to date, if it has one

    def add(self, groups: list[tuple[Ids, list[Ids]]], pictures: Sequence[MediaItem]) -> Tensor:
        """Append a row for each reply of each (prompt, replies so far)."""

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Replace the rows: new row i is old row `parents[i]` followed by `tokens[i]`."""

    def remember(self, row: int, tokens: Ids) -> None:
        """Offer a row, which holds these tokens, to later requests that begin with them."""

    def clear(self) -> None: ...


class Lane:
    """A decoder and the branch in each of its rows."""

    def __init__(self, decoder: Decoder, switch: int = sys.maxsize) -> None:
        """A row is run anew once it has more than `switch` tokens."""
        self.decoder, self.switch = decoder, switch
        self.branches: list[Branch] = []

    def step(self, arrivals: list[Request]) -> list[Tensor]:
        """Return the states for every row's next token, in parts that follow `branches`."""
        running = dict.fromkeys(rollout.request for branch in self.branches for rollout in branch)
        switching = [
            each for each in running if each.length == self.switch + 1 and not each.finished
        ]
        states = self._advance(switching) + self._add(switching + arrivals)
        if log := self.decoder.experts:
            for branch, pieces in zip(self.branches, log.rows, strict=True):
                for rollout in branch:
                    rollout.note_experts(pieces[-1])
        return states

    def _advance(self, switching: list[Request]) -> list[Tensor]:
        """Feed each row its last token. Ended rollouts leave, and the others may fork."""
        forks: dict[tuple[int, int], Branch] = {}  # by parent row and token
        for row, branch in enumerate(self.branches):
            if ended := next((rollout for rollout in branch if rollout.ending), None):
                self.decoder.remember(row, np.concatenate([ended.request.prompt, ended.reply[:-1]]))
            for rollout in branch:
                if not (
                    rollout.ending or rollout.request.cancelled or rollout.request in switching
                ):
                    forks.setdefault((row, rollout.draws[-1].token), []).append(rollout)
        self.branches = list(forks.values())
        if not forks:
            self.decoder.clear()
            return []
        return [self.decoder.advance([row for row, _ in forks], [token for _, token in forks])]

    def _add(self, arrivals: list[Request]) -> list[Tensor]:
        # A group's episodes each make a request of their own, often with the same prompt.
        by_prompt: dict[tuple[bytes, Sampling, str | None], dict[bytes, Branch]] = {}
        for request in arrivals:
            grammar = request.grammar.source if request.grammar else None
            key = request.prompt.tobytes(), request.sampling, grammar
            by_reply = by_prompt.setdefault(key, {})
            for rollout in request.rollouts:
                if not rollout.ending:
                    by_reply.setdefault(rollout.reply.tobytes(), []).append(rollout)
        groups = []
        for by_reply in by_prompt.values():
            branches = list(by_reply.values())
            self.branches += branches
            groups.append((branches[0][0].request.prompt, [each[0].reply for each in branches]))
        pictures = list(dict.fromkeys(each for request in arrivals for each in request.pictures))
        return [self.decoder.add(groups, pictures)] if groups else []


class Batch:
    def __init__(
        self, policy: Policy, cache_bytes: int = 0, recorder: Callable[[], Recorder] | None = None
    ) -> None:
        self._policy, self._cache, self._recorder = policy, PrefixCache(cache_bytes), recorder
        self.sampled_tokens = 0
        self.requests: list[Request] = []
        self._interrupted: list[Request] = []
        self._lanes: dict[Request | None, Lane] = {}
        self._graphs: Graphs | None = None

    def step(self, arrivals: list[Request]) -> list[Request]:
        """Draw one token for every running rollout, and return the requests that finished."""
        self.requests += arrivals
        joining = self._assign_lanes(self._interrupted + arrivals)
        self._interrupted = []
        for key, lane in list(self._lanes.items()):
            states = lane.step(joining.get(key, []))
            self._draw(lane.branches, states)
            has_recordings = key is None and self._recorder is not None
            if not lane.branches and not has_recordings:
                del self._lanes[key]
        finished = [request for request in self.requests if request.finished]
        self.requests = [r for r in self.requests if not r.finished and not r.cancelled]
        return finished

    def update(self, version: int, weights: Weights | None) -> None:
        """Load a version. Running requests rebuild their caches with it at the next step."""
        self._interrupted = list(self.requests)
        self._cache.clear()
        if self._graphs and not self._graphs.is_usable:
            self._recorder = None  # or every version would try, and warn, again
        if self._recorder and None in self._lanes and self._policy.loads_in_place(weights):
            self._lanes = {None: self._lanes[None]}  # whose recordings still hold
            self._lanes[None].branches = []
            self._lanes[None].decoder.clear()
        else:
            self._lanes, self._graphs = {}, None
        self._policy.load(version, weights)

    def _assign_lanes(self, requests: list[Request]) -> dict[Request | None, list[Request]]:
        """Requests share the lane None, unless the architecture needs its own kind of cache."""
        joining: dict[Request | None, list[Request]] = {}
        for request in requests:
            length = len(request.prompt) + request.sampling.max_new_tokens
            fits = self._policy.lm.tree_budget(length) == length
            key = None if self._policy.shares_prompts and fits else request
            if key not in self._lanes:
                self._lanes[key] = self._new_lane(shared=key is None)
            joining.setdefault(key, []).append(request)
        return joining

    def _new_lane(self, *, shared: bool) -> Lane:
        lm = self._policy.lm
        experts = ExpertLog.of(lm) if self._policy.records_experts else None
        if not shared:
            return Lane(NativeDecoder(lm, experts), lm.rope.switch)
        self._graphs = Graphs(lm, self._recorder) if self._recorder else None
        return Lane(SharedDecoder(lm, self._cache, self._graphs, experts), lm.rope.switch)

    def _draw(self, branches: list[Branch], states: list[Tensor]) -> None:
        start = 0
        for part in states:
            logits = self._policy.lm.head(part)
            draw_next_tokens(branches[start : start + len(part)], logits, self._policy.version)
            start += len(part)
        self.sampled_tokens += sum(map(len, branches))
