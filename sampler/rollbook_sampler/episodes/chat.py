"""The ids that a chat template puts around a model's replies.

A reply is never rendered: its ids are the sampled ones. So the template is asked only for what
comes before the first reply and between two, and it cannot drop or respell what the model wrote.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, get_args

import numpy as np

from rollbook_core.errors import ConfigError, DataError
from rollbook_core.records import Ids, Message
from rollbook_core.replies import after_reasoning
from rollbook_core.tokenizer import Tokenizer
from rollbook_sampler.calls import Call, FormatName, call_format

Schemas = Sequence[dict[str, Any]]

_MARK = "zq7Mark7qz"  # stands for a reply or a name while the template is being asked
_QUESTION = {"role": "user", "content": "?"}
_REPLY = {"role": "assistant", "content": _MARK}
_TRIAL_CALL = Call("call00001", "trial_tool", {"a": 1})
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": _MARK,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}},
    },
}


class Chat:
    def __init__(self, tokenizer: Tokenizer, parser: FormatName | None) -> None:
        if not tokenizer.has_chat_template:
            raise ConfigError("model.name: multi-turn rollouts need a model with a chat template.")
        self.tokenizer = tokenizer
        fitting = self._formats_of_the_template()
        self.calls = call_format(parser or next(iter(fitting), "qwen25"))
        # A template that lists tools also says how to call them, which must be what is parsed.
        self._writes_calls = bool(fitting) and parser in (None, *fitting)
        self._lists_tools = self._writes_calls and self._shows([_QUESTION], [_TRIAL_TOOL])
        self._has_system_role = self._shows([{"role": "system", "content": _MARK}, _QUESTION])
        result = {"role": "tool", "tool_call_id": "call00001", "name": "a", "content": _MARK}
        self._has_tool_role = self._shows([_QUESTION, _REPLY | {"content": "."}, result])
        self._opens_reasoning = self._after_reply([]).rstrip().endswith("<think>")

    def opening(self, messages: list[Message], tools: Schemas) -> Ids:
        """Return the ids up to the first reply."""
        quoted = [self.quoted(each) if each["role"] == "tool" else each for each in messages]
        messages, tools = self._as_the_template_can(quoted), self.quoted(list(tools))
        if tools and not self._lists_tools:
            messages, tools = self._instructed(messages, self.calls.instructions(tools)), []
        text = self.tokenizer.render(messages, add_generation_prompt=True, tools=tools or None)
        return self.tokenizer.encode_rendered(text)

    def between(self, reply: Ids, messages: list[Message]) -> Ids:
        """Return the ids from the end of a reply, through these messages, to the next reply."""
        ids, closing = self._bridge(messages)
        is_closed = len(self.tokenizer.without_eos(reply)) < len(reply)
        return ids[closing:] if is_closed else ids

    def said(self, reply: str) -> str:
        """Return what follows a reply's reasoning: nothing, if that never ended."""
        text = after_reasoning(reply)
        is_open = text.lstrip().startswith("<think>") or (self._opens_reasoning and text == reply)
        return "" if is_open else text

    def written_reply(self, message: Message, responses: list[Message]) -> Ids:
        """Return the ids that the model should sample to say this, through its EOS."""
        if calls := calls_of(message):
            message = message | {"tool_calls": [_as_tool_call(call) for call in calls]}
        reply = self.tokenizer.encode_reply([_QUESTION, *self._as_the_template_can([message])])
        if not responses:
            return reply
        # Some templates close a turn with another token when more is to come.
        ids, closing = self._bridge(responses)
        return np.append(reply[:-1], ids[closing - 1]) if closing else reply

    def quoted(self, value: Any) -> Any:
        """Return text from outside, or JSON holding some, in which no control token is found."""
        return _map_text(value, self.tokenizer.quote)

    def _bridge(self, messages: list[Message]) -> tuple[Ids, int]:
        """Return the ids after a reply's text, and how many of them only close that reply."""
        text = self._after_reply(self._as_the_template_can(self.quoted(messages)))
        ids = self.tokenizer.encode_rendered(text, continues=True)
        ends = (i for i, token in enumerate(ids[:2], 1) if token in self.tokenizer.eos_token_ids)
        return ids, next(ends, 0)

    def _after_reply(self, messages: list[Message]) -> str:
        text = self.tokenizer.render([_QUESTION, _REPLY, *messages], add_generation_prompt=True)
        _, found, after = text.partition(_MARK)
        if not found:
            raise ConfigError("model.name: its chat template leaves out earlier replies.")
        return after

    def _as_the_template_can(self, messages: list[Message]) -> list[Message]:
        """Spell calls and their results as plain text where the template has no way to."""
        plain: list[Message] = []
        for before, message in zip([None, *messages], messages, strict=False):
            if message["role"] == "tool" and not self._has_tool_role:
                text = f"<tool_response>\n{message['content']}\n</tool_response>"
                if before and before["role"] == "tool":  # many templates insist on alternation
                    text = f"{plain.pop()['content']}\n{text}"
                message = {"role": "user", "content": text}
            elif message.get("tool_calls") and not self._writes_calls:
                texts = filter(None, [message["content"], self.calls.render(calls_of(message))])
                message = message | {"content": "\n".join(texts)}
                del message["tool_calls"]
            plain.append(message)
        return plain

    def _instructed(self, messages: list[Message], instructions: str) -> list[Message]:
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}".strip()}, *rest]
        if self._has_system_role:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]

    def _shows(self, messages: list[Message], tools: Schemas | None = None) -> bool:
        with suppress(DataError):
            return _MARK in self.tokenizer.render(messages, add_generation_prompt=True, tools=tools)
        return False

    def _formats_of_the_template(self) -> list[FormatName]:
        """Return the formats that read a call as the template writes it."""
        reply = {"role": "assistant", "content": "", "tool_calls": [_as_tool_call(_TRIAL_CALL)]}
        try:
            ids = self.tokenizer.encode_reply([_QUESTION, reply])
        except DataError:
            return []
        text = self.tokenizer.decode(ids[:-1], keep_special=True)
        wanted = [(_TRIAL_CALL.name, _TRIAL_CALL.arguments)]
        return [
            name
            for name in get_args(FormatName)
            if [(call.name, call.arguments) for call in call_format(name).parse(text)] == wanted
        ]


def calls_of(message: Message) -> list[Call]:
    """Return the calls of an assistant's message in OpenAI's layout."""
    try:
        functions = [(c.get("id"), c.get("function", c)) for c in message.get("tool_calls") or ()]
        return [Call(i, str(f["name"]), _as_object(f.get("arguments"))) for i, f in functions]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise DataError(
            "each of `tool_calls` needs a `name`, and `arguments` as an object"
        ) from None


def _as_object(arguments: Any) -> dict[str, Any]:
    return dict(json.loads(arguments) if isinstance(arguments, str) else arguments or {})


def _as_tool_call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id or _TRIAL_CALL.id, "type": "function", "function": function}


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_text(key, change): _map_text(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_text(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
