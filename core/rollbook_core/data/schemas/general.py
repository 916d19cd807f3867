"""Rows with a prompt, from plain columns to chats: the steps that make one a task."""

import re
from typing import Any

from rollbook_core.data.rows import BadRowError, ColumnError, brief
from rollbook_core.data.schemas import options, question
from rollbook_core.data.schemas.answers import VERL, answer_of, last_resort
from rollbook_core.data.schemas.attachments import attach, may_have_media
from rollbook_core.data.schemas.chat import Attached, maybe_chat, read_messages, role_of
from rollbook_core.data.schemas.context import Context, Draft, Prompt
from rollbook_core.data.schemas.numbering import Key, Numbering
from rollbook_core.data.schemas.prompts import FRAMING, framed, prompt_of, reply_of
from rollbook_core.data.schemas.record import Record
from rollbook_core.data.schemas.values import contains

_SWIFT_SLOT = re.compile("<bbox>|<ref-object>")  # in ms-swift's grounding rows


def general_draft(record: Record, key: str | None, context: Context) -> Draft:
    attached = Attached()
    origin, answer = answer_of(record)
    source, prompt, reply = prompt_of(record, attached, context, answer)
    if reply is not None and "completion" in record.roles.get("completion", ()):
        _refuse_second_reply(record, reply)
    if reply is None and "completion" in record.roles:
        reply = _completion(record)
        origin = origin or (None if reply is None else "completion")
    if answer is None and reply is None:
        origin, answer = last_resort(record)
    elif answer is None:
        origin, answer = origin or "last reply", reply
        if "label" in record.roles and str(record.get("label")).lower() == "false":
            raise options.unwanted_reply("label")  # KTO's rows
    elif reply is not None:
        record.fields["reference_completion"] = reply
    if "objects" in record.fields and _SWIFT_SLOT.search(f"{prompt}{reply}"):
        raise ColumnError("objects", "is not filled in", "write its boxes and names into the text")
    ends_in_list = False
    # verl's prompt is final, and its reward expects the reference as it was written.
    if not question.ROLES.isdisjoint(record.roles) and not str(origin).endswith(VERL):
        prompt, added = question.with_passages(prompt, record, answer)
        prompt, listed, origin, answer = lettered(prompt, record, origin, answer, context.numbering)
        source, ends_in_list = " + ".join([source, *added, *listed]), bool(listed)
    if not FRAMING.isdisjoint(record.roles):
        prompt = framed(prompt, record, attached, ends_in_list=ends_in_list)
    if attached.images or attached.videos or may_have_media(record):
        prompt = attach(prompt, record, attached, context)
    layout = f"prompt from {source}, " + (f"answer from {origin}" if origin else "no answer")
    return Draft(layout, key, prompt, answer, record.fields, ends_in_list)


def lettered(
    prompt: Prompt, record: Record, origin: str | None, answer: Any, numbering: Numbering
) -> tuple[Prompt, list[str], str | None, Any]:
    """Return the prompt with its choices, their columns, where the answer is, and the answer."""
    given = None if origin is None else Key(origin, answer)
    prompt, listed, letter = question.with_choices(prompt, record, given, numbering)
    # A written reply is imitated, so it stays as it is.
    if letter is None or str(letter.value) == str(answer) or origin == "last reply":
        return prompt, listed, origin, answer
    if origin == "answer":
        record.fields["answer"] = answer
    elif origin == "completion" and not str(answer).isdecimal():
        record.fields["reference_completion"] = answer
    return prompt, listed, None if letter.value is None else letter.column, letter.value


def _refuse_second_reply(record: Record, reply: Any) -> None:
    written = record.fields["completion"]
    if isinstance(written, str) and not contains(str(reply), written):
        detail = "to have the chat's last message continued, name the chat `prompt`"
        raise ColumnError("completion", "differs from the reply that ends the chat", detail)


def _completion(record: Record) -> Any:
    name = record.name("completion")
    if name is None:
        record.take("completion")
        return None
    value = maybe_chat(record.fields.pop(name) if name == "completion" else record.fields[name])
    if not (isinstance(value, list) and value and role_of(value[0])):
        return value
    messages = read_messages(value, Attached())
    if [message["role"] for message in messages] != ["assistant"]:
        raise BadRowError("the completion is not one assistant message", brief(value))
    return reply_of(messages[0], record)
