"""MiniCPM-V 4.6: a numbered overview of each image, and slices of a large one.

Its processor scales the overview and the slices from the image itself, each to its own size. So
an image is stored as it is, and scaled when it is encoded.
"""

import inspect
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from rollbook_core.errors import ModelError
from rollbook_core.models.vision.families.base import Family
from rollbook_core.models.vision.images import Frames, Size
from rollbook_core.types import Grid, MediaItem

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedModel

_TOKEN = "<|image_pad|>"


class MiniCpmV(Family):
    name = "MiniCPM-V 4.6"
    model_types = ("minicpmv4_6",)
    placeholder_tokens = (_TOKEN,)
    template_takes_text = True
    has_grid_positions = False
    takes_max_pixels = False
    vllm_takes_pixels = False  # it wants each slice apart, under other names
    tower = r"model\.(vision_tower|merger)"
    mergers = r"model\.merger"

    @classmethod
    def most_patches(cls, config: "PreTrainedConfig", tokens: int, pictures: int) -> int:
        return tokens * (4 if config.downsample_mode == "4x" else 16)

    @property
    def least_pixels(self) -> int:
        return int(self.image_processor.scale_resolution**2)

    def fit_image(self, image: "Image", min_pixels: int | None, max_pixels: int | None) -> Frames:
        return np.array(image)[None]

    def frame_size(self, size: Size, frames: int, total_pixels: int, min_pixels: int) -> Size:
        height, width = self._scaled(size, enlarges=True)
        return width, height

    def placeholder(self, picture: MediaItem) -> str:
        return _TOKEN

    def label(self, number: int) -> str:
        return f"<image_id>{number}</image_id>" if self.image_processor.use_image_id else ""

    def expand_placeholder(self, picture: MediaItem) -> str:
        overview, *sliced = self.token_grids(picture)
        text = f"<image>{_TOKEN * len(overview)}</image>"
        if not (slices := self._slices(picture)):
            return text * (len(picture.times) or 1)
        rows, columns = slices
        each = f"<slice>{_TOKEN * (len(sliced[0]) // (rows * columns))}</slice>"
        return text + "\n".join([each * columns] * rows)

    def token_grids(self, picture: MediaItem) -> list[Grid]:
        """The second grid has the slices' tokens, but in the order of the whole image."""
        processor, slices = self.image_processor, self._slices(picture)
        shapes = [self._scaled(picture.size, enlarges=not slices)]
        if slices:
            shapes.append(processor.get_refine_size(picture.size[::-1], slices, *self._sizes, True))
        cell = processor.patch_size * (2 if processor.downsample_mode == "4x" else 4)
        return [Grid(picture.digest, width // cell, height // cell) for height, width in shapes]

    def pixels(self, picture: MediaItem, frames: Frames) -> dict[str, "Tensor"]:
        import torch

        made = self.image_processor(
            images=list(torch.from_numpy(frames).permute(0, 3, 1, 2)),
            slice_mode=bool(self._slices(picture)),
            return_tensors="pt",
        )
        return {name: made[name] for name in ("pixel_values", "target_sizes")}

    def encode(self, model: "PreTrainedModel", pixels: dict[str, "Tensor"]) -> "Tensor":
        import torch

        first, *later = model.model.merger.mlp
        if later:
            raise ModelError("model.name: Rollbook shows pictures only with merger_times of 1.")
        # The model then returns the merger's inputs, in the order of their tokens.
        with first.register_forward_hook(lambda _merger, inputs, _output: inputs[0]):
            return torch.cat(model.model.get_image_features(**pixels).pooler_output)

    def merge(self, model: "PreTrainedModel", states: "Tensor") -> "Tensor":
        features: Tensor = model.model.merger.mlp[0](states)
        return features[None]

    @cached_property
    def _sizes(self) -> list[int | str]:
        """The settings that its processor's resizing takes: fewer in Transformers 5.19."""
        processor, keys = (
            self.image_processor,
            ("scale_resolution", "patch_size", "downsample_mode"),
        )
        taken = inspect.signature(processor.find_best_resize).parameters
        return [getattr(processor, key) for key in keys if key in taken]

    def _scaled(self, size: Size, *, enlarges: bool) -> tuple[int, int]:
        height, width = self.image_processor.find_best_resize(size[::-1], *self._sizes, enlarges)
        return height, width

    def _slices(self, picture: MediaItem) -> list[int] | None:
        """Return how many rows and columns of them there are. A clip's frames have none."""
        processor = self.image_processor
        if picture.times or not processor.slice_mode:
            return None
        grid: list[int] | None = processor.get_sliced_grid(
            picture.size[::-1], processor.max_slice_nums, processor.scale_resolution
        )
        return grid
