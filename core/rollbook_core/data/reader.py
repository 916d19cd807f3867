"""One pass over a split's sources, which turns rows into tasks and counts what it skips.

No pass holds the tasks in memory: the validation split is chosen from hashes of the prompts, and a
curriculum is sorted on disk.
"""

import json
import os
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from rollbook_core.data.builtin import sample_file
from rollbook_core.data.builtin.arithmetic import arithmetic_tasks
from rollbook_core.data.formats import open_rows
from rollbook_core.data.formats.arrow import DatasetSelection
from rollbook_core.data.generated import generated_tasks
from rollbook_core.data.media import MediaFolder, fingerprint, locate, media_of
from rollbook_core.data.mixture import FilteredError, entry_drafts, read_entries, sample
from rollbook_core.data.names import IMAGES, KNOWN, VIDEOS
from rollbook_core.data.rows import BadRowError, ClassName, Fields, Rows, fold
from rollbook_core.data.schemas import drafts_of
from rollbook_core.data.schemas.context import FileContext, TaskDraft
from rollbook_core.data.schemas.numbering import Numbering
from rollbook_core.data.schemas.row_view import mapped_columns
from rollbook_core.data.schemas.values import number
from rollbook_core.data.settings import DataSettings
from rollbook_core.data.sources import (
    ARITHMETIC,
    HUB,
    expand,
    is_dataset,
    is_generated,
    is_mixture,
    split_list,
)
from rollbook_core.errors import DataError, did_you_mean
from rollbook_core.types import Split, Task, derive_seed


@dataclass
class Findings:
    """The formats and schemas that a pass met, in words for people."""

    formats: Counter[str] = field(default_factory=Counter)
    schemas: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)  # reason to the whole message


@dataclass
class Reader:
    data: DataSettings
    split: Split
    seed: int
    skipped: Counter[str] = field(default_factory=Counter)
    findings: Findings = field(default_factory=Findings)
    clamps_boxes: bool = True
    _media_columns_seen: set[str] = field(default_factory=set)

    def tasks(self) -> Iterator[Task]:
        data, is_train = self.data, self.split == "train"
        sources = split_list(data.train) if is_train else data.eval_sources
        if not sources:
            raise DataError(f"data.{self.split} names no tasks.")
        listed = (None if is_train else data.eval_image_folders) or data.image_folders
        folders = split_list(listed or "")
        files = [
            (name, folders[position % len(folders)] if folders else None)
            for position, source in enumerate(sources)
            for name in expand(source)
        ]
        prefixes = _made_unique([_short_name(name) for name, _ in files])
        for (name, folder), prefix in zip(files, prefixes, strict=True):
            yield from self._source_tasks(name, folder, f"{prefix}/" if len(files) > 1 else "")
        self._refuse_idle_options()

    def _source_tasks(self, source: str, folder: str | None, prefix: str) -> Iterator[Task]:
        if source == ARITHMETIC:
            self.findings.formats["built in"] += 1
            return (replace(task, source=source) for task in arithmetic_tasks(self.split))
        if is_generated(source):
            self.findings.formats["generated"] += 1
            tasks = generated_tasks(source, self.split)
            return (replace(task, key=prefix + task.key, source=source) for task in tasks)
        if source.startswith("builtin:"):
            written = sample_file(source.removeprefix("builtin:"), self.split)
            return (
                replace(task, source=source) for task in self._source_tasks(written, folder, prefix)
            )
        if is_mixture(source):
            return self._mixture_tasks(source, folder, prefix)
        draft = partial(drafts_of, context=self._context(source, folder))
        return self._convert(source, self._rows(source), draft, prefix)

    def _mixture_tasks(self, source: str, folder: str | None, prefix: str) -> Iterator[Task]:
        entries, beside = read_entries(source, self.data.encoding), _folder_of(source)
        self.findings.formats["mixture"] += 1
        names = [entry.dataset_name or Path(entry.json_path).stem for entry in entries]
        for entry, name, unique in zip(entries, names, _made_unique(names), strict=True):
            path = entry.json_path
            if is_mixture(path):
                raise DataError(f"{source}: {path} is a mixture, and mixtures do not nest.")
            path = path if path.startswith(HUB) else locate(path, beside)
            images = locate(entry.img_dir, beside) if entry.img_dir else folder
            if images is None and entry.mapper != "auto":
                images = locate("datas", beside)
            seeds = (entry.sampling_seed, self.data.sampling_seed, self.seed)
            rows = sample(entry, partial(self._rows, path), next(s for s in seeds if s is not None))
            draft = partial(entry_drafts, entry, name, context=self._context(path, images))
            yield from self._convert(path, rows, draft, f"{prefix}{unique}/")

    def _convert(
        self, source: str, rows: Rows, draft: Callable[[Fields], list[TaskDraft]], prefix: str
    ) -> Iterator[Task]:
        first_problem, is_empty = "", True
        for position, (where, row) in enumerate(rows, 1):
            try:
                if isinstance(row, BadRowError):
                    raise row
                drafts = draft(row)
            except BadRowError as error:
                problem = self._skip(error, where)
                first_problem = first_problem or f" Every row was skipped, first {problem}"
                continue
            is_empty = False
            for schema, key, prompt, answer, columns, _ in drafts:
                self.findings.schemas[schema] += 1
                if columns:
                    self._media_columns_seen.update(
                        name for name in (IMAGES, VIDEOS) if name in columns
                    )
                yield Task(f"{prefix}{key or position}", prompt, answer, columns, where, source)
        if is_empty:
            raise DataError(f"{source}: holds no tasks.{first_problem}")

    def _skip(self, error: BadRowError, where: str) -> str:
        if not self.data.skip_bad_rows and not isinstance(error, FilteredError):
            raise error.at(where) from None
        self.skipped[error.reason] += 1
        message = str(error.at(where))
        self.findings.first_skipped.setdefault(error.reason, message)
        return message

    def _rows(self, source: str) -> Rows:
        mapped = set(map(fold, mapped_columns(tuple(self.data.columns.items()))))
        name, rows = open_rows(
            source,
            encoding=self.data.encoding,
            known=KNOWN | mapped,
            selection=self._dataset_selection(source),
        )
        self.findings.formats[name] += 1
        return rows

    def _dataset_selection(self, source: str) -> DatasetSelection:
        data = self.data
        named = data.train_split if self.split == "train" else data.eval_split
        usual = ("train",) if self.split == "train" else ("validation", "dev", "test")
        # A data set's only split must not end up as both the training and the held-out tasks.
        allow_only_split = not named and (
            self.split == "train" or source not in split_list(data.train)
        )
        return DatasetSelection(
            (named,) if named else usual, allow_only_split, data.hf_config, data.hf_revision
        )

    def _context(self, source: str, image_folder: str | None) -> FileContext:
        data, beside = self.data, _folder_of(source)
        mapping = tuple(data.columns.items())
        row_sources = (partial(self._rows, source), partial(self._other_training_rows, source))
        return FileContext(
            mapping,
            MediaFolder("image", image_folder, beside, data.check_media),
            MediaFolder("video", data.video_folder, beside, data.check_media),
            data.preprocessed_data_path,
            data.prompt_type,
            clamps_boxes=self.clamps_boxes,
            numbering=Numbering(data.choice_answers, mapping, row_sources),
        )

    def _other_training_rows(self, source: str) -> Rows:
        """A shard or a small held-out file may not show by itself how its answers count."""
        reader = Reader(self.data, "train", self.seed)
        for name in (name for listed in split_list(self.data.train) for name in expand(listed)):
            is_read = name == source and self.split == "train"
            has_no_rows = is_generated(name) or name.startswith(("builtin:", "run:"))
            if not is_read and not is_mixture(name) and not has_no_rows:
                yield from reader._rows(name)

    def _refuse_idle_options(self) -> None:
        """Whether media options act shows only in the rows."""
        if self.data.eval is not None:
            return  # they may be meant for the other split
        has_grounding = any(schema.startswith("Charades") for schema in self.findings.schemas)
        for is_used, keys, what in (
            (IMAGES in self._media_columns_seen, ["image_folders"], "an image"),
            (
                VIDEOS in self._media_columns_seen,
                ["video_folder", "preprocessed_data_path"],
                "a video",
            ),
            (has_grounding, ["prompt_type"], "a Charades schema"),
        ):
            if not is_used and (idle := self.data.changed(keys)):
                raise DataError(f"data.{idle[0]} has no effect, as no task has {what}. Remove it.")


