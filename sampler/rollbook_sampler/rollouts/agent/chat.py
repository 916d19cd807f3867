"""The ids that a chat template puts around a model's replies.

A reply is never rendered again: its ids are the sampled ones. Rendering the whole conversation each
turn could drop earlier reasoning or split a word into other tokens, and the learner would then
train on ids that the model never drew.

So the template is asked only for the opening, before the first reply, and for the bridge between
one reply and the next. To get a bridge, it renders a short conversation in which a dummy reply
holds a mark, and what follows the mark is encoded.

Templates differ in what they can show: tools, calls, results, a system message. `Chat` finds out by
rendering probes, and writes as plain text whatever the template would leave out.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from itertools import product, takewhile
from typing import Self, TypeVar

import numpy as np

from rollbook_core.errors import ConfigError, DataError
from rollbook_core.models.chat_template import (
    QUESTION,
    SENTINEL,
    SENTINEL_REPLY,
    after_leading_reasoning,
)
from rollbook_core.models.control_tokens import TOKEN_BREAK
from rollbook_core.models.replies import after_reasoning
from rollbook_core.models.tokenizer import Prompt, Tokenizer
from rollbook_core.models.vision.media_tags import readable
from rollbook_core.parsing import load_json
from rollbook_core.types import Ids, Message, Schemas
from rollbook_sampler.tool_parsers import DEFAULT_FORMAT, FORMATS, Call, FormatName, call_format

T = TypeVar("T")

_PROBE_CALL = Call("call00001", "trial_tool", {"a": 1})
_PROBE_RESULT = {
    "role": "tool",
    "tool_call_id": "call00001",
    "name": "trial_tool",
    "content": SENTINEL,
}
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": SENTINEL,
        "description": "A tool.",
        "parameters": {"type": "object", "properties": {}},
    },
}


class Chat:
    def __init__(self, tokenizer: Tokenizer, parser: FormatName | None) -> None:
        if tokenizer.template is None:
            raise ConfigError("model.name: multi-turn rollouts need a model with a chat template.")
        self.tokenizer, self._template = tokenizer, tokenizer.template
        fitting = self._detect_formats()
        called = [QUESTION, _calling([replace(_PROBE_CALL, name=SENTINEL)]), QUESTION]
        knows_tools = self._shows([QUESTION], [_PROBE_TOOL])
        # The template has tools and calls of its own, in a format that Rollbook cannot parse.
        self.has_unread_format = knows_tools and not fitting and self._shows(called)
        own = fitting or ([] if self.has_unread_format else self._formats_with_known_marker())
        self.own_format: FormatName | None = next(iter(own), None)
        # None if neither the model nor the config gives one.
        self.format = parser or self.own_format
        self.calls = call_format(self.format or DEFAULT_FORMAT)
        # A template that lists tools also says how to call them, which must be what is parsed.
        self._writes_calls = self.format in fitting and self._opens_each_call()
        self._lists_tools = knows_tools and self.format in own
        self._has_system_role = self._shows([{"role": "system", "content": SENTINEL}, QUESTION])
        if not self._shows([QUESTION, SENTINEL_REPLY, QUESTION]):
            raise ConfigError("model.name: its chat template leaves out earlier replies.")
        self._results_follow_calls = self._shows_results_after_calls()
        plain = [QUESTION, SENTINEL_REPLY | {"content": "."}, _PROBE_RESULT]
        self._has_tool_role = self._results_follow_calls or self._shows(plain)

    def with_kwargs(self, kwargs: Mapping[str, object] | None) -> Self:
        """Return the chat of one task or request, whose template also gets these variables."""
        other = copy(self)
        other.tokenizer = self.tokenizer.with_kwargs(kwargs)
        other._template = other.tokenizer.template or self._template
        return other

    @property
    def why_no_calls(self) -> str:
        """What to do about an unread format."""
        return (
            "chat template writes tool calls in a format that Rollbook cannot read. To teach the "
            f"model another, set sampler.tool_call_parser, such as to {DEFAULT_FORMAT}"
        )

    def opening(self, messages: list[Message], tools: Schemas, prefill: str = "") -> Prompt:
        """Return the prompt of the first reply."""
        return self.tokenizer.prompt_of_quoted(*self._for_the_template(messages, tools), prefill)

    def without_reasoning(self, reply: str) -> str:
        """Return what follows a reply's reasoning: nothing, if that never ended."""
        return after_reasoning(after_leading_reasoning(reply))

    def read_calls(self, reply: str, tools: Schemas) -> list[Call]:
        """Return the calls outside a reply's reasoning. The text has its special tokens."""
        if (channels := self.tokenizer.channels) and self.format != self.own_format:
            reply = channels.to_tags(reply)  # another model's format knows nothing of channels
        return self.calls.parse(self.without_reasoning(reply), tools)

    def unsampled_reply(self, text: str) -> Ids:
        """Return the ids of text that stands in for a reply, such as a summary."""
        tokenizer = self.tokenizer
        header = tokenizer.channels.begin_answer if tokenizer.channels else ""
        return tokenizer.encode_rendered(header + self.quoted(text), after="\n")

    def quoted(self, value: T) -> T:
        """Return a tool's or an environment's text, in which no token of markup is found."""
        quoted: T = self.tokenizer.controls.quote(value, "tool")
        return quoted

    def through_responses(
        self,
        reply: Ids,
        responses: list[Message],
        earlier: Sequence[Message] = (),
        tools: Schemas = (),
        prefill: str = "",
    ) -> Prompt:
        """Return the ids from the start of a reply, through these messages, to the next reply."""
        bridge = self._bridge(earlier, tools, responses, prefill)
        return Prompt(np.concatenate(self._joined(reply, bridge.ids)), bridge.lead)

    def _joined(self, reply: Ids, bridge: Ids) -> tuple[Ids, Ids]:
        """Return what stays of each, so that the turn is closed once."""
        closing, tokenizer = self._closing_length(bridge), self.tokenizer
        if len(tokenizer.without_eos(reply)) == len(reply):
            return reply, bridge
        # Some templates end only a chat's last turn with this token, so the model has never read
        # it. gpt-oss's writes `<|end|>` for an earlier `<|return|>`.
        is_final = reply[-1] == tokenizer.controls.turn_end
        if not closing:
            end = tokenizer.channels.end_message if tokenizer.channels else None
            if not (end and tokenizer.token_id(end) in bridge[:1].tolist()):
                return reply, bridge
            closing = 1
        else:
            stops = {int(reply[-1]), int(bridge[closing - 1])}
            # The template's stop token follows one that it would never end a reply with.
            if len(stops) > 1 and not stops <= tokenizer.controls.closer_ids:
                return reply, bridge[closing - 1 :]
        return (reply[:-1], bridge[closing - 1 :]) if is_final else (reply, bridge[closing:])

    def written_reply(
        self,
        message: Message,
        responses: list[Message],
        earlier: Sequence[Message] = (),
        tools: Schemas = (),
        prefill: str = "",
    ) -> Ids:
        """Return the ids that the model should sample to say this, through its stop token."""
        said = self._adapted_to_template([message])
        try:
            before, listed = self._outline(earlier, tools)
            reply = self.tokenizer.encode_reply([*before, *said], listed, prefill)
        except DataError:
            reply = self.tokenizer.encode_reply([QUESTION, *said], (), prefill)
        self._refuse_unread_calls(calls_of(message), reply)
        if not responses:
            return reply
        # Some templates close a turn with another token when more is to come.
        ids = self._bridge(earlier, tools, responses, "").ids
        return np.append(reply[:-1], ids[end - 1]) if (end := self._closing_length(ids)) else reply

    def _refuse_unread_calls(self, calls: Sequence[Call], reply: Ids) -> None:
        """Some templates do not escape a string, and so would teach a malformed or other call."""
        text = self.tokenizer.decode(self.tokenizer.without_eos(reply), keep_special=True)
        read = [call for call in self.calls.parse(text) if not call.error]
        for call in calls:
            if (found := next((each for each in read if _is_read_as(call, each)), None)) is None:
                raise DataError(
                    f"the call of `{call.name}` cannot be read back once it is written in the "
                    "model's format. Its arguments may hold that format's quotes, escapes or tags"
                )
            read.remove(found)

    def _bridge(
        self, earlier: Sequence[Message], tools: Schemas, responses: list[Message], prefill: str
    ) -> Prompt:
        """Return what the template writes after a reply's text and calls."""
        before, listed = self._outline(earlier, tools)
        after = self._adapted_to_template(responses)
        if any(each["role"] == "user" for each in after):
            listed = ()  # Mistral would move them to this message, and so show them twice
        prefill = self.tokenizer.controls.quote(prefill, "assistant")
        # A template may refuse what a model did: two calls at once, or two replies in a row.
        choices = product((before, [QUESTION]), self._dummy_replies(after, SENTINEL))
        *preferred, simplest = ([*opening, reply] for opening, reply in choices)
        for marked in preferred:
            with suppress(DataError):
                return self._after_mark(marked, after, listed, prefill)
        return self._after_mark(simplest, after, listed, prefill)

    def _after_mark(
        self, marked: list[Message], after: list[Message], tools: Schemas = (), prefill: str = ""
    ) -> Prompt:
        text, lead = self._template.prompt([*marked, *after], tools, prefill)
        _, found, rest = text.rpartition(SENTINEL)
        if not found:
            raise DataError("the model's chat template leaves out earlier replies")
        if any(each["role"] == "system" for each in after):
            self._template.refuse_omissions([*marked, *after], (), text)
        ids = self.tokenizer.encode_rendered(rest, after="\n")
        if marked[-1].get("tool_calls"):  # the model has written the rest of its last call
            ids = ids[np.isin(ids, self.tokenizer.eos_token_ids).argmax() :]
        return Prompt(ids, lead.replace(TOKEN_BREAK, ""))

    def _closing_length(self, bridge: Ids) -> int:
        """Count the ids with which a bridge closes the reply, through its stop token."""
        tokenizer = self.tokenizer
        for place, token in enumerate(bridge[:4].tolist()):
            if token in tokenizer.eos_token_ids:
                return place + 1
            if token in tokenizer.controls.hidden_ids:
                continue
            if token < 0 or tokenizer.decode(bridge[place : place + 1], keep_special=True).strip():
                break
        return 0

    def _outline(self, earlier: Sequence[Message], tools: Schemas) -> tuple[list[Message], Schemas]:
        """Return the conversation so far without its bulk.

        What a template writes next can depend on a switch in the prompt, or on a count of turns.
        """
        brief = list(map(_shortened, earlier))
        outline, tools = self._for_the_template(brief or [QUESTION], tools)
        for place, message in enumerate(outline):
            if message["role"] == "assistant":
                outline[place] = self._dummy_replies(outline[place + 1 :], ".")[0]
        return outline, tools

    def _dummy_replies(self, responses: Sequence[Message], text: str) -> list[Message]:
        """Return replies that these messages could answer, the most like the real one first."""
        plain = {"role": "assistant", "content": text}
        results = list(takewhile(lambda each: each["role"] == "tool", responses))
        if not (results and self._results_follow_calls):
            return [plain]
        calls = [Call(r.get("tool_call_id"), r.get("name", ""), {"a": text}) for r in results]
        return [_calling(calls), _calling(calls[-1:]), plain]

    def _for_the_template(
        self, messages: list[Message], tools: Schemas
    ) -> tuple[list[Message], Schemas]:
        messages = self._adapted_to_template(messages)
        tools = self.tokenizer.controls.quote(tools, "user")
        if tools and self.has_unread_format and self.format is None:
            raise DataError(f"the model's {self.why_no_calls}")
        if tools and not self._lists_tools:
            return self.with_instructions(messages, self.calls.instructions(tools)), ()
        return messages, tools

    def _adapted_to_template(self, messages: list[Message]) -> list[Message]:
        """Quote messages, and spell calls and results as text where the template has no way to."""
        plain: list[Message] = []
        quoted = self.tokenizer.quoted(messages)
        for before, message in zip([None, *quoted], quoted, strict=False):
            if message["role"] == "tool" and not self._has_tool_role:
                text = f"<tool_response>\n{message['content']}\n</tool_response>"
                if before and before["role"] == "tool":  # many templates insist on alternation
                    text = f"{plain.pop()['content']}\n{text}"
                message = {"role": "user", "content": text}
            elif (calls := calls_of(message)) and self._writes_calls:
                message = message | {"tool_calls": list(map(_as_tool_call, calls))}
            elif calls:
                texts = filter(None, [message["content"], self.calls.render(calls)])
                message = message | {"content": "\n".join(texts)}
                del message["tool_calls"]
            plain.append(message)
        return plain

    def with_instructions(self, messages: list[Message], instructions: str) -> list[Message]:
        """Add text to the system message, or where the template has none to the first."""
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}".strip()}, *rest]
        if self._has_system_role:
            return [{"role": "system", "content": instructions}, *messages]
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]

    def _shows(self, messages: list[Message], tools: Schemas = ()) -> bool:
        """Whether the mark that these hold survives rendering."""
        with suppress(DataError):
            return SENTINEL in self._template.render(messages, tools)
        return False

    def _shows_results_after_calls(self) -> bool:
        """Whether a stop token comes between a call and its result, where a bridge can begin."""
        asked = [QUESTION, _calling([replace(_PROBE_CALL, arguments={"a": SENTINEL})])]
        try:
            _, found, rest = self._template.render([*asked, _PROBE_RESULT]).partition(SENTINEL)
        except DataError:
            return False
        gap, shown, _ = rest.partition(SENTINEL)
        stops = np.intersect1d(self.tokenizer.encode_rendered(gap), self.tokenizer.eos_token_ids)
        # A model that is asked for another format than its own ends a call like any reply.
        can_end = self._writes_calls or self.tokenizer.controls.turn_end in stops
        return bool(found and shown and len(stops) and can_end)

    def _opens_each_call(self) -> bool:
        """DeepSeek R1's template writes the token that opens calls only for a chat's first."""
        one_round = [_calling([_PROBE_CALL]), _PROBE_RESULT]
        with suppress(DataError):
            none, one, two = (self._template.render([QUESTION, *one_round * n]) for n in range(3))
            return all(
                two.count(marker) > one.count(marker)
                for marker in self.calls.markers[:1]
                if one.count(marker) > none.count(marker)
            )
        return True

    def _detect_formats(self) -> list[FormatName]:
        """Return the formats that read a call as the template writes it."""
        try:
            ids = self.tokenizer.encode_reply([QUESTION, _calling([_PROBE_CALL])])
        except DataError:
            return []
        text = self.tokenizer.decode(ids[:-1], keep_special=True)
        wanted = [(_PROBE_CALL.name, _PROBE_CALL.arguments)]
        fitting = [
            name
            for name, each in FORMATS.items()
            if [(call.name, call.arguments) for call in each.parse(text)] == wanted
        ]
        # `pythonic` reads LFM2's calls too, but knows nothing of their markers.
        return sorted(fitting, key=lambda n: not any(m in text for m in FORMATS[n].markers[:1]))

    def _formats_with_known_marker(self) -> list[FormatName]:
        """Some templates write no calls, though they or the vocabulary hold what opens one."""
        markers = {name: each.markers[0] for name, each in FORMATS.items() if each.markers}
        # The template counts first, as a distilled model has the vocabulary of another family.
        known = [name for name, marker in markers.items() if marker in self._template.source]
        is_token = self.tokenizer.controls.is_markup
        return (known or [name for name, marker in markers.items() if is_token(marker)])[:1]


