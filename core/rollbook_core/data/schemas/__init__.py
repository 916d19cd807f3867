"""Turning a row into tasks, whichever schema it has: GSM8K, TRL, verl, ShareGPT and many others.

Each row shows its own schema, so a file may mix them. `row_view` gives each column a role by
its name. The steps in this module then take what they need from that view: the answer (`answers`),
the prompt (`prompts`, `chat`), its passages and choices (`question`, `choices`, `numbering`), an
example of its tests (`code`), and its media (`attachments`). The columns that are left go to the
reward functions. A column that would change the prompt, the reference or the loss is used, or the
row is refused with its name.
"""

import re

from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.data.rows import BadRowError, ColumnError, Fields, brief
from rollbook_core.data.schemas import code, grounding, options, question
from rollbook_core.data.schemas.answers import VERL, answer_of, fallback_answer
from rollbook_core.data.schemas.attachments import attach, may_have_media
from rollbook_core.data.schemas.chat import MessageMedia, maybe_chat, read_messages, role_of
from rollbook_core.data.schemas.context import FileContext, TaskDraft
from rollbook_core.data.schemas.prompts import FRAMING, prompt_of, reply_of, with_framing
from rollbook_core.data.schemas.row_view import RowView
from rollbook_core.data.schemas.values import contains, function_names, number

_SWIFT_SLOT = re.compile("<bbox>|<ref-object>")  # in ms-swift's grounding rows
_GROUNDING = frozenset(("sentence", "sentences"))
_REWARD_ROLES = frozenset(("score_funcs", "duration", "task_type", "answer_schema"))
# The columns in which rewards and samplers look for each part.
_COLUMNS = {role: role for role in _REWARD_ROLES} | {"images": IMAGES, "videos": VIDEOS}
_RESERVED_COLUMNS = frozenset((*_COLUMNS.values(), "tools", options.KWARGS))


def drafts_of(row: Fields, context: FileContext) -> list[TaskDraft]:
    """Return a row's tasks, or raise BadRowError. The row is used up."""
    view = RowView(row, context.mapping)
    key = None if (given := view.get("id")) is None else str(given)
    for role, _ in context.mapping:
        # A column that lost its part to the mapping would still act under its own name.
        name = _COLUMNS.get(role)
        if name in view.fields and not any(name in names for names in view.roles.values()):
            view.fields[f"original_{name}"] = view.fields.pop(name)
    if "metadata" in view.roles:
        for name in _RESERVED_COLUMNS.intersection(view.roles["metadata"]):
            view.fields[f"original_{name}"] = view.fields.pop(name)
    if not options.ROLES.isdisjoint(view.roles):
        options.read_template_options(view)
        if not context.for_scoring:  # there they only record how the completion was made
            options.refuse_unusable(view)
    if not _REWARD_ROLES.isdisjoint(view.roles):
        _normalise_reward_columns(view)
    if not _GROUNDING.isdisjoint(view.roles) and view.name("prompt") is None:
        if view.name("sentences") and "timestamps" in view.roles:
            return _each_with_framing(grounding.keyed_drafts(view, key, context), view)
        if "sentence" in view.roles and "timestamp" in view.roles:
            return _each_with_framing([grounding.listed_draft(view, key, context)], view)
    draft = _prompt_draft(view, key, context)
    for name in ("prompt", "answer"):  # a column that lost its role must not shadow the winner
        if (value := draft.columns.pop(name, None)) is not None:
            draft.columns[f"original_{name}"] = value
    return [draft]


def _prompt_draft(view: RowView, key: str | None, context: FileContext) -> TaskDraft:
    """Read a row that has a prompt, as plain columns or as a chat."""
    attached, tests = MessageMedia(), code.read_roles(view)
    origin, answer = answer_of(view)
    source, prompt, reply = prompt_of(view, attached, context, answer)
    if reply is not None and "completion" in view.roles.get("completion", ()):
        _refuse_second_reply(view, reply)
    if reply is None and "completion" in view.roles:
        reply = _completion(view)
        origin = origin or (None if reply is None else "completion")
    if answer is None and reply is None:
        origin, answer = fallback_answer(view)
    elif answer is None:
        origin, answer = origin or "last reply", reply
        if "label" in view.roles and str(view.get("label")).lower() == "false":
            raise options.unwanted_reply("label")  # KTO's rows
    elif reply is not None:
        view.fields["reference_completion"] = reply
    if "objects" in view.fields and _SWIFT_SLOT.search(f"{prompt}{reply}"):
        raise ColumnError("objects", "is not filled in", "write its boxes and names into the text")
    ends_in_list = False
    # verl's prompt is final, and its reward expects the reference as it was written.
    if not question.ROLES.isdisjoint(view.roles) and not str(origin).endswith(VERL):
        prompt, added = question.with_passages(prompt, view, answer)
        prompt, listed, origin, answer = question.with_choices(
            prompt, view, origin, answer, context.numbering
        )
        source, ends_in_list = " + ".join([source, *added, *listed]), bool(listed)
    if tests and (shown := code.with_example(prompt, view, tests)):
        prompt, source = shown, f"{source} + the first of {tests}"
    if not FRAMING.isdisjoint(view.roles):
        prompt = with_framing(prompt, view, attached, ends_in_list=ends_in_list)
    if attached.images or attached.videos or may_have_media(view):
        prompt = attach(prompt, view, attached, context)
    schema = f"prompt from {source}, " + (f"answer from {origin}" if origin else "no answer")
    return TaskDraft(schema, key, prompt, answer, view.fields, ends_in_list)


def _refuse_second_reply(view: RowView, reply: object) -> None:
    written = view.fields["completion"]
    if isinstance(written, str) and not contains(str(reply), written):
        detail = "to have the chat's last message continued, name the chat `prompt`"
        raise ColumnError("completion", "differs from the reply that ends the chat", detail)


def _completion(view: RowView) -> object:
    name = view.name("completion")
    if name is None:
        view.take("completion")
        return None
    value = maybe_chat(view.fields.pop(name) if name == "completion" else view.fields[name])
    if not (isinstance(value, list) and value and role_of(value[0])):
        return value
    messages = read_messages(value, MessageMedia())
    if [message["role"] for message in messages] != ["assistant"]:
        raise BadRowError("the completion is not one assistant message", brief(value))
    return reply_of(messages[0], view)


def _each_with_framing(drafts: list[TaskDraft], view: RowView) -> list[TaskDraft]:
    """Give the tasks of one row its system prompt and the like."""
    if FRAMING.isdisjoint(view.roles):
        return drafts
    framed_drafts = []
    for draft in drafts:
        view.fields = draft.columns
        framed_drafts.append(
            draft._replace(prompt=with_framing(draft.prompt, view, MessageMedia()))
        )
    return framed_drafts


def _normalise_reward_columns(view: RowView) -> None:
    """Put the columns that reward functions read under the names, and in the types, they expect."""
    if (chosen := view.take("score_funcs")) and (names := function_names(chosen)):
        view.fields["score_funcs"] = names
    for role in ("duration", "task_type", "answer_schema"):
        if (value := view.take(role)) is not None:
            is_seconds = role == "duration" and ("videos" in view.roles or _is_numeric(value))
            view.fields[role] = number(value, role) if is_seconds else value
            view.roles = view.roles | {role: [role]}


def _is_numeric(value: object) -> bool:
    return isinstance(value, str) and value.replace(".", "", 1).isdecimal()