def _folder_of(source: str) -> str:
    path = os.path.expanduser(source.removeprefix(HUB))
    return path if is_dataset(source) else os.path.dirname(path)


def _short_name(source: str) -> str:
    if is_generated(source):
        return source.partition("(")[0].partition(":")[2]
    return Path(source).stem


def _made_unique(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}#{n}" for n, name in enumerate(names, 1)]


def validation_filter(
    tasks: Iterable[Task], ratio: float, seed: int, split: Split
) -> Callable[[Task], bool]:
    """Return the test of whether a task is in `split`.

    Each distinct prompt gets a seeded hash, and the lowest are held out. So the share is exact,
    and a prompt that occurs twice cannot be both trained on and evaluated.
    """

    def hash_of(task: Task) -> int:
        return derive_seed(seed, "validation", task.prompt, list(map(fingerprint, media_of(task))))

    hashes = np.unique(np.fromiter(map(hash_of, tasks), np.int64))
    if len(hashes) < 2:
        raise DataError("data.val_split_ratio needs at least two different prompts in data.train.")
    num_held_out = min(max(round(ratio * len(hashes)), 1), len(hashes) - 1)
    lowest_trained = int(hashes[num_held_out])
    if split == "eval":
        return lambda task: hash_of(task) < lowest_trained
    return lambda task: hash_of(task) >= lowest_trained


def sorted_by_column(tasks: Iterable[Task], order_by: str) -> Iterator[Task]:
    """Sort by a numeric column, ties in file order. The tasks wait on disk meanwhile."""
    column = order_by.removeprefix("-")
    sign = -1 if order_by.startswith("-") else 1
    keys, offsets = array("d"), array("q")
    with tempfile.TemporaryFile() as spool:
        for task in tasks:
            keys.append(sign * _sort_key(task, column))
            offsets.append(spool.tell())
            spool.write(json.dumps(vars(task)).encode() + b"\n")
        for position in np.argsort(keys, kind="stable"):
            spool.seek(offsets[position])
            yield Task(**json.loads(spool.readline()))


def _sort_key(task: Task, column: str) -> float:
    if column not in task.columns:
        hint = did_you_mean(column, task.columns)
        raise DataError(f"{task.where}: there is no column `{column}` for data.order_by.{hint}")
    if isinstance(label := task.columns[column], ClassName):
        return label.number
    try:
        return number(task.columns[column], column)
    except BadRowError as error:
        raise error.at(task.where) from None
