"""Where a prompt's image tokens are, and which of them to keep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rollbook_core.models.prefix_tree import Indices
from rollbook_core.models.vision.families import Family
from rollbook_core.types import Floats, Grid, Ids, MediaItem
from rollbook_glimpse.boxes import Mask
from rollbook_glimpse.settings import GlimpseSettings


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: Ids
    pictures: Sequence[MediaItem]
    image_positions: Indices  # a clip's tokens are never pruned
    images: list[tuple[MediaItem, list[Grid]]]  # as often as they are shown, and in that order

    @classmethod
    def of(cls, tokens: Ids, pictures: Sequence[MediaItem], family: Family) -> Self:
        stills = {picture.mark: picture for picture in pictures if not picture.times}
        image_positions = np.flatnonzero(np.isin(tokens, list(stills)))
        images, done = [], 0
        while done < len(image_positions):
            picture = stills[int(tokens[image_positions[done]])]
            images.append((picture, grids := family.token_grids(picture)))
            done += sum(map(len, grids))
        return cls(tokens, pictures, image_positions, images)

    @property
    def grids(self) -> tuple[Grid, ...]:
        return tuple(grid for _, grids in self.images for grid in grids)

    def survivors(self, kept: Mask | None) -> Indices:
        """Return the positions of the text and of the kept image tokens; of all without a mask."""
        every = np.arange(len(self.tokens))
        return every if kept is None else np.delete(every, self.image_positions[~kept])


def select(
    keep_probs: Floats, prompt: Prompt, settings: GlimpseSettings, cap: float | None
) -> Mask:
    """Keep the likeliest tokens over the threshold, up to a share of `cap`, and any anchors."""
    count = int((keep_probs > settings.reduce_threshold).sum())
    if cap is not None:
        count = min(count, math.floor(cap * len(keep_probs) + 1e-9))  # 0.29 * 100 is under 29
    kept = np.zeros(len(keep_probs), bool)
    kept[np.argsort(-keep_probs, kind="stable")[: max(count, settings.min_remain_num)]] = True
    if len(prompt.images) == 1:
        [(_, [grid, *_])] = prompt.images
        for anchor in settings.anchor_positions:
            corner = grid.rows - 1 if "b" in anchor else 0, grid.columns - 1 if "r" in anchor else 0
            kept[np.flatnonzero((grid.cells() == corner).all(-1))] = True
    return kept
