"""Fitting tasks to the run's model: pictures, coordinates and lengths."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import islice
from threading import Lock

from rollbook.preflight.lengths import check_lengths, has_limits
from rollbook.preflight.prompts import load_tokenizer
from rollbook_core.data import DataSettings
from rollbook_core.data.mixture import FilteredError
from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.data.rows import BadRowError
from rollbook_core.errors import DataError, first_line
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.coordinates import has_coordinates, in_frame
from rollbook_core.models.vision.families import NAMES
from rollbook_core.models.vision.media_tags import SHOWN, prompt_of
from rollbook_core.models.vision.preparer import Preparer
from rollbook_core.models.vision.sources import Source, sources_of
from rollbook_core.types import MediaItem, Task
from rollbook_rewarder.rules import RULES
from rollbook_storage.store import Run

_TASKS_AT_ONCE = 64
_SECONDS_BETWEEN_REPORTS = 15


class TaskFitter:
    """Stores tasks' images and clips at the size that the model sees, and moves boxes to match."""

    def __init__(self, run: Run, model: ModelSettings, data: DataSettings) -> None:
        self._data, self._read = data, run.media.get
        self._tokenizer = load_tokenizer(model, data.chat_template_kwargs)
        family = self._tokenizer.family
        self._preparer = Preparer(family, model, run.media.put) if family else None
        self._prepared: dict[Source, MediaItem | BadRowError] = {}
        self._left_out: set[int] = set()  # by position

    def prepare(self, tasks: Iterable[Task], say: Callable[[str], None]) -> None:
        """Store every picture, and refuse or count the tasks that cannot be used.

        It is a pass of its own, as it is too slow to run inside a transaction.
        """
        skipped: Counter[str] = Counter()
        first: dict[str, DataError] = {}  # for each reason to skip
        stream, seen, moved, said = iter(tasks), 0, 0, time.monotonic()
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            while chunk := list(islice(stream, _TASKS_AT_ONCE)):
                new = {_key(each): each for task in chunk for each in self._sources(task)}
                new = {key: each for key, each in new.items() if key not in self._prepared}
                self._prepared.update(zip(new, pool.map(self._picture, new.values()), strict=True))
                for position, task in enumerate(chunk, seen):
                    if isinstance(outcome := self._outcome(task), BadRowError):
                        self._left_out.add(position)
                        skipped[outcome.reason] += 1
                        first.setdefault(outcome.reason, outcome.at(_name(task)))
                    elif outcome.answer is not task.answer:
                        moved += 1
                seen += len(chunk)
                if time.monotonic() - said > _SECONDS_BETWEEN_REPORTS:
                    say(f"Prepared the images and videos of {seen:,} tasks so far")
                    said = time.monotonic()
        if skipped.total() == seen:
            raise DataError(f"Every task was skipped, first {next(iter(first.values()))}")
        for reason, count in skipped.items():
            say(f"Skipped {count} of {seen} tasks, like {first[reason]}")
        if moved:
            say(f"Moved {moved} of {seen} answers to the {self._data.coordinate_frame} frame")

    def fitted(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """Given the prepared tasks again, yield them as they are to be stored."""
        for position, task in enumerate(tasks):
            if position not in self._left_out:
                sources = sources_of(task)
                yield self._with_pictures(task, sources) if sources else task

    def posted(self, task: Task) -> Task:
        """Fit a task from the API. It names each picture by the blob that holds its `data:` URL."""
        urls = {
            name: [self._read(each.removeprefix("sha256:")).decode() for each in task.columns[name]]
            for name in (IMAGES, VIDEOS)
            if name in task.columns
        }
        task = replace(task, columns=task.columns | urls)
        try:
            sources = self._sources(task)
            self._prepared = {_key(source): self._picture(source) for source in sources}
            return self._with_pictures(task, sources)
        except BadRowError as error:
            raise error.at(f"task {task.key}") from None
        except (LookupError, TypeError, ValueError) as error:  # columns that no schema has checked
            raise DataError(f"task {task.key}: {first_line(error)}") from None

    def _sources(self, task: Task) -> list[Source]:
        if (sources := sources_of(task)) and self._preparer is None:
            raise DataError(
                f"{_name(task)} has {'an image' if sources[0].kind == 'image' else 'a video'}, "
                f"but model.name is not a {NAMES} model with a chat template."
            )
        return sources

    def _picture(self, source: Source) -> MediaItem | BadRowError:
        assert self._preparer is not None
        try:
            return self._preparer.source(source, self._data)
        except BadRowError as error:
            detail = ": ".join(filter(None, [source.name[:300], error.detail]))
            return BadRowError(error.reason, detail)

    def _outcome(self, task: Task) -> Task | BadRowError:
        try:
            if sources := sources_of(task):
                task = self._with_pictures(task, sources)
            elif self._preparer and "<image>" in str(task.prompt):
                detail = "name its column `image`, or set data.columns.images"
                raise BadRowError("the prompt has an <image> marker, but there is no image", detail)
            if has_limits(task):
                self._check_lengths(task)
        except BadRowError as error:
            if not self._data.skip_bad_rows and not isinstance(error, FilteredError):
                raise error.at(_name(task)) from None
            return error
        return task

    def _check_lengths(self, task: Task) -> None:
        try:
            check_lengths(task, self._tokenizer, self._data.system_prompt)
        except DataError as error:
            raise BadRowError(str(error)) from None

    def _with_pictures(self, task: Task, sources: list[Source]) -> Task:
        pictures, columns = [], dict(task.columns)
        for source in sources:
            if isinstance(picture := self._prepared[_key(source)], BadRowError):
                raise BadRowError(picture.reason, picture.detail)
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
        _check_span(task, pictures[-1])
        is_moved = frame != "original" and has_coordinates(task.answer) and not _is_text(task)
        return in_frame(task, pictures[0], frame) if is_moved else task


class PostedTaskFitter:
    """Fits posted tasks in a sampler, as the API knows no model. It starts with the first."""

    def __init__(self, run: Run, model: ModelSettings, data: DataSettings) -> None:
        self._fitter, self._one_at_a_time = cache(partial(TaskFitter, run, model, data)), Lock()

    def __call__(self, task: Task) -> Task:
        with self._one_at_a_time:
            return self._fitter().posted(task)


def _check_span(task: Task, clip: MediaItem) -> None:
    if task.columns.get("task_type") != "tg" or not clip.times:
        return
    span, seconds = task.answer, clip.times[1] * len(clip.times)
    if isinstance(span, list) and span and isinstance(span[0], int | float) and span[0] >= seconds:
        detail = f"{span} in {seconds:g} s. Times count from `video_start`"
        raise BadRowError("the answer starts after the clip has ended", detail)


def _is_text(task: Task) -> bool:
    """Whether only rules that compare text score it, so that four numbers are no box."""
    chosen = set(task.columns.get("score_funcs") or ())
    return bool(chosen) and chosen <= RULES.keys() - {"one_box_iou", "action_reward"}


def _key(source: Source) -> Source:
    return replace(source, reference=source.name)


def _name(task: Task) -> str:
    return f"{task.where} (task {task.key})"
