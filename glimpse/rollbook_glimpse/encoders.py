"""What a predictor needs to know of each model family's vision encoder."""

from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from rollbook_core.models.vision.families import Family


class Encoder(Protocol):
    window_side: int  # tokens along the edge of a square within which it attends

    def blocks(self, model: Any) -> nn.ModuleList: ...

    def by_token(self, output: Tensor, pixels: dict[str, Tensor]) -> Tensor:
        """Return the mean of a block's output over each of an image's tokens, in their order."""


class QwenEncoder:
    def __init__(self, family: Family) -> None:
        vision = family.config.vision_config
        self._merged = vision.spatial_merge_size
        self.window_side = int(vision.window_size // (vision.patch_size * self._merged))

    def blocks(self, model: Any) -> nn.ModuleList:
        return model.model.visual.blocks

    def by_token(self, output: Tensor, pixels: dict[str, Tensor]) -> Tensor:
        rows, columns = (pixels["image_grid_thw"][0, 1:] // self._merged).tolist()
        down, across = np.indices((rows, columns)).reshape(2, -1) // self.window_side
        # The blocks hold the tokens window by window.
        order = np.lexsort((across, down)).argsort()
        return output.unflatten(0, (-1, self._merged**2)).mean(1)[order]


class SmolVlmEncoder:
    def __init__(self, family: Family) -> None:
        vision, self._merged = family.config.vision_config, family.config.scale_factor
        self.window_side = int(vision.image_size // vision.patch_size // self._merged)

    def blocks(self, model: Any) -> nn.ModuleList:
        return model.model.vision_model.encoder.layers

    def by_token(self, output: Tensor, pixels: dict[str, Tensor]) -> Tensor:
        edge = self.window_side, self._merged
        return output.unflatten(1, (*edge, *edge)).mean((2, 4)).flatten(0, 2)


def encoder_of(family: Family) -> Encoder:
    return SmolVlmEncoder(family) if family.name == "SmolVLM" else QwenEncoder(family)
