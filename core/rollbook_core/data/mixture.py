"""What a mixture's entry does to its rows: sample, map, filter."""

import os
import random
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

from rollbook_core.data.mixture_file import Entry
from rollbook_core.data.names import IMAGES, LENGTH_LIMITS
from rollbook_core.data.rows import BadRowError, Fields, Rows, brief
from rollbook_core.data.schemas import drafts_of
from rollbook_core.data.schemas.context import Context, Draft
from rollbook_core.data.schemas.values import fill, number, numbers, structured
from rollbook_core.types import derive_seed


class FilteredError(BadRowError):
    """A filter drops the row. That is the mixture's request, so it is counted, not raised."""


def sample(entry: Entry, open_rows: Callable[[], Rows], seed: int) -> Rows:
    """Return the entry's share of the rows, in file order."""
    if entry.sample is None:
        return open_rows()
    strategy, count = entry.sample
    if strategy == "first":
        return islice(open_rows(), count)
    total = sum(1 for _ in open_rows())
    count = min(count, total)
    if strategy == "end":
        return islice(open_rows(), total - count, None)
    chosen = set(random.Random(derive_seed(seed, "mixture")).sample(range(total), count))
    return (row for position, row in enumerate(open_rows()) if position in chosen)


def entry_drafts(entry: Entry, name: str, row: Fields, context: Context) -> list[Draft]:
    drafts = drafts_of(row, context) if entry.mapper == "auto" else [_cot(entry, row, context)]
    for draft in drafts:
        draft.columns["dataset_name"] = name
        draft.columns.update(entry.model_dump(include=set(LENGTH_LIMITS), exclude_none=True))
        if entry.score_funcs:
            draft.columns["score_funcs"] = list(entry.score_funcs)
    return [_prompted(draft, entry.prompt) for draft in drafts] if entry.prompt else drafts


def _prompted(draft: Draft, template: str) -> Draft:
    if isinstance(draft.prompt, str):
        draft.columns.setdefault("question", draft.prompt)
        return draft._replace(prompt=fill(template, draft.prompt, ends_in_list=draft.ends_in_list))
    last = next(message for message in reversed(draft.prompt) if message["role"] == "user")
    draft.columns.setdefault("question", last["content"])
    last["content"] = fill(template, last["content"], ends_in_list=draft.ends_in_list)
    return draft


def _cot(entry: Entry, row: Fields, context: Context) -> Draft:
    """Map a Visual-CoT row, whose image is at img_dir/cot/DATASET/IMAGE."""
    if row.get("image") and not isinstance(row.get("dataset"), str):
        raise BadRowError("the row has no `dataset`", "it names the folder of its image")
    folder = context.images.path(os.path.join("cot", str(row.get("dataset"))))
    images = replace(context.images, given=folder, check=False)
    draft = drafts_of(row, replace(context, images=images))[0]._replace(layout=entry.mapper)
    columns = draft.columns
    given = columns.pop("bboxs", None)
    if IMAGES not in columns:
        return draft
    width, height = _image_size(columns[IMAGES][0])
    if entry.mapper == "cot_train_fullmask":
        columns |= {"bboxes": [[0.0, 0.0, 1.0, 1.0]], "bbox_type": "xyxy_norm"}
    elif "norm_bboxes" in entry.additional_mappers:
        # The boxes were drawn at the stated size, which a resized copy of the image has lost.
        width = number(columns.get("width") or width, "width")
        height = number(columns.get("height") or height, "height")
        boxes = [_normalised(box, entry.bbox_type, width, height) for box in _boxes(given)]
        if context.clamps_boxes:
            boxes = [[min(max(edge, 0.0), 1.0) for edge in box] for box in boxes]
        columns |= {"bboxes": boxes, "bbox_type": "xyxy_norm"}
    else:
        columns |= {"bboxes": _boxes(given), "bbox_type": entry.bbox_type}
    return draft


def _image_size(path: str) -> tuple[float, float]:
    from PIL import ExifTags, Image

    try:
        with Image.open(path) as image:
            # Pillow would decode a whole PNG to look for a tag.
            tags: Any = (
                {} if image.format == "PNG" and "exif" not in image.info else image.getexif()
            )
            is_turned = tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size[::-1] if is_turned else image.size
    except (OSError, ValueError, Image.DecompressionBombError):
        raise FilteredError("the image does not open (image_exist)", path[:300]) from None


def _boxes(value: Any) -> list[list[float]]:
    if not isinstance(boxes := structured(value), list):
        raise BadRowError("`bboxs` is not a list of boxes", brief(value))
    return [numbers(box, 4, "bboxs") for box in boxes]


def _normalised(box: list[float], kind: str, width: float, height: float) -> list[float]:
    left, top, right, bottom = box
    if kind == "xywh":
        right, bottom = left + right, top + bottom
    elif kind == "xyxy_norm1000":
        width = height = 1000
    if left > right or top > bottom or min(width, height) <= 0:
        detail = f"{box} as {kind} at {width:g} by {height:g}"
        raise BadRowError("a box or its image has a negative size", detail)
    return [left / width, top / height, right / width, bottom / height]
