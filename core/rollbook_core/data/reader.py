"""One pass over a split's sources: rows in, tasks out, and an account of both."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from rollbook_core.data.builtin import sample_file
from rollbook_core.data.builtin.arithmetic import arithmetic_tasks
from rollbook_core.data.formats import HUB, is_dataset, open_rows
from rollbook_core.data.formats.arrow import Part
from rollbook_core.data.media import Folder, locate
from rollbook_core.data.mixture import FilteredError, entry_drafts, sample
from rollbook_core.data.mixture_file import read_entries
from rollbook_core.data.names import IMAGES, KNOWN, VIDEOS
from rollbook_core.data.rows import BadRowError, Fields, Rows, fold
from rollbook_core.data.schemas import drafts_of
from rollbook_core.data.schemas.context import Context, Draft
from rollbook_core.data.schemas.numbering import Numbering
from rollbook_core.data.schemas.record import mapped_columns
from rollbook_core.data.settings import DataSettings
from rollbook_core.data.sources import expand, is_mixture, split_list
from rollbook_core.errors import DataError
from rollbook_core.types import Split, Task


@dataclass
class Findings:
    """What a pass understood, in words for people."""

    formats: Counter[str] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)  # reason to the whole message


@dataclass
class Reader:
    data: DataSettings
    split: Split
    seed: int
    skipped: Counter[str] = field(default_factory=Counter)
    findings: Findings = field(default_factory=Findings)
    clamps_boxes: bool = True
    _media: set[str] = field(default_factory=set)

    def tasks(self) -> Iterator[Task]:
        data, is_train = self.data, self.split == "train"
        sources = split_list(data.train if is_train else data.eval or "")
        if not sources:
            raise DataError(f"data.{self.split} names no tasks.")
        listed = (None if is_train else data.eval_image_folders) or data.image_folders
        folders = split_list(listed or "")
        files = [
            (name, folders[position % len(folders)] if folders else None)
            for position, source in enumerate(sources)
            for name in expand(source)
        ]
        prefixes = _distinct([Path(name).stem for name, _ in files])
        for (name, folder), prefix in zip(files, prefixes, strict=True):
            yield from self._source(name, folder, f"{prefix}/" if len(files) > 1 else "")
        self._refuse_idle_options()

    def _source(self, source: str, folder: str | None, prefix: str) -> Iterator[Task]:
        if source == "builtin:arithmetic":
            self.findings.formats["built in"] += 1
            return (replace(task, source=source) for task in arithmetic_tasks(self.split))
        if source.startswith("builtin:"):
            written = sample_file(source.removeprefix("builtin:"), self.split)
            return (replace(task, source=source) for task in self._source(written, folder, prefix))
        if is_mixture(source):
            return self._mixture(source, folder, prefix)
        draft = partial(drafts_of, context=self._context(source, folder))
        return self._convert(source, self._rows(source), draft, prefix)

    def _mixture(self, source: str, folder: str | None, prefix: str) -> Iterator[Task]:
        entries, beside = read_entries(source, self.data.encoding), _folder_of(source)
        self.findings.formats["mixture"] += 1
        names = [entry.dataset_name or Path(entry.json_path).stem for entry in entries]
        for entry, name, unique in zip(entries, names, _distinct(names), strict=True):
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
        self, source: str, rows: Rows, draft: Callable[[Fields], list[Draft]], prefix: str
    ) -> Iterator[Task]:
        layouts, first_problem, is_empty = self.findings.layouts, "", True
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
            for layout, key, prompt, answer, columns, _ in drafts:
                layouts[layout] += 1
                if columns:
                    self._media.update(name for name in (IMAGES, VIDEOS) if name in columns)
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
            source, encoding=self.data.encoding, known=KNOWN | mapped, part=self._part(source)
        )
        self.findings.formats[name] += 1
        return rows

    def _part(self, source: str) -> Part:
        data = self.data
        named = data.train_split if self.split == "train" else data.eval_split
        usual = ("train",) if self.split == "train" else ("validation", "dev", "test")
        # A data set's only split must not end up as both the training and the held-out tasks.
        lone = not named and (self.split == "train" or source not in split_list(data.train))
        return Part((named,) if named else usual, lone, data.hf_config, data.hf_revision)

    def _context(self, source: str, image_folder: str | None) -> Context:
        data, beside = self.data, _folder_of(source)
        mapping = tuple(data.columns.items())
        witnesses = (partial(self._rows, source), partial(self._other_training_rows, source))
        return Context(
            mapping,
            Folder("image", image_folder, beside, data.check_media),
            Folder("video", data.video_folder, beside, data.check_media),
            data.preprocessed_data_path,
            data.prompt_type,
            clamps_boxes=self.clamps_boxes,
            numbering=Numbering(data.choice_answers, mapping, witnesses),
        )

    def _other_training_rows(self, source: str) -> Rows:
        """A shard or a small held-out file may not show by itself how its answers count."""
        reader = Reader(self.data, "train", self.seed)
        for name in (name for listed in split_list(self.data.train) for name in expand(listed)):
            is_read = name == source and self.split == "train"
            if not is_read and not is_mixture(name) and not name.startswith(("builtin:", "run:")):
                yield from reader._rows(name)

    def _refuse_idle_options(self) -> None:
        """Whether media options act shows only in the rows."""
        if self.data.eval is not None:
            return  # they may be meant for the other split
        has_grounding = any(layout.startswith("Charades") for layout in self.findings.layouts)
        for acts, keys, what in (
            (IMAGES in self._media, ["image_folders"], "an image"),
            (VIDEOS in self._media, ["video_folder", "preprocessed_data_path"], "a video"),
            (has_grounding, ["prompt_type"], "a Charades layout"),
        ):
            if not acts and (idle := self.data.changed(keys)):
                raise DataError(f"data.{idle[0]} has no effect, as no task has {what}. Remove it.")


def _folder_of(source: str) -> str:
    path = os.path.expanduser(source.removeprefix(HUB))
    return path if is_dataset(source) else os.path.dirname(path)


def _distinct(names: list[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}#{n}" for n, name in enumerate(names, 1)]
