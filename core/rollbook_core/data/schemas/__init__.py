"""Turning a row into tasks. Each row shows its own layout, so a file may mix them."""

from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.data.rows import Fields
from rollbook_core.data.schemas import grounding, options
from rollbook_core.data.schemas.chat import Attached
from rollbook_core.data.schemas.context import Context, Draft
from rollbook_core.data.schemas.general import general_draft
from rollbook_core.data.schemas.prompts import FRAMING, framed
from rollbook_core.data.schemas.record import Record
from rollbook_core.data.schemas.values import function_names, number

_GROUNDING = frozenset(("sentence", "sentences"))
_TIDIED = frozenset(("score_funcs", "duration", "task_type", "answer_schema"))
# The columns in which rewards and samplers look for each part.
_COLUMNS = {role: role for role in _TIDIED} | {"images": IMAGES, "videos": VIDEOS}
_ACTING = frozenset((*_COLUMNS.values(), "tools", options.KWARGS))


def drafts_of(row: Fields, context: Context) -> list[Draft]:
    """Return a row's tasks, or raise BadRowError. The row is used up."""
    record = Record(row, context.mapping)
    key = None if (given := record.get("id")) is None else str(given)
    for role, _ in context.mapping:
        # A column that lost its part to the mapping would still act under its own name.
        name = _COLUMNS.get(role)
        if name in record.fields and not any(name in names for names in record.roles.values()):
            record.fields[f"original_{name}"] = record.fields.pop(name)
    if "metadata" in record.roles:
        for name in _ACTING.intersection(record.roles["metadata"]):
            record.fields[f"original_{name}"] = record.fields.pop(name)
    if not options.ROLES.isdisjoint(record.roles):
        options.read_template_options(record)
        if not context.only_scored:  # there they only record how the completion was made
            options.refuse_unusable(record)
    if not _TIDIED.isdisjoint(record.roles):
        _tidy(record)
    if not _GROUNDING.isdisjoint(record.roles) and record.name("prompt") is None:
        if record.name("sentences") and "timestamps" in record.roles:
            return _framed(grounding.keyed_drafts(record, key, context), record)
        if "sentence" in record.roles and "timestamp" in record.roles:
            return _framed([grounding.listed_draft(record, key, context)], record)
    draft = general_draft(record, key, context)
    for name in ("prompt", "answer"):  # a column that lost its role must not shadow the winner
        if (value := draft.columns.pop(name, None)) is not None:
            draft.columns[f"original_{name}"] = value
    return [draft]


def _framed(drafts: list[Draft], record: Record) -> list[Draft]:
    """Give the tasks of one row its system prompt and the like."""
    if FRAMING.isdisjoint(record.roles):
        return drafts
    framed_drafts = []
    for draft in drafts:
        record.fields = draft.columns
        framed_drafts.append(draft._replace(prompt=framed(draft.prompt, record, Attached())))
    return framed_drafts


def _tidy(record: Record) -> None:
    """Put the columns that reward functions read under the names, and in the types, they expect."""
    if (chosen := record.take("score_funcs")) and (names := function_names(chosen)):
        record.fields["score_funcs"] = names
    for role in ("duration", "task_type", "answer_schema"):
        if (value := record.take(role)) is not None:
            is_seconds = role == "duration" and ("videos" in record.roles or _is_numeric(value))
            record.fields[role] = number(value, role) if is_seconds else value
            record.roles = record.roles | {role: [role]}


def _is_numeric(value: object) -> bool:
    return isinstance(value, str) and value.replace(".", "", 1).isdecimal()
