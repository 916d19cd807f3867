"""Rows that hold a completion beside their task. The task is read as a run would read it."""

import os
from dataclasses import replace

from rollbook_core.data.formats import open_rows
from rollbook_core.data.media import MediaFolder
from rollbook_core.data.rows import BadRowError, Fields, Rows, brief, fold
from rollbook_core.data.schemas import drafts_of
from rollbook_core.data.schemas.chat import content_of, maybe_chat, role_of
from rollbook_core.data.schemas.context import FileContext
from rollbook_core.data.schemas.numbering import Numbering
from rollbook_core.data.schemas.row_view import ColumnMap, RowView, mapped_columns
from rollbook_core.data.settings import DataSettings
from rollbook_core.types import Task

_FINAL = ("final_answer", "final_sample_answer")


class CompletionReader:
    def __init__(
        self, mapping: ColumnMap = (), source: str = "", numbering: Numbering | None = None
    ) -> None:
        self._own = tuple(pair for pair in mapping if pair[0] == "completion")
        rest = tuple(pair for pair in mapping if pair not in self._own)
        self._taken = {fold(name) for name in mapped_columns(rest)}
        beside = os.path.dirname(source)
        images, videos = (
            MediaFolder(kind, None, beside, check=False) for kind in ("image", "video")
        )
        self._context = FileContext(
            rest, images, videos, for_scoring=True, numbering=numbering or Numbering()
        )
        self._is_answer_mapped = "answer" in dict(rest)

    @classmethod
    def of_file(cls, data: DataSettings) -> "CompletionReader":
        """Return the reader of the one file that `data.train` names."""
        mapping = tuple(data.columns.items())

        def rows() -> Rows:
            return open_rows(data.train, encoding=data.encoding)[1]

        return cls(mapping, data.train, Numbering(data.choice_answers, mapping, (rows,)))

    def read(self, where: str, row: Fields) -> tuple[Task, str | None]:
        """Return the task, and the completion unless it is null. A bad row raises DataError."""
        try:
            view = RowView(dict(row), self._own)
            names = [n for n in view.roles.get("completion", ()) if fold(n) not in self._taken]
            if not names:
                hint = f"its columns are {', '.join(row)[:200]}. Use --column completion=NAME"
                raise BadRowError("the row has no `completion`", hint)
            completion = _text(view.fields.pop(names[0]))
            # Here a `final_answer` beside an `answer` is likely to be the model's.
            context = self._context
            if view.fields.get("answer") not in (None, "") and not self._is_answer_mapped:
                finals = tuple(name for name in _FINAL if name in view.fields)
                context = replace(context, mapping=_with_metadata(context.mapping, finals))
            first, *more = drafts_of(view.fields, context)
            if more:
                raise BadRowError("the row holds several tasks", "give each a row of its own")
        except BadRowError as error:
            raise error.at(where) from None
        return Task(where, first.prompt, first.answer, first.columns, where), completion


def _with_metadata(mapping: ColumnMap, columns: tuple[str, ...]) -> ColumnMap:
    return (*mapping, ("metadata", columns)) if columns else mapping


def _text(value: object) -> str | None:
    try:
        chat = maybe_chat(value)
    except BadRowError:  # a model may write anything
        chat = None
    if isinstance(chat, list) and chat and role_of(chat[-1]) == "assistant":
        value = content_of(chat[-1])
    if not isinstance(value, str | int | float | None):
        raise BadRowError("`completion` must be text or an assistant's message", brief(value))
    return None if value is None else str(value)
