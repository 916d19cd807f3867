"""Prompts as vLLM's engine takes them, past its own preprocessing.

So vLLM sees the very pixels and ids that the learner does, and never has to find placeholders
among tokens that the model has sampled.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollbook_core.models.vision.families import family_of
from rollbook_core.models.vision.images import Read, from_png
from rollbook_core.models.vision.placeholders import to_model_ids
from rollbook_core.types import Ids, MediaItem

# These have a line for each patch or tile. All other inputs have one line for the picture.
_FLAT = ("pixel_values", "pixel_values_videos", "pixel_attention_mask")


class Prompts:
    def __init__(self, folder: Path, read: Read) -> None:
        self._family, self._read = family_of(folder), read

    def build(self, tokens: Ids, pictures: Sequence[MediaItem]) -> dict[str, Any]:
        prompt = {"prompt_token_ids": to_model_ids(tokens, pictures).tolist()}
        if not (tokens < 0).any():
            return prompt
        from vllm.inputs import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        assert self._family is not None
        items, hashes, ranges = (defaultdict[str, list[Any]](list) for _ in range(3))
        for picture in {each.mark: each for each in pictures}.values():
            if not len(places := np.flatnonzero(tokens == picture.mark)):
                continue
            kind = self._family.part_type(picture)
            parts = [self._item(pixels, kind) for pixels in self._parts(picture, kind)]
            length = self._family.count_tokens(picture) // len(parts)
            showings = places.reshape(-1, length).tolist()
            for showing, (number, item) in zip(showings, cycle(enumerate(parts))):
                # A clip with timestamps is looked for from the token that opens it.
                start, stop = showing[0] - ("timestamps" in item), showing[-1] + 1
                is_embed = torch.tensor(tokens[start:stop] < 0)
                items[kind].append(item)
                hashes[kind].append(f"{picture.mark}/{number}")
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
    def _item(pixels: dict[str, torch.Tensor], kind: str) -> Any:
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems

        fields = {
            name: MultiModalFieldConfig.flat_from_sizes(kind, torch.tensor([len(value)]))
            if name in _FLAT
            else MultiModalFieldConfig.batched(kind, keep_on_cpu=True)
            for name, value in pixels.items()
        }
        return MultiModalKwargsItems.from_hf_inputs(pixels, fields)[kind][0]
