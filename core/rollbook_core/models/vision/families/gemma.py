"""Gemma 3: every picture is one square, whose tokens attend to each other both ways."""

import math
from typing import TYPE_CHECKING

import numpy as np

from rollbook_core.models.vision.families.base import Family
from rollbook_core.models.vision.images import Frames, Size
from rollbook_core.types import Grid, MediaItem

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel

_START, _TOKEN = "<start_of_image>", "<image_soft_token>"


class Gemma3(Family):
    name = "Gemma 3"
    model_types = ("gemma3",)
    placeholder_tokens = (_TOKEN,)
    template_takes_text = True
    has_grid_positions = False
    encodes_frames_apart = True
    takes_max_pixels = False
    two_way_layers = ("full_attention", "sliding_attention")
    tower = r"model\.(vision_tower|multi_modal_projector)"
    mergers = r"model\.multi_modal_projector"

    @classmethod
    def most_patches(cls, config: "PreTrainedConfig", tokens: int, pictures: int) -> int:
        vision = config.vision_config
        return int(pictures * (vision.image_size // vision.patch_size) ** 2)

    @property
    def least_pixels(self) -> int:
        return self._edge**2

    def fit_image(self, image: "Image", min_pixels: int | None, max_pixels: int | None) -> Frames:
        import torch

        processor = self.image_processor
        channels_first = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        square = processor.resize(channels_first, processor.size, resample=processor.resample)
        frames: Frames = square.permute(0, 2, 3, 1).contiguous().numpy()
        return frames

    def frame_size(self, size: Size, frames: int, total_pixels: int, min_pixels: int) -> Size:
        return self._edge, self._edge

    def placeholder(self, picture: MediaItem) -> str:
        return _START

    def expand_placeholder(self, picture: MediaItem) -> str:
        image = f"\n\n{_START}{_TOKEN * int(self.config.mm_tokens_per_image)}<end_of_image>\n\n"
        return self.clip_text(picture.times, image) if picture.times else image

    def token_grids(self, picture: MediaItem) -> list[Grid]:
        side = math.isqrt(self.config.mm_tokens_per_image)
        return [Grid(picture.digest, side, side)]

    def pixels(self, picture: MediaItem, frames: Frames) -> dict[str, "Tensor"]:
        import torch

        channels_first = list(torch.from_numpy(frames).permute(0, 3, 1, 2))
        made = self.image_processor(
            images=channels_first, do_resize=False, do_pan_and_scan=False, return_tensors="pt"
        )
        return {"pixel_values": made["pixel_values"], "num_patches": torch.tensor([len(frames)])}

    def encode(self, model: "PreTrainedModel", pixels: dict[str, "Tensor"]) -> "Tensor":
        encoder = model.model.vision_tower
        states: Tensor = encoder(pixels["pixel_values"].to(encoder.dtype)).last_hidden_state
        return states

    def merge(self, model: "PreTrainedModel", states: "Tensor") -> "Tensor":
        features: Tensor = model.model.multi_modal_projector(states)
        return features.flatten(0, 1)[None]

    @property
    def _edge(self) -> int:
        return int(self.config.vision_config.image_size)
