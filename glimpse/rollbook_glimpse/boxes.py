"""From the boxes in which a task's answer lies to a mask of its image's tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rollbook_core.data.names import IMAGES
from rollbook_core.data.rows import BadRowError, brief
from rollbook_core.data.schemas.values import numbers, structured
from rollbook_core.types import Grid, Task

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
