"""JSONL task files."""

import json
from collections.abc import Iterator
from pathlib import Path

from rollbook_core.errors import DataError
from rollbook_core.records import Task


def read_jsonl(source: str) -> Iterator[Task]:
    path = Path(source).expanduser()
    if not path.is_file():
        raise DataError(f"{source}: there is no such file.")
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield _task(line, number, f"{source}, line {number}")


def _task(line: str, number: int, where: str) -> Task:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise DataError(f"{where}: not JSON ({error}).") from None
    if not isinstance(row, dict):
        raise DataError(f"{where}: expected an object.")
    prompt = row.pop("prompt", None) or row.pop("question", None)
    if not prompt or not isinstance(prompt, str | list):
        raise DataError(f"{where}: needs a `prompt` or `question`, as text or chat messages.")
    return Task(str(row.get("id", number)), prompt, row.pop("answer", None), row, where)
