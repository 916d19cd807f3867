"""Checking a config's task files from end to end, and then storing them."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rollbook.config import Config
from rollbook.driver.plan import task_order
from rollbook_core.errors import DataError
from rollbook_core.records import Split, Task
from rollbook_core.tasks import has_media, read_tasks, source_of
from rollbook_storage.store import Run
from rollbook_storage.tasks import add_dataset


@dataclass(frozen=True)
class Dataset:
    split: Split
    source: str
    digest: str  # of the tasks, so that saving the file differently changes nothing
    size: int
    skipped: Counter[str] = field(default_factory=Counter)


def survey(config: Config, split: Split, *checks: Callable[[Task], None]) -> Dataset:
    source = source_of(config.data_for(split), split)
    assert source is not None
    digest, size, skipped = hashlib.sha256(), 0, Counter[str]()
    for task in read_tasks(config.data_for(split), split, config.run.seed, skipped=skipped):
        if has_media(task):
            raise DataError(f"{task.where}: training on images or video is not supported yet.")
        for check in checks:
            check(task)
        digest.update(json.dumps([task.prompt, task.answer, task.columns], sort_keys=True).encode())
        size += 1
    if size == 0:
        raise DataError(f"data.{split}: {source} holds no tasks.")
    return Dataset(split, source, digest.hexdigest(), size, skipped)


def tasks_of(config: Config, dataset: Dataset) -> Iterator[Task]:
    return read_tasks(config.data_for(dataset.split), dataset.split, config.run.seed)


def store(run: Run, config: Config, dataset: Dataset) -> int:
    content, order = tasks_of(config, dataset), task_order(config)
    return add_dataset(run, dataset.split, dataset.source, dataset.digest, content, order)
