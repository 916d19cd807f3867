"""Mixtures: a YAML file that lists several sources, and how to sample and map the rows of each.

An entry's rows are sampled first, then mapped to tasks. The `auto` mapper reads any schema, as for
a plain file. The `cot_` mappers read Visual-CoT rows, and drop those whose image does not open.
"""

import os
import random
import re
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from rollbook_core.config import Section
from rollbook_core.data.formats.text import TextFile, undecodable
from rollbook_core.data.names import IMAGES, LENGTH_LIMITS
from rollbook_core.data.rows import BadRowError, Fields, Rows, brief
from rollbook_core.data.schemas import drafts_of
from rollbook_core.data.schemas.chat import last_user_message
from rollbook_core.data.schemas.context import FileContext, TaskDraft
from rollbook_core.data.schemas.values import fill, number, numbers, structured
from rollbook_core.data.sources import existing_file
from rollbook_core.errors import DataError, did_you_mean
from rollbook_core.parsing import YamlError, load_yaml
from rollbook_core.types import derive_seed

MAX_MIXTURE_CHARS = 2**18
_STRATEGY = re.compile(r"(first|end|random)\s*:\s*0*([1-9]\d{0,17})")
# The keys of an entry that only some mappers read.
_BOX_OPTIONS = ("bbox_type", "additional_mappers")
_MAPPER_OPTIONS = {"auto": (), "cot_train": _BOX_OPTIONS, "cot_train_fullmask": _BOX_OPTIONS}


class MixtureEntry(Section):
    json_path: str = Field(min_length=1)
    mapper: Literal["cot_train", "cot_train_fullmask", "auto"]
    dataset_name: str | None = None
    sampling_strategy: str | None = None
    sampling_seed: int | None = None
    img_dir: str | None = None
    bbox_type: Literal["xyxy", "xywh", "xyxy_norm1000"] = "xyxy"
    additional_mappers: list[Literal["norm_bboxes"]] = Field(default_factory=list)
    prompt: str | None = None
    score_funcs: list[str] = Field(default_factory=list)
    max_input_seq_length: int | None = Field(None, ge=1)
    max_input_remain_seq_length: int | None = Field(None, ge=1)

    @property
    def sample(self) -> tuple[str, int] | None:
        found = _STRATEGY.fullmatch(self.sampling_strategy or "")
        return (found[1], int(found[2])) if found else None

    @field_validator("additional_mappers", "score_funcs", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, value: object) -> object:
        if value is None:
            return []
        return [value] if isinstance(value, str) else value

    @field_validator("sampling_strategy")
    @classmethod
    def _strategy_is_known(cls, text: str | None) -> str | None:
        strategy = "all" if text is None else text.strip().lower()
        if strategy != "all" and not _STRATEGY.fullmatch(strategy):
            raise ValueError(f"{text!r} is not first:N, end:N or random:N, with N above 0")
        return strategy

    @model_validator(mode="after")
    def _options_can_act(self) -> Self:
        if "norm_bboxes" not in self.additional_mappers and self.mapper != "cot_train_fullmask":
            self.refuse_idle(["max_input_remain_seq_length"], "additional_mappers has norm_bboxes")
        for option in type(self).model_fields:
            readers = [name for name, options in _MAPPER_OPTIONS.items() if option in options]
            if readers and self.mapper not in readers:
                self.refuse_idle([option], f"mapper is {' or '.join(readers)}")
        if self.sample is None or self.sample[0] != "random":
            self.refuse_idle(["sampling_seed"], "sampling_strategy is random:N")
        return self


def read_entries(source: str, encoding: str | None) -> list[MixtureEntry]:
    document = _load_document(source, encoding)
    listed = document.get("datasets") if isinstance(document, dict) else None
    if not isinstance(document, dict) or not isinstance(listed, list) or not listed:
        raise DataError(f"{source}: a mixture needs a list of entries under `datasets`.")
    if extra := [key for key in document if key != "datasets"]:
        raise DataError(f"{source}: `{extra[0]}` is unknown. A mixture has only `datasets`.")
    return [_validated_entry(item, f"{source}, entry {n}") for n, item in enumerate(listed, 1)]


