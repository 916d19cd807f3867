"""Carving out a validation split, and sorting into a curriculum, without holding the tasks."""

import json
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from rollbook_core.data.media import fingerprint, media_of
from rollbook_core.data.rows import BadRowError, ClassName
from rollbook_core.data.schemas.values import number
from rollbook_core.errors import DataError, did_you_mean
from rollbook_core.types import Split, Task, derive_seed


def carve(tasks: Iterable[Task], ratio: float, seed: int, split: Split) -> Callable[[Task], bool]:
    """Return the test of whether a task is in `split`.

    Each distinct prompt draws a seeded lot and the lowest are held out. So the share is exact,
    and a prompt that occurs twice cannot be both trained on and evaluated.
    """

    def lot(task: Task) -> int:
        return derive_seed(seed, "validation", task.prompt, list(map(fingerprint, media_of(task))))

    lots = np.unique(np.fromiter(map(lot, tasks), np.int64))
    if len(lots) < 2:
        raise DataError("data.val_split_ratio needs at least two different prompts in data.train.")
    held_out = min(max(round(ratio * len(lots)), 1), len(lots) - 1)
    first_trained = int(lots[held_out])
    return lambda task: (lot(task) < first_trained) == (split == "eval")


def in_order(tasks: Iterable[Task], order_by: str) -> Iterator[Task]:
    """Sort by a numeric column, ties in file order. The tasks wait on disk meanwhile."""
    column, sign = order_by.removeprefix("-"), -1 if order_by.startswith("-") else 1
    ranks, offsets = array("d"), array("q")
    with tempfile.TemporaryFile() as spool:
        for task in tasks:
            ranks.append(sign * _rank(task, column))
            offsets.append(spool.tell())
            spool.write(json.dumps(vars(task)).encode() + b"\n")
        for position in np.argsort(ranks, kind="stable"):
            spool.seek(offsets[position])
            yield Task(**json.loads(spool.readline()))


def _rank(task: Task, column: str) -> float:
    if column not in task.columns:
        hint = did_you_mean(column, task.columns)
        raise DataError(f"{task.where}: there is no column `{column}` for data.order_by.{hint}")
    if isinstance(label := task.columns[column], ClassName):
        return label.number
    try:
        return number(task.columns[column], column)
    except BadRowError as error:
        raise error.at(task.where) from None
