"""The parts of a task and its messages that a chat template is given."""

import json
from contextlib import suppress
from typing import Any

from rollbook_core.data.rows import BadRowError
from rollbook_core.data.schemas.options import tool_schemas
from rollbook_core.data.schemas.values import truth
from rollbook_core.errors import DataError
from rollbook_core.parsing import load_json
from rollbook_core.types import REASONING_FIELDS, Message, Schemas, Task


def tools_of(task: Task) -> Schemas:
    """Return the row's `tools` column, in OpenAI's layout."""
    try:
        return tool_schemas(task.columns.get("tools"))
    except BadRowError as error:
        raise DataError(str(error)) from None


def kwargs_of(task: Task) -> dict[str, Any]:
    return task.columns.get("chat_template_kwargs") or {}


def reasoning_of(message: Message) -> str:
    return next((str(message[key]) for key in REASONING_FIELDS if message.get(key)), "").strip()


def split_prefill(messages: list[Message]) -> tuple[list[Message], str]:
    """Take off a last message that is the assistant's, and return the words to be continued.

    One that makes calls, or has a weight to be trained with, is a whole turn and stays.
    """
    *before, last = messages
    if last["role"] != "assistant" or last.get("tool_calls") or truth(last.get("weight")):
        return messages, ""
    if not before:
        raise DataError("the prompt has nothing but an assistant's message")
    if not (reasoning := reasoning_of(last)):
        return before, last["content"]
    answer = f"\n</think>\n\n{last['content']}" if last["content"] else ""
    return before, f"<think>\n{reasoning}{answer}"


def with_object_arguments(message: Message) -> Message:
    """Templates take a call as OpenAI lays it out, but its arguments as an object, not as text."""
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    return message | {"tool_calls": list(map(_with_parsed_arguments, calls))}


def with_text_arguments(message: Message) -> Message:
    """Undo `with_object_arguments`, for the few templates that want the text."""
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    return message | {"tool_calls": list(map(_with_json_text, calls))}


def _with_json_text(call: Any) -> Any:
    match call:
        case {"function": {"arguments": dict(arguments)} as function}:
            text = json.dumps(arguments, ensure_ascii=False)
            return call | {"function": function | {"arguments": text}}
    return call


def _with_parsed_arguments(call: object) -> object:
    if not (isinstance(call, dict) and isinstance(function := call.get("function", call), dict)):
        return call
    if isinstance(arguments := function.get("arguments"), str):
        with suppress(ValueError):
            function = function | {"arguments": load_json(arguments, allow_duplicate_keys=True)}
    rest = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    inner = {key: value for key, value in function.items() if key not in ("id", "type")}
    return {"type": "function"} | rest | {"function": inner}


def check_has_reply(task: Task) -> None:
    if task.reply_message.get("tool_calls"):
        return
    if not isinstance(task.reply, str | int | float) or task.reply == "":
        raise DataError(
            f"{task.where}: there is no reply to imitate. End `messages` with the assistant's, "
            "or give an `answer`."
        )
