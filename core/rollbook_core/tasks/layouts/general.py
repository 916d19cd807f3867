"""Rows with a prompt: plain columns, chats, GSM8K, AgentRL, Alpaca, TRL, verl and VLM-R1."""

import re
from typing import Any

from rollbook_core.records import Message
from rollbook_core.tasks.layouts import vlm_r1
from rollbook_core.tasks.layouts.chat import Attached, maybe_chat, read_messages, role_of
from rollbook_core.tasks.layouts.context import Context, Draft
from rollbook_core.tasks.layouts.record import Record
from rollbook_core.tasks.layouts.values import fill, structured
from rollbook_core.tasks.media import Folder
from rollbook_core.tasks.names import IMAGES, VIDEOS
from rollbook_core.tasks.rows import BadRowError, brief

Prompt = str | list[Message]
_FINAL_NUMBER = re.compile(r"\s*(-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?)\s*")


def general_draft(record: Record, key: str | None, context: Context) -> Draft:
    attached = Attached()
    origin, answer = _answer(record)
    source, prompt, reply = _prompt(record, attached, context, has_answer=answer is not None)
    if reply is None and "completion" in record.roles:
        reply = _completion(record)
        origin = origin or (None if reply is None else "completion")
    if answer is None:
        answer = record.get("label") if reply is None else reply
        origin = origin or (None if answer is None else "label" if reply is None else "last reply")
    elif reply is not None:
        record.fields["reference_completion"] = reply
    if "query_prompt" in record.roles or "system_prompt" in record.roles:
        prompt = _framed(prompt, record)
    if attached.images or "images" in record.roles:
        _attach(record, "images", IMAGES, attached.images, context.images)
    if attached.videos or "videos" in record.roles:
        _attach(record, "videos", VIDEOS, attached.videos, context.videos)
        record.fields.update(attached.crop)
    layout = f"prompt from {source}, " + (f"answer from {origin}" if origin else "no answer")
    return Draft(layout, key, prompt, answer, record.fields)


def _answer(record: Record) -> tuple[str | None, Any]:
    """Return where the answer is, and the answer.

    A column of another name stays too, as reward functions written for TRL ask for it by name.
    """
    if (name := record.name("answer")) is None:
        record.take("answer")
        verl = structured(record.get("reward_model"))
        if isinstance(verl, dict) and verl.get("ground_truth") is not None:
            return "reward_model.ground_truth (verl)", verl["ground_truth"]
        return None, None
    answer = record.fields.pop(name) if name == "answer" else record.fields[name]
    if name == "answers":  # a table holds the list as text
        answer = structured(answer)
    is_worked = isinstance(answer, str) and "####" in answer
    if is_worked and (final := _FINAL_NUMBER.fullmatch(answer.rpartition("####")[2])):
        record.fields.setdefault("solution", answer)
        return f"{name} after #### (GSM8K)", final[1].replace(",", "")
    return name, answer


def _prompt(
    record: Record, attached: Attached, context: Context, *, has_answer: bool
) -> tuple[str, Prompt, Any]:
    """Return where the prompt is, the prompt, and the reply that ends it if it is a chat."""
    name = record.name("prompt")
    if "messages" in record.roles and (chat_name := record.name("messages")):
        # Chat data sets often repeat the first question in a column of its own.
        chat = maybe_chat(record.fields[chat_name])
        replied = isinstance(chat, list) and bool(chat) and role_of(chat[-1]) == "assistant"
        if name is None or (replied and not has_answer):
            name = chat_name
    if name is None:
        if context.needs_prompt:
            raise _no_prompt(record)
        return "nowhere", "", None
    value = maybe_chat(record.fields.pop(name))
    if isinstance(value, str):
        if name == "instruction" and isinstance(extra := record.fields.get("input"), str):
            del record.fields["input"]  # Alpaca's second half of the question
            value = f"{value}\n\n{extra}" if extra.strip() else value
        return name, value, None
    if exchange := vlm_r1.read_exchange(value, has_images=bool(record.get("images"))):
        record.fields["question"] = exchange[0]
        if isinstance(exchange[1], str):  # to be imitated as the instruction asks
            record.fields.setdefault("reference_completion", f"<answer>{exchange[1]}</answer>")
        return f"{name} (VLM-R1)", f"{exchange[0]}\n{vlm_r1.INSTRUCTION}", exchange[1]
    messages = read_messages(value, attached)
    reply = _reply(messages.pop(), record) if messages[-1]["role"] == "assistant" else None
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise BadRowError("the chat has no message from the user")
    return name, messages, reply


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
    return _reply(messages[0], record)


def _reply(message: Message, record: Record) -> str | None:
    if message.keys() & {"tool_calls", "reasoning_content", "thinking", "weight"}:
        record.fields["reference_message"] = message
    if message.get("tool_calls"):
        return None  # it can be imitated, but it is no answer
    if not message["content"].strip():
        raise BadRowError("the last assistant message is empty")
    return str(message["content"])


def _framed(prompt: Prompt, record: Record) -> Prompt:
    template, system = record.take("query_prompt"), record.take("system_prompt")
    for name, text in (("query_prompt", template), ("system_prompt", system)):
        if text is not None and not isinstance(text, str):
            raise BadRowError(f"`{name}` is not text", brief(text))
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if template is not None:
        first = next(message for message in messages if message["role"] == "user")
        record.fields["question"] = first["content"]
        first["content"] = fill(template, first["content"])
    if system is not None and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages[0]["content"] if isinstance(prompt, str) else messages


def _attach(record: Record, role: str, column: str, in_parts: list[Any], folder: Folder) -> None:
    references: list[Any] = []
    while record.name(role) is not None:
        value = structured(record.take(role))
        references = references or (value if isinstance(value, list) else [value])
    record.take(role)
    if in_parts.count(None) > len(references):
        raise BadRowError(f"a message has a place for more {role} than the row has")
    listed = iter(references)
    ordered = [*(part or next(listed) for part in in_parts), *listed]
    if ordered:
        record.fields[column] = [folder.resolve(reference) for reference in ordered]


def _no_prompt(record: Record) -> BadRowError:
    if names := record.roles.get("prompt") or record.roles.get("messages"):
        return BadRowError("the prompt is empty", f"`{names[0]}` has no value")
    columns = ", ".join(record.fields)[:200] or "none"
    return BadRowError(
        "the row has no prompt",
        f"its columns are {columns}. Name one `prompt` or `question`, or set data.columns.prompt",
    )
