"""Reading tasks from files."""

from collections.abc import Iterator
from itertools import islice

from rollbook_core.errors import DataError
from rollbook_core.records import Split, Task
from rollbook_core.tasks.arithmetic import arithmetic_tasks
from rollbook_core.tasks.jsonl import read_jsonl
from rollbook_core.tasks.settings import DataSettings


def source_of(data: DataSettings, split: Split) -> str | None:
    """Return where a split's tasks come from, in words for people; None if it has none."""
    return data.train if split == "train" else data.eval


def read_tasks(data: DataSettings, split: Split, seed: int) -> Iterator[Task]:
    """Stream a split's tasks, the same ones on every call. A bad row raises DataError."""
    source = source_of(data, split)
    assert source is not None
    if source == "builtin:arithmetic":
        tasks = arithmetic_tasks(split)
    elif source.startswith("builtin:"):
        raise DataError(f"data.{split}: {source} is unknown. There is builtin:arithmetic.")
    else:
        tasks = read_jsonl(source)
    return islice(tasks, data.max_eval_tasks if split == "eval" else None)
