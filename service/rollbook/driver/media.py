"""Fitting tasks to the run's model, before any worker starts: pictures, coordinates and lengths."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import islice

from rollbook_core.errors import DataError
from rollbook_core.hub import model_folder
from rollbook_core.records import Picture, Task
from rollbook_core.settings import ModelSettings
from rollbook_core.tasks import DataSettings
from rollbook_core.tasks.mixture import FilteredError
from rollbook_core.tasks.names import IMAGES, VIDEOS
from rollbook_core.tasks.rows import BadRowError
from rollbook_core.tokenizer import Tokenizer
from rollbook_core.vision.coordinates import has_coordinates, in_frame
from rollbook_core.vision.families import NAMES
from rollbook_core.vision.lengths import check_lengths, has_limits
from rollbook_core.vision.preparer import Preparer
from rollbook_core.vision.sources import Source, sources_of
from rollbook_core.vision.spots import SHOWN, prompt_of
from rollbook_storage.store import Run

_TASKS_AT_ONCE = 64
_SECONDS_BETWEEN_REPORTS = 15


class Fitting:
    def __init__(self, run: Run, model: ModelSettings, data: DataSettings) -> None:
        self._data = data
        self._tokenizer = Tokenizer(model_folder(model), trust_remote_code=model.trust_remote_code)
        family = self._tokenizer.family
        self._preparer = Preparer(family, model, run.media.put) if family else None
        self._prepared: dict[Source, Picture | BadRowError] = {}

    def prepare(self, tasks: Iterable[Task], say: Callable[[str], None]) -> None:
        """Store every picture, and refuse or count the tasks that cannot be used.

        It is a pass of its own, as it is too slow to run inside a transaction.
        """
        stream, skipped, first = iter(tasks), Counter[str](), dict[str, DataError]()
        seen, said = 0, time.monotonic()
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            while chunk := list(islice(stream, _TASKS_AT_ONCE)):
                new = {_key(each): each for task in chunk for each in self._sources(task)}
                new = {key: each for key, each in new.items() if key not in self._prepared}
                self._prepared.update(zip(new, pool.map(self._picture, new.values()), strict=True))
                for task in chunk:
                    if isinstance(error := self._outcome(task), BadRowError):
                        skipped[error.reason] += 1
                        first.setdefault(error.reason, error.at(_name(task)))
                seen += len(chunk)
                if time.monotonic() - said > _SECONDS_BETWEEN_REPORTS:
                    say(f"Prepared the images and videos of {seen:,} tasks so far")
                    said = time.monotonic()
        if skipped.total() == seen:
            raise DataError(f"Every task was skipped, first {next(iter(first.values()))}")
        for reason, count in skipped.items():
            say(f"Skipped {count} of {seen} tasks, like {first[reason]}")

    def fitted(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """Return the prepared tasks, as they are to be stored."""
        return (each for each in map(self._outcome, tasks) if isinstance(each, Task))

    def _sources(self, task: Task) -> list[Source]:
        if (sources := sources_of(task)) and self._preparer is None:
            raise DataError(
                f"{_name(task)} has {'an image' if sources[0].kind == 'image' else 'a video'}, "
                f"but model.name is not a {NAMES} model."
            )
        return sources

    def _picture(self, source: Source) -> Picture | BadRowError:
        assert self._preparer is not None
        try:
            return self._preparer.source(source, self._data)
        except BadRowError as error:
            detail = str(error).removeprefix(error.reason)
            return BadRowError(error.reason, f"{source.name[:300]}{detail}")

    def _outcome(self, task: Task) -> Task | BadRowError:
        try:
            if sources := sources_of(task):
                task = self._with_pictures(task, sources)
            if has_limits(task):
                check_lengths(task, self._tokenizer, self._data.system_prompt)
        except BadRowError as error:
            if not self._data.skip_bad_rows and not isinstance(error, FilteredError):
                raise error.at(_name(task)) from None
            return error
        return task

    def _with_pictures(self, task: Task, sources: list[Source]) -> Task:
        pictures, columns = [], dict(task.columns)
        for source in sources:
            if isinstance(picture := self._prepared[_key(source)], BadRowError):
                raise BadRowError(picture.reason, str(picture).removeprefix(f"{picture.reason}: "))
            pictures.append(picture)
        columns[SHOWN] = [asdict(picture) for picture in pictures]
        for name, kind in ((IMAGES, "image"), (VIDEOS, "video")):
            if name in columns:  # without the content of `data:` URLs, which is now a blob
                columns[name] = [source.name for source in sources if source.kind == kind]
        task, frame = replace(task, columns=columns), self._data.coordinate_frame
        try:
            prompt_of(task)
        except DataError as error:
            raise BadRowError(str(error)) from None
        if frame == "original" or not has_coordinates(task.answer):
            return task
        moved = in_frame(task.answer, pictures[0], frame)
        return replace(task, answer=moved, columns=columns | {"unscaled_answer": task.answer})


def _key(source: Source) -> Source:
    return replace(source, reference=source.name)


def _name(task: Task) -> str:
    return f"{task.where} (task {task.key})"
