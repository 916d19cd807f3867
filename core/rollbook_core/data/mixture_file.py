"""The mixture YAML: what it may say."""

import re
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from rollbook_core.config import Section
from rollbook_core.data.formats import existing_file
from rollbook_core.data.formats.text import TextFile, undecodable
from rollbook_core.errors import DataError, did_you_mean
from rollbook_core.parsing import YamlError, load_yaml

MAX_MIXTURE_CHARS = 2**18
_STRATEGY = re.compile(r"(first|end|random)\s*:\s*0*([1-9]\d{0,17})")


class Entry(Section):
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
    def _one_name_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else [] if value is None else value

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
        if self.mapper == "auto":
            self.refuse_idle(["bbox_type", "additional_mappers"], "mapper is cot_train")
        if self.sample is None or self.sample[0] != "random":
            self.refuse_idle(["sampling_seed"], "sampling_strategy is random:N")
        return self


def read_entries(source: str, encoding: str | None) -> list[Entry]:
    document = _parse(source, encoding)
    listed = document.get("datasets") if isinstance(document, dict) else None
    if not isinstance(listed, list) or not listed:
        raise DataError(f"{source}: a mixture needs a list of entries under `datasets`.")
    if extra := [key for key in document if key != "datasets"]:
        raise DataError(f"{source}: `{extra[0]}` is unknown. A mixture has only `datasets`.")
    return [_entry(item, f"{source}, entry {n}") for n, item in enumerate(listed, 1)]


def _parse(source: str, encoding: str | None) -> Any:
    text = TextFile(source, existing_file(source), encoding).start(MAX_MIXTURE_CHARS + 1)
    if len(text) > MAX_MIXTURE_CHARS:
        raise DataError(f"{source}: a mixture may have at most {MAX_MIXTURE_CHARS:,} characters.")
    if problem := undecodable(text):
        raise problem.at(source)
    try:
        return load_yaml(text).value
    except YamlError as error:
        raise DataError(error.at(source)) from None


def _entry(item: Any, where: str) -> Entry:
    if not isinstance(item, dict):
        raise DataError(f"{where}: expected keys such as json_path and mapper.")
    for key in item:
        if key not in Entry.model_fields:
            hint = did_you_mean(str(key).lower(), Entry.model_fields)
            raise DataError(f"{where}: `{key}` is unknown.{hint}")
    try:
        return Entry.model_validate(item)
    except ValidationError as error:
        first = error.errors()[0]
        key = f"{first['loc'][0]}: " if first["loc"] else ""
        message = first["msg"].removeprefix("Value error, ").rstrip(".")
        if first["type"] == "literal_error" and isinstance(first["input"], str):
            message += f", not {first['input']!r}"
        raise DataError(f"{where}: {key}{message}.") from None
