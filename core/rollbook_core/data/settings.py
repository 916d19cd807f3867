"""The `data` section of the config."""

import io
import re
from typing import Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from rollbook_core.config import Section
from rollbook_core.data.names import SEVERAL_COLUMNS, Role
from rollbook_core.data.schemas.numbering import Reading
from rollbook_core.data.sources import SOURCE_KINDS, split_list
from rollbook_core.models.settings import check_template_kwargs

Columns = dict[Role, str | tuple[str, ...] | None]
EVAL_SET = "eval"  # the name of a single held-out set that has none of its own
_SET_NAME = re.compile(r"\w[\w.+-]{0,49}")
CLIP_OPTIONS = ["video_fps", "video_max_frames", "video_total_pixels", "video_min_pixels"]


class DataSettings(Section):
    train: str = Field(
        min_length=1,
        description="Task files, a mixture YAML, `hf:OWNER/NAME`, `builtin:NAME` or "
        "`reasoning-gym:NAME`.",
    )
    eval: str | dict[str, str] | None = Field(
        None,
        description="Held-out tasks, likewise, or [several sets](evaluation.md#several-sets) by "
        "name. Never trained on.",
    )
    val_split_ratio: float = Field(
        0, ge=0, lt=1, description="Instead of `eval`, hold out this share of `train`."
    )
    max_eval_tasks: int | None = Field(
        None, ge=1, description="Use only the first N tasks of each held-out set."
    )
    system_prompt: str | None = Field(None, description="Added to prompts that have none.")
    chat_template_kwargs: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Variables for the [chat template](templates.md), such as `enable_thinking`.",
    )
    shuffle: bool = Field(True, description="A new seeded order each epoch, else file order.")
    order_by: str | None = Field(
        None, min_length=1, description="A curriculum: sort by this column; `-NAME` descends."
    )
    epochs: int | None = Field(
        None, ge=1, description="Passes over the tasks. Unset: until `learner.max_steps`."
    )
    columns: Columns = Field(
        default_factory=dict, description="The column for each part of a task, if not detected."
    )
    choice_answers: Reading | None = Field(
        None, description="How a number names a choice. Unset: as the file's answers show."
    )
    encoding: str | None = Field(None, description="Of text files. Unset: UTF-8, -16 or -32.")
    skip_bad_rows: bool = Field(False, description="Skip and count bad rows instead of stopping.")
    hf_config: str | None = Field(None, description="A Hugging Face data set's configuration.")
    hf_revision: str | None = Field(None, description="Its branch, tag or commit.")
    train_split: str | None = Field(None, description="Its split to train on. Unset: `train`.")
    eval_split: str | None = Field(
        None, description="Its split for `eval`. Unset: `validation`, else `test`."
    )
    sampling_seed: int | None = Field(
        None, description="Seeds a mixture's `random:N`. Unset: `run.seed`."
    )
    check_media: bool = Field(True, description="A row whose image or video is missing is bad.")
    image_folders: str | None = Field(
        None, description="Where images are: one folder, or one per file. Unset: by the file."
    )
    eval_image_folders: str | None = Field(None, description="Likewise, if `eval`'s differ.")
    video_folder: str | None = Field(None, description="Where videos are. Unset: by the file.")
    preprocessed_data_path: str | None = Field(
        None, description="A folder in which video frames are cached between runs."
    )
    video_fps: float = Field(2, gt=0, description="Frames that the model is shown of each second.")
    video_max_frames: int = Field(768, ge=2, description="Longer videos get a lower frame rate.")
    video_total_pixels: int = Field(
        3584 * 28**2, ge=1, description="Qwen: pixels in a clip, counting each pair of frames once."
    )
    video_min_pixels: int = Field(16 * 28**2, ge=1, description="Qwen: the fewest in a frame.")
    coordinate_frame: Literal["original", "resized", "thousandths"] = Field(
        "original", description="The frame in which the model gives boxes and clicks."
    )
    prompt_type: Literal["v1", "v2", "v3"] = Field(
        "v1", description="Temporal grounding: with reasoning, without, or with a fixed outline."
    )

    def held_out_sets(self) -> dict[str, Self]:
        """Return each set's name, with settings in which it is the only one."""
        if not isinstance(self.eval, dict):
            return {EVAL_SET: self} if self.eval or self.val_split_ratio else {}
        folders, sets = split_list(self.eval_image_folders or self.image_folders or ""), {}
        is_one_for_each_file = len(folders) > 1
        for name, sources in self.eval.items():
            own = {"eval": sources}
            if is_one_for_each_file:
                count = len(split_list(sources))
                own["eval_image_folders"], folders = ":".join(folders[:count]), folders[count:]
            sets[name] = self.model_copy(update=own)
        return sets

    @property
    def eval_sources(self) -> list[str]:
        listed = self.eval.values() if isinstance(self.eval, dict) else [self.eval or ""]
        return [source for each in listed for source in split_list(each)]

    @field_validator("train", "image_folders", "eval_image_folders", mode="before")
    @classmethod
    def _join_lists(cls, value: object) -> object:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return ":".join(value)
        return value

    @field_validator("eval", mode="before")
    @classmethod
    def _one_set_or_several(cls, value: object) -> object:
        def sources(given: object, key: str) -> object:
            joined = cls._join_lists(given)
            if not joined or isinstance(joined, list | dict | bool):
                raise ValueError(f"{key} must name a task file, or a list of them.")
            return joined

        if not isinstance(value, dict):
            return None if value is None else sources(value, "it")
        sets = {str(name): each for name, each in value.items() if each is not None}
        for name in sets:
            if not _SET_NAME.fullmatch(name):
                raise ValueError(
                    f"{name!r} cannot name a set. Use up to 50 letters, digits and . _ + -"
                )
        return {name: sources(each, f"the set {name}") for name, each in sets.items()} or None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_the_templates_variables(cls, kwargs: dict[str, JsonValue]) -> dict[str, JsonValue]:
        check_template_kwargs(kwargs)
        return kwargs

    @field_validator("columns")
    @classmethod
    def _lists_suit_their_parts(cls, columns: Columns) -> Columns:
        for role, listed in columns.items():
            if isinstance(listed, tuple) and role not in SEVERAL_COLUMNS:
                raise ValueError(
                    f"{role} takes one column. Lists are for {', '.join(SEVERAL_COLUMNS)}."
                )
        return columns

    @field_validator("encoding")
    @classmethod
    def _encoding_exists(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or "utf-8")
        except LookupError:
            raise ValueError(f"{name!r} is not a text encoding, such as cp1252 or gbk.") from None
        return name

    @model_validator(mode="after")
    def _split_options_agree(self) -> Self:
        if self.eval is not None:
            self.refuse_idle(["val_split_ratio"], "eval is unset")
        else:
            self.refuse_idle(["eval_image_folders"], "eval is set")
            if not self.val_split_ratio:
                self.refuse_idle(["max_eval_tasks"], "eval or val_split_ratio is set")
        if self.shuffle:
            self.refuse_idle(["order_by"], "shuffle is false")
        return self

    @model_validator(mode="after")
    def _options_suit_the_sources(self) -> Self:
        train, held_out = split_list(self.train), self.eval_sources
        by_split = {"train": train, "eval": held_out, "train or eval": train + held_out}
        for kind in SOURCE_KINDS:
            for option in kind.options:
                prefix = option.partition("_")[0]
                split = prefix if prefix in by_split else "train or eval"
                if not any(map(kind.matches, by_split[split])):
                    self.refuse_idle([option], kind.condition.format(split=split))
        for sources, key, folders in (
            (train, "image_folders", self.image_folders),
            (held_out, "eval_image_folders", self.eval_image_folders or self.image_folders),
        ):
            if sources and len(split_list(folders or "")) not in (0, 1, len(sources)):
                raise ValueError(f"{key} needs one folder, or one for each file ({len(sources)}).")
        return self
