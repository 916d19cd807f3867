"""JSON Lines, and JSON documents that hold rows."""

import json
from itertools import islice
from typing import Any

from rollbook_core.data.formats.json_values import DECODER, Values
from rollbook_core.data.formats.text import BLANK, TextFile, bounded_lines, undecodable
from rollbook_core.data.rows import (
    MAX_DEPTH,
    MAX_ROW_CHARS,
    BadRowError,
    Fields,
    Rows,
    brief,
    fold,
    is_too_deep,
    too_deep,
    too_long,
)
from rollbook_core.errors import DataError

_COMMENT = ("#", "//", "```")
_WRAPPERS = {"data", "rows", "records", "tasks", "examples", "items", "instances", "samples"}
_WRAPPERS |= {"questions", "problems", "train", "validation", "dev", "test", "eval"}
# Beside the list of rows, these would be a part of every row's prompt.
_SHARED = {"system", "systemprompt", "prompt", "instruction", "instructions", "taskprefix"}
_SHARED |= {"context", "passage", "article", "tools", "chattemplatekwargs"}
_MEMBERS_SURVEYED = 200


def is_json_lines(file: TextFile, *, named_so: bool) -> bool:
    """Tell JSON Lines from a document. Each is often saved under the other's suffix."""
    with file.open() as stream:
        start = stream.read(2**20)
    lines = (line.strip(BLANK) for line in start.split("\n"))
    first, *rest = list(islice((x for x in lines if x and not x.startswith(_COMMENT)), 2)) or [""]
    if first.startswith("["):
        return named_so and first.endswith("]") and bool(rest)
    if first == "{":
        return False
    return named_so or (first.endswith("}") and bool(rest) and rest[0].startswith("{"))


def read_lines(file: TextFile) -> Rows:
    with file.open() as stream:
        for number, line in enumerate(bounded_lines(stream), 1):
            if line is None:
                yield f"{file.name}, line {number}", too_long()
            elif (line := line.strip(BLANK)) and not line.startswith(_COMMENT):
                yield f"{file.name}, line {number}", _parse(line)


def read_document(file: TextFile) -> Rows:
    """Read an array of rows, a wrapper around one, rows keyed by id, or rows back to back."""
    wrapper, keyed = _survey(file)
    with file.open() as stream:
        values = Values(stream, file.name)
        if wrapper is None and not keyed:
            while start := values.peek():
                if start == "[":
                    yield from _array(values, file.name)
                else:
                    yield f"{file.name}, line {values.line}", _row(*values.value())
            return
        for key in values.keys():  # noqa: SIM118 (not a dict)
            if keyed:
                where, row = f"{file.name}, line {values.line} ({key})", _row(*values.value())
                yield where, {"id": key} | row if isinstance(row, dict) else row
            elif key == wrapper:
                yield from _array(values, file.name)
            elif values.value()[0] and fold(key) in _SHARED:
                raise DataError(
                    f"{file.name}, line {values.line}: `{key}` stands outside the rows in "
                    f"`{wrapper}`, so no task would have it. Move it into each row, or remove it."
                )
        if values.peek():
            values.fail("more follows the end of the document")


def _survey(file: TextFile) -> tuple[str | None, bool]:
    """Return which member of a top-level object lists the rows, and whether each member is one."""
    lists, starts = [], set()
    with file.open() as stream:
        values = Values(stream, file.name)
        if values.peek() != "{":
            return None, False
        for key in islice(values.keys(), _MEMBERS_SURVEYED):
            starts.add(start := values.peek())
            if start != "[":
                values.value()
                continue
            kinds = {type(values.value()[0]) for _ in values.items()}
            if dict in kinds and fold(key) in _WRAPPERS:
                lists.append(key)
    if len(lists) > 1:
        raise DataError(
            f"{file.name}: both `{lists[0]}` and `{lists[1]}` list rows. Give each its own file."
        )
    return (lists[0] if lists else None), starts == {"{"}


def _array(values: Values, name: str) -> Rows:
    for number, _ in enumerate(values.items(), 1):
        yield f"{name}, line {values.line} (row {number})", _row(*values.value())


def _parse(line: str) -> Fields | BadRowError:
    try:
        value, end = DECODER.raw_decode(line)
    except json.JSONDecodeError as error:
        detail = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        return undecodable(line) or BadRowError("not valid JSON", detail)
    except ValueError:
        return BadRowError("not valid JSON", "a number has too many digits")
    except RecursionError:
        return too_deep()
    except BadRowError as error:
        return error
    if end < len(line) and line[end:] != ",":
        return BadRowError("not valid JSON", f"more follows the row, at column {end + 1}")
    return _row(value, line)


def _row(value: Any, text: str) -> Fields | BadRowError:
    if isinstance(value, BadRowError):
        return value
    if not isinstance(value, dict):
        return BadRowError("the row is not a JSON object", brief(value))
    if len(text) > MAX_ROW_CHARS:
        return too_long()
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(value):
        return too_deep()
    return undecodable(text) or value
