"""What a predictor is shown of an image: some of the frozen encoder's blocks, token by token."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.models.vision.families import Family
from rollbook_core.models.vision.images import Read
from rollbook_core.types import Grid, MediaItem
from rollbook_glimpse.design import Blueprint
from rollbook_glimpse.encoders import encoder_of
from rollbook_glimpse.fusers import View


class GlimpseEmbedder(VisionEmbedder):
    """It keeps those blocks' outputs beside the features, so an image is encoded once for both."""

    def __init__(self, family: Family, read: Read, gib: float, blueprint: Blueprint) -> None:
        super().__init__(family, read, "features", gib)
        self.encoder, self._sizes = encoder_of(family), blueprint.sizes
        self._layers = blueprint.selected_visual_layers if blueprint.design.condition_size else []

    def view(self, model: Any, picture: MediaItem, grids: Sequence[Grid]) -> View:
        blocks = self._encoded(model, picture)[0, :, self._sizes.hidden_size :]
        side, cells, windows = self.encoder.window_side, [], []
        for number, grid in enumerate(grids):
            # An overview's cells lie where they would on the finer grid.
            scale = grids[0].rows / grid.rows, grids[0].columns / grid.columns
            cells.append((grid.cells() + 0.5) * scale - 0.5)
            windows.append(np.insert(grid.cells() // side, 0, number, axis=1))
        window_of = np.unique(np.concatenate(windows), axis=0, return_inverse=True)[1]
        return View(
            blocks.float().split(self._sizes.visual_size, -1) if self._layers else (),
            torch.tensor(np.concatenate(cells), dtype=torch.float32, device=blocks.device),
            torch.tensor(window_of.ravel(), device=blocks.device),
        )

    def _features(self, model: Any, picture: MediaItem) -> Tensor:
        return self._encoded(model, picture)[..., : self._sizes.hidden_size]

    def _encoded(self, model: Any, picture: MediaItem) -> Tensor:
        return self.cache.get(picture.mark, partial(self._encode, model, picture))

    def _encode(self, model: Any, picture: MediaItem) -> Tensor:
        family, pixels, outputs = self.family, self._pixels(model, picture), list[Tensor]()
        layers, blocks = [] if picture.times else self._layers, self.encoder.blocks(model)

        def note(_module: Any, _inputs: Any, output: Tensor) -> None:
            outputs.append(self.encoder.by_token(output, pixels))

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(blocks[layer].register_forward_hook(note))
            features = family.merge(model, family.encode(model, pixels))
        by_layer = dict(zip(sorted(layers), outputs, strict=True))
        return torch.cat([features, *(by_layer[layer][None].to(features) for layer in layers)], -1)
