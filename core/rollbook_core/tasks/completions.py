"""Rows that hold a completion beside their task. The task is read as a run would read it."""

import os
from dataclasses import replace
from typing import Any

from rollbook_core.records import Task
from rollbook_core.tasks.layouts import drafts_of
from rollbook_core.tasks.layouts.chat import content_of, maybe_chat, role_of
from rollbook_core.tasks.layouts.context import Context
from rollbook_core.tasks.layouts.record import ColumnMap, Record
from rollbook_core.tasks.media import Folder
from rollbook_core.tasks.rows import BadRowError, Fields, brief, fold


class CompletionReader:
    def __init__(self, mapping: ColumnMap = (), source: str = "") -> None:
        self._own = tuple(pair for pair in mapping if pair[0] == "completion")
        rest = tuple(pair for pair in mapping if pair not in self._own)
        self._taken = {fold(name) for _, name in rest if name}
        beside = os.path.dirname(source)
        images, videos = (Folder(kind, None, beside, check=False) for kind in ("image", "video"))
        self._context = self._by_answer = Context(rest, images, videos, needs_prompt=False)
        if "answer" not in dict(rest):
            self._by_answer = replace(self._context, mapping=(*rest, ("answer", "answer")))

    def read(self, where: str, row: Fields) -> tuple[Task, str | None]:
        """Return the task, and the completion unless it is null. A bad row raises DataError."""
        try:
            record = Record(dict(row), self._own)
            names = [n for n in record.roles.get("completion", ()) if fold(n) not in self._taken]
            if not names:
                hint = f"its columns are {', '.join(row)[:200]}. Use --column completion=NAME"
                raise BadRowError("the row has no `completion`", hint)
            completion = _text(record.fields.pop(names[0]))
            # Here a `final_answer` beside an `answer` is likely to be the model's.
            has_answer = record.fields.get("answer") not in (None, "")
            first, *more = drafts_of(
                record.fields, self._by_answer if has_answer else self._context
            )
            if more:
                raise BadRowError("the row holds several tasks", "give each a row of its own")
        except BadRowError as error:
            raise error.at(where) from None
        return Task(where, first.prompt, first.answer, first.columns, where), completion


def _text(value: Any) -> str | None:
    try:
        chat = maybe_chat(value)
    except BadRowError:  # a model may write anything
        chat = None
    if isinstance(chat, list) and chat and role_of(chat[-1]) == "assistant":
        value = content_of(chat[-1])
    if not isinstance(value, str | int | float | None):
        raise BadRowError("`completion` must be text or an assistant's message", brief(value))
    return None if value is None else str(value)