def calls_of(message: Message) -> list[Call]:
    """Return the calls of an assistant's message in OpenAI's layout."""
    try:
        functions = [(c.get("id"), c.get("function", c)) for c in message.get("tool_calls") or ()]
        return [Call(i, str(f["name"]), _as_object(f.get("arguments"))) for i, f in functions]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(
            "each of `tool_calls` needs a `name`, and `arguments` as an object"
        ) from None


def _is_read_as(written: Call, read: Call) -> bool:
    """Only strings are compared, as without its schema a value may be read as another type."""
    pairs = ((value, read.arguments.get(key)) for key, value in written.arguments.items())
    return written.name == read.name and all(
        ours.strip() == theirs.strip()
        for ours, theirs in pairs
        if isinstance(ours, str) and isinstance(theirs, str)
    )


def _shortened(message: Message) -> Message:
    if message["role"] == "assistant":
        return {"role": "assistant", "content": "."}
    return message | {"content": "." if message["role"] == "tool" else readable(message["content"])}


def _as_object(arguments: str | Mapping[str, object] | None) -> dict[str, object]:
    if isinstance(arguments, str):
        return dict(load_json(arguments, allow_duplicate_keys=True))
    return dict(arguments or {})


def _as_tool_call(call: Call) -> dict[str, object]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id or _PROBE_CALL.id, "type": "function", "function": function}


def _calling(calls: Sequence[Call]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(map(_as_tool_call, calls))}
