"""JSON Lines, and JSON documents that hold rows."""

from itertools import islice

from rollbook_core.data.formats.json_cursor import JsonCursor
from rollbook_core.data.formats.text import BLANK, TextFile, bounded_lines, undecodable
from rollbook_core.data.rows import (
    MAX_ROW_CHARS,
    BadRowError,
    Fields,
    Rows,
    bad_json,
    brief,
    fold,
    json_constant,
    too_long,
)
from rollbook_core.errors import DataError
from rollbook_core.parsing import MAX_DEPTH, TooDeepError, is_too_deep, load_json, may_be_too_deep

_COMMENT = ("#", "//", "```")
_WRAPPERS = {"data", "rows", "records", "tasks", "examples", "items", "instances", "samples"}
_WRAPPERS |= {"questions", "problems", "train", "validation", "dev", "test", "eval"}
# Beside the list of rows, these would be a part of every row's prompt.
_SHARED = {"system", "systemprompt", "prompt", "instruction", "instructions", "taskprefix"}
_SHARED |= {"context", "passage", "article", "tools", "chattemplatekwargs"}
_MEMBERS_SEARCHED = 200


def is_json_lines(file: TextFile, *, has_jsonl_suffix: bool) -> bool:
    """Choose the reader by the first two lines, as each format often has the other's suffix."""
    stripped = (line.strip(BLANK) for line in file.start(2**20).split("\n"))
    lines = (line for line in stripped if line and not line.startswith(_COMMENT))
    first, second = next(lines, ""), next(lines, "")
    if first.startswith("["):
        return has_jsonl_suffix and first.endswith("]") and second != ""
    if has_jsonl_suffix:
        return first != "{"
    return first.endswith("}") and second.startswith("{")


def read_lines(file: TextFile) -> Rows:
    with file.open() as stream:
        for number, line in enumerate(bounded_lines(stream), 1):
            if line is None:
                yield f"{file.name}, line {number}", too_long()
            elif (line := line.strip(BLANK)) and not line.startswith(_COMMENT):
                yield f"{file.name}, line {number}", _line_row(line)


def read_document(file: TextFile) -> Rows:
    """Read an array of rows, a wrapper around one, rows keyed by id, or rows back to back."""
    wrapper, keyed = _find_rows(file)
    with file.open() as stream:
        cursor = JsonCursor(stream, file.name)
        if wrapper is None and not keyed:
            while start := cursor.peek():
                if start == "[":
                    yield from _array(cursor, file.name)
                else:
                    yield f"{file.name}, line {cursor.line}", _next_row(cursor)
            return
        for key in cursor.keys():  # noqa: SIM118 (not a dict)
            if keyed:
                where, row = f"{file.name}, line {cursor.line} ({key})", _next_row(cursor)
                yield where, {"id": key} | row if isinstance(row, dict) else row
            elif key == wrapper:
                yield from _array(cursor, file.name)
            elif cursor.value()[0] and fold(key) in _SHARED:
                raise DataError(
                    f"{file.name}, line {cursor.line}: `{key}` stands outside the rows in "
                    f"`{wrapper}`, so no task would have it. Move it into each row, or remove it."
                )
        if cursor.peek():
            cursor.fail("more follows the end of the document")


def _find_rows(file: TextFile) -> tuple[str | None, bool]:
    """Return which member of a top-level object lists the rows, and whether each member is one."""
    lists, starts = [], set()
    with file.open() as stream:
        cursor = JsonCursor(stream, file.name)
        if cursor.peek() != "{":
            return None, False
        for key in islice(cursor.keys(), _MEMBERS_SEARCHED):
            starts.add(start := cursor.peek())
            if start != "[":
                cursor.value()
                continue
            kinds = {type(cursor.value()[0]) for _ in cursor.items()}
            if dict in kinds and fold(key) in _WRAPPERS:
                lists.append(key)
    if len(lists) > 1:
        raise DataError(
            f"{file.name}: both `{lists[0]}` and `{lists[1]}` list rows. Give each its own file."
        )
    return (lists[0] if lists else None), starts == {"{"}


def _array(cursor: JsonCursor, name: str) -> Rows:
    for number, _ in enumerate(cursor.items(), 1):
        yield f"{name}, line {cursor.line} (row {number})", _next_row(cursor)


def _line_row(line: str) -> Fields | BadRowError:
    try:
        value = load_json(line.removesuffix(","), parse_constant=json_constant)
    except ValueError as error:
        return undecodable(line) or bad_json(error)
    if not isinstance(value, dict):
        return BadRowError("the row is not a JSON object", brief(value))
    return undecodable(line) or value


def _next_row(cursor: JsonCursor) -> Fields | BadRowError:
    value, text = cursor.value()
    if isinstance(value, BadRowError):
        return value
    if not isinstance(value, dict):
        return BadRowError("the row is not a JSON object", brief(value))
    if len(text) > MAX_ROW_CHARS:
        return too_long()
    if may_be_too_deep(text) and is_too_deep(value):
        return bad_json(TooDeepError(MAX_DEPTH))
    return undecodable(text) or value
