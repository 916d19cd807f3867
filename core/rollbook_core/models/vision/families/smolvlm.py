"""SmolVLM and Idefics3: square tiles and an overview, with a fixed number of tokens for each."""

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from rollbook_core.models.vision.families.base import Family
from rollbook_core.models.vision.images import Frames, Size
from rollbook_core.types import Grid, MediaItem

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel

_EDGE = "<fake_token_around_image>"


class SmolVlm(Family):
    name = "SmolVLM"
    model_types: ClassVar[tuple[str, ...]] = ("idefics3",)
    placeholder_tokens = ("<image>",)
    template_takes_text = False
    has_grid_positions = False
    encodes_frames_apart = True
    tower = r"model\.(vision_model|connector)"
    mergers = r"model\.connector"

    @classmethod
    def most_patches(cls, config: "PreTrainedConfig", tokens: int, pictures: int) -> int:
        return int(tokens * config.scale_factor**2)

    @property
    def least_pixels(self) -> int:
        return self._tile**2

    def fit_image(self, image: "Image", min_pixels: int | None, max_pixels: int | None) -> Frames:
        import torch
        from transformers.image_utils import SizeDict

        processor, shape = self.image_processor, min(image.size) / max(image.size)
        edge = self._longest_edge(shape, max_pixels)
        channels_first = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        channels_first = processor.resize(
            channels_first, SizeDict(longest_edge=edge), resample=processor.resample
        )
        channels_first = processor.resize_for_vision_encoder(
            channels_first, self._tile, processor.resample
        )
        frames: Frames = channels_first.permute(0, 2, 3, 1).contiguous().numpy()
        return frames

    def processor_size(self, min_pixels: int | None, max_pixels: int | None) -> dict[str, int]:
        """The processor has one edge for all shapes, so it is that of a square image."""
        return {"longest_edge": self._longest_edge(1, max_pixels)}

    def _longest_edge(self, shape: float, max_pixels: int | None) -> int:
        processor = self.image_processor
        edge: int = processor.size["longest_edge"] if processor.do_image_splitting else self._tile
        while max_pixels and edge * math.ceil(edge * shape / self._tile) * self._tile > max_pixels:
            edge -= self._tile
        return edge

    def frame_size(self, size: Size, frames: int, total_pixels: int, min_pixels: int) -> Size:
        return self._tile, self._tile

    def placeholder(self, picture: MediaItem) -> str:
        return "<image>"

    def expand_placeholder(self, picture: MediaItem) -> str:
        tokens = "<image>" * self._side**2
        overview = f"{_EDGE}<global-img>{tokens}{_EDGE}"
        if picture.times:
            return self.clip_text(picture.times, overview)
        columns, rows = (length // self._tile for length in picture.size)
        lines = [
            "".join(f"{_EDGE}<row_{row + 1}_col_{each + 1}>{tokens}" for each in range(columns))
            for row in range(rows)
        ]
        return overview if columns * rows == 1 else "\n".join([*lines, "", overview])

    def token_grids(self, picture: MediaItem) -> list[Grid]:
        columns, rows = (length // self._tile * self._side for length in picture.size)
        shapes = dict.fromkeys([(columns, rows), (self._side, self._side)])
        return [Grid(picture.digest, *shape, self._side) for shape in shapes]

    def pixels(self, picture: MediaItem, frames: Frames) -> dict[str, "Tensor"]:
        import torch

        channels_first = list(torch.from_numpy(frames).permute(0, 3, 1, 2))
        made = self.image_processor(
            images=[channels_first], do_resize=False, do_image_splitting=True, return_tensors="pt"
        )
        tiles = made["pixel_values"][0]
        return {
            "pixel_values": tiles,
            "pixel_attention_mask": torch.ones_like(tiles[:, 0], dtype=torch.bool),
            "num_patches": torch.tensor([len(tiles)]),
        }

    def encode(self, model: "PreTrainedModel", pixels: dict[str, "Tensor"]) -> "Tensor":
        encoder = model.model.vision_model
        states: Tensor = encoder(pixels["pixel_values"].to(encoder.dtype)).last_hidden_state
        return states

    def merge(self, model: "PreTrainedModel", states: "Tensor") -> "Tensor":
        features: Tensor = model.model.connector(states)
        return features.flatten(0, 1)[None]

    @property
    def _tile(self) -> int:
        return int(self.config.vision_config.image_size)

    @property
    def _side(self) -> int:
        """Tokens along a tile's edge."""
        return int(self._tile // self.config.vision_config.patch_size // self.config.scale_factor)
