"""Which of a prompt's image tokens to keep: those in a task's boxes, or those predicted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollbook_core.data.names import IMAGES
from rollbook_core.data.rows import BadRowError, brief
from rollbook_core.data.schemas.values import numbers, structured
from rollbook_core.models.prefix_tree import Indices
from rollbook_core.models.vision.families import Family
from rollbook_core.types import Floats, Grid, Ids, MediaItem, Task
from rollbook_glimpse.settings import GlimpseSettings

Box = Sequence[float]  # left, top, right, bottom, as shares of the image
Mask = NDArray[np.bool_]

_OVERSHOOT = 0.1  # published boxes often run a little past the edge
_MOST_BOXES = 1000


def boxes_of(task: Task) -> list[Box]:
    """Return a task's `bboxes`, which may be none. Raise BadRowError for unusable ones."""
    columns = task.columns
    if (given := structured(columns.get("bboxes"))) in (None, "", []):
        return []
    if not isinstance(given, list) or len(given) > _MOST_BOXES:
        raise BadRowError(f"`bboxes` is not a list of at most {_MOST_BOXES} boxes", brief(given))
    if columns.get("bbox_type") not in (None, "xyxy_norm"):
        detail = "give the mixture's entry `additional_mappers: [norm_bboxes]`"
        raise BadRowError("the boxes are not normalised", detail)
    if (count := len(columns.get(IMAGES) or ())) != 1:
        raise BadRowError("`bboxes` needs exactly one image", f"the task has {count}")
    return [_checked(numbers(box, 4, "bboxes")) for box in given]


def box_mask(boxes: Sequence[Box], grids: Sequence[Grid]) -> Mask:
    """Mark every cell that a box reaches, its far edges included."""
    masks = []
    for grid in grids:
        shape, cells = np.array([grid.rows, grid.columns]), grid.cells()[:, None]
        corners = np.floor(np.reshape(boxes, (-1, 2, 2))[..., ::-1] * shape).clip(0, shape - 1)
        masks.append(((corners[:, 0] <= cells) & (cells <= corners[:, 1])).all(-1).any(-1))
    return np.concatenate(masks)


def _checked(box: list[float]) -> Box:
    left, top, right, bottom = box
    if left > right or top > bottom:
        raise BadRowError("a box is reversed", f"{brief(box)} is not [left, top, right, bottom]")
    if not all(-_OVERSHOOT <= edge <= 1 + _OVERSHOOT for edge in box):
        raise BadRowError("a box lies outside its image", f"{brief(box)} is not within 0 and 1")
    return [min(max(edge, 0.0), 1.0) for edge in box]


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: Ids
    pictures: Sequence[MediaItem]
    image_positions: Indices  # a clip's tokens are never pruned
    images: list[tuple[MediaItem, list[Grid]]]  # as often as they are shown, and in that order

    @classmethod
    def of(cls, tokens: Ids, pictures: Sequence[MediaItem], family: Family) -> Self:
        stills = {picture.placeholder_id: picture for picture in pictures if not picture.times}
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
