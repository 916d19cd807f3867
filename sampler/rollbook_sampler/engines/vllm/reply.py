"""Turning vLLM's stream of outputs into a row."""

import math
from typing import Any

import numpy as np

from rollbook_core.types import Ids, Row, Sampling, Span, Stop
from rollbook_sampler.engines import Generation


class Reply:
    """One rollout's tokens so far. It takes several requests if it moves to a newer adapter."""

    def __init__(self, prompt: Ids, sampling: Sampling) -> None:
        self.prompt, self.sampling = prompt, sampling
        self.tokens: list[int] = []
        self.ending: Stop | None = None
        self._logprobs: list[float] = []
        self._top_ids: list[list[int]] = []
        self._top_logprobs: list[list[float]] = []
        self._starts: dict[int, int] = {}  # where each span starts, and its version

    def extend(self, output: Any, version: int | None) -> None:
        """Add a `CompletionOutput`. With no `version`, the last one lists them all."""
        if version is not None and version != next(reversed(self._starts.values()), None):
            self._starts[len(self.tokens)] = version
        for token, candidates in zip(output.token_ids, output.logprobs or (), strict=True):
            self._append(token, candidates)
        if output.finish_reason is None:
            return
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with reason {output.finish_reason!r}")
        self.ending = output.finish_reason
        if version is None:
            self._starts = {span.start: int(span.version) for span in output.weight_versions}

    def generation(self) -> Generation:
        assert self.ending is not None
        stops = [*list(self._starts)[1:], len(self.tokens)]
        spans = tuple(map(self._span, self._starts, stops))
        tokens = np.concatenate([self.prompt, np.array(self.tokens, np.int32)])
        return Generation(Row(tokens, spans), self.ending)

    def _append(self, token: int, candidates: dict[int, Any]) -> None:
        logprob = candidates[token].logprob
        if not math.isfinite(logprob):
            raise FloatingPointError("the model's logits are not finite")
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if width := self.sampling.top_logprobs:
            # The sampled token is listed as one extra when it is not among the best.
            best = [id_ for id_ in candidates if id_ != token or len(candidates) == width]
            best.sort(key=lambda id_: candidates[id_].rank)
            self._top_ids.append(best)
            self._top_logprobs.append([candidates[id_].logprob for id_ in best])

    def _span(self, start: int, stop: int) -> Span:
        has_top = self.sampling.top_logprobs > 0
        return Span(
            len(self.prompt) + start,
            self._starts[start],
            np.array(self._logprobs[start:stop], np.float32),
            top_ids=np.array(self._top_ids[start:stop], np.int32) if has_top else None,
            top_logprobs=np.array(self._top_logprobs[start:stop], np.float32) if has_top else None,
        )