def _load_document(source: str, encoding: str | None) -> object:
    text = TextFile(source, existing_file(source), encoding).start(MAX_MIXTURE_CHARS + 1)
    if len(text) > MAX_MIXTURE_CHARS:
        raise DataError(f"{source}: a mixture may have at most {MAX_MIXTURE_CHARS:,} characters.")
    if problem := undecodable(text):
        raise problem.at(source)
    try:
        return load_yaml(text).value
    except YamlError as error:
        raise DataError(error.at(source)) from None


def _validated_entry(item: object, where: str) -> MixtureEntry:
    if not isinstance(item, dict):
        raise DataError(f"{where}: expected keys such as json_path and mapper.")
    for key in item:
        if key not in MixtureEntry.model_fields:
            hint = did_you_mean(str(key).lower(), MixtureEntry.model_fields)
            raise DataError(f"{where}: `{key}` is unknown.{hint}")
    try:
        return MixtureEntry.model_validate(item)
    except ValidationError as error:
        first = error.errors()[0]
        key = f"{first['loc'][0]}: " if first["loc"] else ""
        message = first["msg"].removeprefix("Value error, ").rstrip(".")
        if first["type"] == "literal_error" and isinstance(first["input"], str):
            message += f", not {first['input']!r}"
        raise DataError(f"{where}: {key}{message}.") from None


class FilteredError(BadRowError):
    """A filter drops the row. That is the mixture's request, so it is counted, not raised."""


def sample(entry: MixtureEntry, open_rows: Callable[[], Rows], seed: int) -> Rows:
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


def entry_drafts(
    entry: MixtureEntry, name: str, row: Fields, context: FileContext
) -> list[TaskDraft]:
    drafts = (
        drafts_of(row, context)
        if entry.mapper == "auto"
        else [_visual_cot_draft(entry, row, context)]
    )
    for draft in drafts:
        draft.columns["dataset_name"] = name
        draft.columns.update(entry.model_dump(include=set(LENGTH_LIMITS), exclude_none=True))
        if entry.score_funcs:
            draft.columns["score_funcs"] = list(entry.score_funcs)
    return [_with_template(draft, entry.prompt) for draft in drafts] if entry.prompt else drafts


def _with_template(draft: TaskDraft, template: str) -> TaskDraft:
    if isinstance(draft.prompt, str):
        draft.columns.setdefault("question", draft.prompt)
        return draft._replace(prompt=fill(template, draft.prompt, ends_in_list=draft.ends_in_list))
    last = last_user_message(draft.prompt)
    draft.columns.setdefault("question", last["content"])
    last["content"] = fill(template, last["content"], ends_in_list=draft.ends_in_list)
    return draft


def _visual_cot_draft(entry: MixtureEntry, row: Fields, context: FileContext) -> TaskDraft:
    """Map a Visual-CoT row, whose image is at img_dir/cot/DATASET/IMAGE."""
    if row.get("image") and not isinstance(row.get("dataset"), str):
        raise BadRowError("the row has no `dataset`", "it names the folder of its image")
    folder = context.images.path(os.path.join("cot", str(row.get("dataset"))))
    images = replace(context.images, given=folder, check=False)
    draft = drafts_of(row, replace(context, images=images))[0]._replace(schema=entry.mapper)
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
            if image.format == "PNG" and "exif" not in image.info:
                return image.size  # Pillow would decode a whole PNG to look for a tag
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return image.size[::-1] if is_turned else image.size
    except (OSError, ValueError, Image.DecompressionBombError):
        raise FilteredError("the image does not open (image_exist)", path[:300]) from None


def _boxes(value: object) -> list[list[float]]:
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
