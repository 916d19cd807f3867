"""What a predictor is shown of an image: some of the frozen encoder's blocks, token by token.

An encoder's blocks work on patches, in an order of the encoder's own. An adapter for each model
family averages them over each of the decoder's image tokens.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.models.vision.families import Family
from rollbook_core.models.vision.images import Read
from rollbook_core.types import Grid, MediaItem
from rollbook_glimpse.design import PredictorConfig
from rollbook_glimpse.fusers import ImageFeatures


class EncoderAdapter(Protocol):
    """What a predictor needs to know of a model family's vision encoder."""

    window_side: int  # tokens along the edge of a square within which it attends

    def blocks(self, model: PreTrainedModel) -> nn.ModuleList: ...

    def by_token(self, output: Tensor, pixels: dict[str, Tensor]) -> Tensor:
        """Return the mean of a block's output over each of an image's tokens, in their order."""


class QwenAdapter:
    def __init__(self, family: Family) -> None:
        vision = family.config.vision_config
        self._merged = vision.spatial_merge_size
        self.window_side = int(vision.window_size // (vision.patch_size * self._merged))

    def blocks(self, model: PreTrainedModel) -> nn.ModuleList:
        return model.model.visual.blocks

    def by_token(self, output: Tensor, pixels: dict[str, Tensor]) -> Tensor:
        rows, columns = (pixels["image_grid_thw"][0, 1:] // self._merged).tolist()
        down, across = np.indices((rows, columns)).reshape(2, -1) // self.window_side
        # The blocks hold the tokens window by window.
        order = np.lexsort((across, down)).argsort()
        return output.unflatten(0, (-1, self._merged**2)).mean(1)[order]


class SmolVlmAdapter:
    def __init__(self, family: Family) -> None:
        vision, self._merged = family.config.vision_config, family.config.scale_factor
        self.window_side = int(vision.image_size // vision.patch_size // self._merged)

    def blocks(self, model: PreTrainedModel) -> nn.ModuleList:
        return model.model.vision_model.encoder.layers

    def by_token(self, output: Tensor, pixels: dict[str, Tensor]) -> Tensor:
        edge = self.window_side, self._merged
        return output.unflatten(1, (*edge, *edge)).mean((2, 4)).flatten(0, 2)


def encoder_of(family: Family) -> EncoderAdapter:
    return SmolVlmAdapter(family) if family.name == "SmolVLM" else QwenAdapter(family)


class GlimpseEmbedder(VisionEmbedder):
    """It keeps those blocks' outputs beside the features, so an image is encoded once for both."""

    def __init__(
        self, family: Family, read: Read, gib: float, predictor_config: PredictorConfig
    ) -> None:
        super().__init__(family, read, "features", gib)
        self.encoder, self._sizes = encoder_of(family), predictor_config.sizes
        self._layers = (
            predictor_config.selected_visual_layers
            if predictor_config.design.condition_size
            else []
        )

    def image_features(
        self, model: PreTrainedModel, picture: MediaItem, grids: Sequence[Grid]
    ) -> ImageFeatures:
        blocks = self._encoded(model, picture)[0, :, self._sizes.hidden_size :]
        side, cells, windows = self.encoder.window_side, [], []
        for number, grid in enumerate(grids):
            # An overview's cells lie where they would on the finer grid.
            scale = grids[0].rows / grid.rows, grids[0].columns / grid.columns
            cells.append((grid.cells() + 0.5) * scale - 0.5)
            windows.append(np.insert(grid.cells() // side, 0, number, axis=1))
        window_of = np.unique(np.concatenate(windows), axis=0, return_inverse=True)[1]
        return ImageFeatures(
            blocks.float().split(self._sizes.visual_size, -1) if self._layers else (),
            torch.tensor(np.concatenate(cells), dtype=torch.float32, device=blocks.device),
            torch.tensor(window_of.ravel(), device=blocks.device),
        )

    def _features(self, model: PreTrainedModel, picture: MediaItem) -> Tensor:
        return self._encoded(model, picture)[..., : self._sizes.hidden_size]

    def _encoded(self, model: PreTrainedModel, picture: MediaItem) -> Tensor:
        return self.cache.get(picture.placeholder_id, partial(self._encode, model, picture))

    def _encode(self, model: PreTrainedModel, picture: MediaItem) -> Tensor:
        family, outputs = self.family, list[Tensor]()
        pixels = self._pixels(model, picture, self._frames(picture))
        layers, blocks = [] if picture.times else self._layers, self.encoder.blocks(model)

        def record(_module: nn.Module, _inputs: object, output: Tensor) -> None:
            outputs.append(self.encoder.by_token(output, pixels))

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(blocks[layer].register_forward_hook(record))
            features = family.merge(model, family.encode(model, pixels))
        by_layer = dict(zip(sorted(layers), outputs, strict=True))
        return torch.cat([features, *(by_layer[layer][None].to(features) for layer in layers)], -1)
