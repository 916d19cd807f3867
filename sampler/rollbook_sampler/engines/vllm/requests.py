"""A request as vLLM takes it, and its stream of outputs as a row.

Prompts go in past vLLM's own preprocessing. So it sees the very pixels and ids that the learner
does, and never has to find placeholders among tokens that the model has sampled.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rollbook_core.errors import ConfigError, GrammarError
from rollbook_core.models.vision.families import family_of
from rollbook_core.models.vision.images import Read, from_png
from rollbook_core.models.vision.placeholders import to_model_ids
from rollbook_core.types import Experts, Ids, MediaItem, Row, Sampling, Span, Stop
from rollbook_sampler.engines import Generation

if TYPE_CHECKING:
    from vllm.logprobs import Logprob
    from vllm.multimodal.inputs import MultiModalKwargsItem
    from vllm.outputs import CompletionOutput
    from vllm.sampling_params import SamplingParams

    from rollbook_core.models.grammar import Grammar

VllmPrompt = dict[str, Any]  # `prompt_token_ids`, and vLLM's `mm_` keys if there are pictures

# These have a line for each patch or tile. All other inputs have one line for the picture.
_FLAT = ("pixel_values", "pixel_values_videos", "pixel_attention_mask")


def sampling_params(
    sampling: Sampling, seed: int, grammar: "Grammar | None" = None
) -> "SamplingParams":
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    return SamplingParams(
        seed=seed,
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        stop_token_ids=list(sampling.stop_token_ids),
        ignore_eos=True,
        logprobs=sampling.top_logprobs,
        structured_outputs=StructuredOutputsParams(grammar=grammar.source) if grammar else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def scoring_params(top_k: int = 0) -> "SamplingParams":
    from vllm.sampling_params import SamplingParams

    return SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=top_k, detokenize=False)


class PromptBuilder:
    def __init__(self, folder: Path, read: Read) -> None:
        self._family, self._read = family_of(folder), read

    def build(self, tokens: Ids, pictures: Sequence[MediaItem]) -> VllmPrompt:
        prompt = {"prompt_token_ids": to_model_ids(tokens, pictures).tolist()}
        if not (tokens < 0).any():
            return prompt
        from vllm.inputs import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange
        from vllm.platforms import current_platform

        assert self._family is not None
        # Its CPU backend would silently let a picture's tokens see only those before them.
        is_one_way = self._family.two_way_layers and current_platform.is_cpu()
        if is_one_way or not self._family.vllm_takes_pixels:
            raise ConfigError(
                f"Rollbook cannot show {self._family.name} pictures in vLLM"
                f"{' on a CPU' if is_one_way else ''}. Set sampler.engine to transformers."
            )
        items, hashes, ranges = (defaultdict[str, list[object]](list) for _ in range(3))
        for picture in {each.placeholder_id: each for each in pictures}.values():
            if not len(places := np.flatnonzero(tokens == picture.placeholder_id)):
                continue
            kind = self._family.part_type(picture)
            parts = [self._item(pixels, kind) for pixels in self._parts(picture, kind)]
            length = self._family.count_tokens(picture) // len(parts)
            showings = places.reshape(-1, length).tolist()
            for showing, (number, item) in zip(showings, cycle(enumerate(parts))):
                # A clip with timestamps is looked for from the token that opens it.
                start = showing[0] - 1 if "timestamps" in item else showing[0]
                stop = showing[-1] + 1
                is_embed = torch.tensor(tokens[start:stop] < 0)
                items[kind].append(item)
                hashes[kind].append(f"{picture.placeholder_id}/{number}")
                ranges[kind].append(PlaceholderRange(start, stop - start, is_embed))
        kwargs = MultiModalKwargsItems(items)
        return dict(mm_input(prompt["prompt_token_ids"], kwargs, dict(hashes), dict(ranges)))

    def _parts(self, picture: MediaItem, kind: str) -> list[dict[str, torch.Tensor]]:
        """A clip shown as images goes frame by frame: vLLM's cache has room for one image."""
        assert self._family is not None
        frames = from_png(self._read(picture.digest), picture.size)
        parts = np.split(frames, len(frames) if kind == "image" else 1)
        return [self._family.pixels(picture, part) for part in parts]

    @staticmethod
    def _item(pixels: dict[str, torch.Tensor], kind: str) -> "MultiModalKwargsItem":
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems

        fields = {
            name: MultiModalFieldConfig.flat_from_sizes(kind, torch.tensor([len(value)]))
            if name in _FLAT
            else MultiModalFieldConfig.batched(kind, keep_on_cpu=True)
            for name, value in pixels.items()
        }
        return MultiModalKwargsItems.from_hf_inputs(pixels, fields)[kind][0]


class Reply:
    """One rollout's tokens so far. It takes several requests if it moves to a newer adapter."""

    def __init__(
        self,
        prompt: Ids,
        sampling: Sampling,
        grammar: "Grammar | None" = None,
        on_token: Callable[[int], None] | None = None,
    ) -> None:
        self.prompt, self.sampling, self.grammar = prompt, sampling, grammar
        self._on_token = on_token
        self.tokens: list[int] = []
        self.ending: Stop | None = None
        self._logprobs: list[float] = []
        self._top_ids: list[list[int]] = []
        self._top_logprobs: list[list[float]] = []
        self._starts: dict[int, int] = {}  # where each span starts, and its version
        self._experts: list[Experts] = []  # from each of its requests

    def extend(self, output: "CompletionOutput", version: int | None) -> None:
        """Add new tokens. With no `version`, the last output lists the version of each."""
        if version is not None and version != next(reversed(self._starts.values()), None):
            self._starts[len(self.tokens)] = version
        for token, candidates in zip(output.token_ids, output.logprobs or (), strict=True):
            self._append(token, candidates)
        if output.finish_reason is None:
            return
        if output.finish_reason == "error" and self.grammar:
            raise GrammarError("vLLM could not follow it")
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM ended a request with reason {output.finish_reason!r}")
        self.ending = output.finish_reason
        self.keep_experts(output)
        if version is None:
            self._starts = {span.start: int(span.version) for span in output.weight_versions}

    def keep_experts(self, last: "CompletionOutput") -> None:
        """A request's last output lists the experts of all its tokens, and those of its prompt."""
        if last.routed_experts is not None and self.tokens:
            known, run = sum(map(len, self._experts)), len(self.prompt) + len(self.tokens) - 1
            self._experts.append(np.sort(last.routed_experts[known:run]))

    def generation(self) -> Generation:
        assert self.ending is not None
        stops = [*list(self._starts)[1:], len(self.tokens)]
        spans = tuple(map(self._span, self._starts, stops))
        tokens = np.concatenate([self.prompt, np.array(self.tokens, np.int32)])
        experts = np.concatenate(self._experts) if self._experts else None
        if experts is not None and len(experts) != len(tokens) - 1:
            raise RuntimeError(f"vLLM gave the experts of {len(experts)} of {len(tokens)} tokens")
        return Generation(Row(tokens, spans, experts=experts), self.ending)

    def _append(self, token: int, candidates: dict[int, "Logprob"]) -> None:
        logprob = candidates[token].logprob
        if not math.isfinite(logprob):
            raise FloatingPointError("the model's logits are not finite")
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if self._on_token:
            self._on_token(token)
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
