"""Qwen2.5-VL and Qwen3-VL: any size in whole cells, each of which becomes a token."""

from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rollbook_core.models.vision.families.base import Family
from rollbook_core.models.vision.images import Frames, Size, resized
from rollbook_core.models.vision.media_tags import kind_of
from rollbook_core.types import Grid, MediaItem

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor, nn
    from transformers import BaseVideoProcessor, PreTrainedConfig, PreTrainedModel

_MOST_CELLS_IN_A_FRAME = 768  # as in qwen-vl-utils


class Qwen25(Family):
    name = "Qwen2.5-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    placeholder_tokens = ("<|image_pad|>", "<|video_pad|>")
    template_takes_text = True
    has_grid_positions = True
    tower = r"model\.visual"
    mergers = r"model\.visual\.(merger|deepstack_merger_list)"

    @cached_property
    def video_processor(self) -> "BaseVideoProcessor":
        return self._load("AutoVideoProcessor")

    @classmethod
    def most_patches(cls, config: "PreTrainedConfig", tokens: int, pictures: int) -> int:
        return int(tokens * config.vision_config.spatial_merge_size**2)

    @property
    def least_pixels(self) -> int:
        return 4 * self._cell**2

    def fit_image(self, image: "Image", min_pixels: int | None, max_pixels: int | None) -> Frames:
        limits = self.processor_size(min_pixels, max_pixels)
        size = self._fit(image.size, limits["shortest_edge"], limits["longest_edge"])
        return resized(image, size)[None]

    def processor_size(self, min_pixels: int | None, max_pixels: int | None) -> dict[str, int]:
        usual = self.image_processor.size
        most = max_pixels or max(usual["longest_edge"], min_pixels or 0)
        least = min_pixels or min(usual["shortest_edge"], most)
        return {"shortest_edge": least, "longest_edge": most}

    def frame_size(self, size: Size, frames: int, total_pixels: int, min_pixels: int) -> Size:
        share = min(_MOST_CELLS_IN_A_FRAME * self._cell**2, total_pixels // (frames // 2))
        return self._fit(size, min_pixels, max(share, int(min_pixels * 1.05)))

    def token_id(self, *, video: bool) -> int:
        return int(self.config.video_token_id if video else self.config.image_token_id)

    def part_type(self, picture: MediaItem) -> str:
        return kind_of(picture)

    def placeholder(self, picture: MediaItem) -> str:
        return _wrapped(f"<|{kind_of(picture)}_pad|>")

    def expand_placeholder(self, picture: MediaItem) -> str:
        return _wrapped(f"<|{kind_of(picture)}_pad|>" * int(np.prod(self._grid(picture))))

    def token_grids(self, picture: MediaItem) -> list[Grid]:
        _, rows, columns = self._grid(picture)
        return [Grid(picture.digest, columns, rows)]

    def run_positions(self, picture: MediaItem) -> NDArray[np.int64]:
        offsets = np.indices(self._grid(picture)).reshape(3, -1)
        positions_per_second = self.config.vision_config.tokens_per_second
        offsets[0] = offsets[0] * (_seconds_a_pair(picture) * positions_per_second)
        return offsets

    def pixels(self, picture: MediaItem, frames: Frames) -> dict[str, "Tensor"]:
        import torch

        channels_first = torch.from_numpy(frames).permute(0, 3, 1, 2)
        options = {"do_resize": False, "return_tensors": "pt"}
        if not picture.times:
            return dict(self.image_processor(images=list(channels_first), **options))
        made = self.video_processor(videos=[channels_first], do_sample_frames=False, **options)
        kept = {name: made[name] for name in ("pixel_values_videos", "video_grid_thw")}
        return kept | {name: torch.tensor([value]) for name, value in self._timing(picture).items()}

    def speed_up_encoder(self, model: "PreTrainedModel") -> None:
        from rollbook_core.models.kernels.windows import batch_windows

        # A later pipeline stage has no blocks, and a model's text part no tower.
        for block in getattr(getattr(model.model, "visual", None), "blocks", ()):
            batch_windows(block.attn)

    def encode(self, model: "PreTrainedModel", pixels: dict[str, "Tensor"]) -> "Tensor":
        import torch

        visual, is_video = model.model.visual, "video_grid_thw" in pixels
        patches = pixels["pixel_values_videos" if is_video else "pixel_values"]
        grid = pixels["video_grid_thw" if is_video else "image_grid_thw"]
        with ExitStack() as hooks:
            # The tower then returns the mergers' inputs, in the order of their tokens.
            for merger in self._merger_modules(model):
                hooks.enter_context(merger.register_forward_hook(_return_input))
            output = visual(patches.to(visual.dtype), grid_thw=grid, return_dict=True)
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())])

    def merge(self, model: "PreTrainedModel", states: "Tensor") -> "Tensor":
        import torch

        by_patch = states.reshape(len(states), -1, self.config.vision_config.hidden_size)
        pairs = zip(self._merger_modules(model), by_patch, strict=True)
        return torch.stack([merger(level) for merger, level in pairs])

    @property
    def _cell(self) -> int:
        vision = self.config.vision_config
        return int(vision.patch_size * vision.spatial_merge_size)

    def _fit(self, size: Size, least: int, most: int) -> Size:
        from qwen_vl_utils import smart_resize

        height, width = smart_resize(size[1], size[0], self._cell, least, most)
        return max(width, self._cell), max(height, self._cell)

    def _grid(self, picture: MediaItem) -> tuple[int, int, int]:
        width, height = picture.size
        return len(picture.times) // 2 or 1, height // self._cell, width // self._cell

    def _timing(self, picture: MediaItem) -> dict[str, Any]:
        return {"second_per_grid_ts": _seconds_a_pair(picture)}

    def _merger_modules(self, model: "PreTrainedModel") -> list["nn.Module"]:
        visual = model.model.visual
        return [visual.merger, *getattr(visual, "deepstack_merger_list", ())]


class Qwen3(Qwen25):
    """It is told the time in text before each pair of frames, and not by positions."""

    name = "Qwen3-VL"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe")

    def expand_placeholder(self, picture: MediaItem) -> str:
        if not picture.times:
            return super().expand_placeholder(picture)
        _, rows, columns = self._grid(picture)
        pair = _wrapped("<|video_pad|>" * rows * columns)
        return "".join(f"<{t:.1f} seconds>{pair}" for t in self._timing(picture)["timestamps"])

    def run_positions(self, picture: MediaItem) -> NDArray[np.int64]:
        return np.indices((1, *self._grid(picture)[1:])).reshape(3, -1)

    def _timing(self, picture: MediaItem) -> dict[str, Any]:
        return {"timestamps": np.reshape(picture.times, (-1, 2)).mean(1).tolist()}


def _wrapped(placeholders: str) -> str:
    return f"<|vision_start|>{placeholders}<|vision_end|>"


def _seconds_a_pair(picture: MediaItem) -> float:
    """Rounded so that float32 holds it exactly, and every engine truncates its multiples alike."""
    return round(2 * (picture.times[1] - picture.times[0]) * 1024) / 1024 if picture.times else 0


def _return_input(_module: "nn.Module", inputs: tuple["Tensor"], output: "Tensor") -> "Tensor":
    return inputs[0].reshape(len(output), -1)
