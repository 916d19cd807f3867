"""What a model's chat template writes around messages, as text.

Templates are Jinja programs, and declare nothing. So whatever Rollbook needs to know of one, it
learns by rendering a conversation in which a random string, `SENTINEL`, stands for the part in
question, and reading what surrounds the sentinel. In the same way it finds a part that a template
drops: changing that part leaves the output as it was. All text that comes here is already quoted
(see control_tokens.py).
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from os.path import commonprefix

from jinja2 import Environment, TemplateError
from transformers import PreTrainedTokenizerBase

from rollbook_core.errors import DataError, first_line
from rollbook_core.models.channels import Channels, channels_of
from rollbook_core.models.conversations import reasoning_of, with_text_arguments
from rollbook_core.models.replies import REASONING_TAGS
from rollbook_core.models.vision.media_tags import MEDIA_TAG
from rollbook_core.models.vision.placeholders import PlaceholderExpander
from rollbook_core.types import REASONING_FIELDS, Message, Schemas

SENTINEL = f"mark{secrets.token_hex(12)}"
QUESTION: Message = {"role": "user", "content": "?"}
SENTINEL_REPLY: Message = {"role": "assistant", "content": SENTINEL}
_OPENING = "|".join(map(re.escape, REASONING_TAGS))
_CLOSING = "|".join(map(re.escape, REASONING_TAGS.values()))
REASONING_TAG = re.compile(f"{_OPENING}|({_CLOSING})")  # the group marks a closing tag


@dataclass(frozen=True)
class ChatTemplate:
    inner: PreTrainedTokenizerBase
    expander: PlaceholderExpander | None = None  # for a model that is shown pictures
    kwargs: Mapping[str, object] = field(default_factory=dict)
    takes_parts: bool = False  # it reads a message's content only as a list of parts

    @classmethod
    def of(
        cls, inner: PreTrainedTokenizerBase, expander: PlaceholderExpander | None
    ) -> "ChatTemplate":
        forms = (cls(inner, expander), cls(inner, expander, takes_parts=True))
        for form in forms:
            with suppress(DataError):
                if SENTINEL in form.render([QUESTION | {"content": SENTINEL}]):
                    return form
        return forms[0]

    @property
    def source(self) -> str:
        """The template's text, or that of all of them if the model has several."""
        source = self.inner.chat_template
        return "\n".join(source.values()) if isinstance(source, dict) else str(source)

    @cached_property
    def channels(self) -> Channels | None:
        return channels_of(self.source)

    @cached_property
    def reasoning_tag(self) -> str | None:
        """The tag that opens reasoning, if the template knows of one."""
        pairs = REASONING_TAGS.items()
        return next((tag for tag, end in pairs if tag in self.source or end in self.source), None)

    @property
    def names(self) -> set[str]:
        """The names in the template's code, among which are the variables that it reads."""
        tokens = [(kind, text) for _, kind, text in Environment().lex(self.source)]
        return {
            text for (_, last), (kind, text) in pairwise(tokens) if kind == "name" and last != "."
        }

    def render(
        self,
        messages: list[Message],
        tools: Schemas = (),
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        given = self.expander.for_template(messages) if self.expander else messages
        if self.takes_parts:
            given = list(map(_with_parts, given))
        try:
            text = self.inner.apply_chat_template(
                given,
                tools=list(tools) or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **self.kwargs,
            )
        except (TemplateError, AttributeError, LookupError, TypeError, ValueError) as error:
            # DeepSeek's templates add a call's arguments to a string.
            as_text = list(map(with_text_arguments, messages))
            if isinstance(error, TypeError) and as_text != messages:
                return self.render(
                    as_text,
                    tools,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                )
            raise DataError(f"the model's chat template refuses it: {first_line(error)}") from error
        return self.expander.with_media_tags(str(text), messages) if self.expander else str(text)

    def prompt(self, messages: list[Message], tools: Schemas, prefill: str) -> tuple[str, str]:
        """Return the text after which the model goes on, and how much of the reply that holds."""
        text = self.render(messages, tools)
        opened = self._opened(text, messages, tools)
        if not prefill:
            return text, opened
        if self.channels and prefill.lstrip().startswith("<think>"):
            reasoning, closed, answer = prefill.partition("<think>")[2].partition("</think>")
            begun = self.channels.write(reasoning.lstrip(), answer.lstrip() if closed else None)
            begun = _without_opening(opened, begun)
            return text + begun, opened + begun
        if continued := self._continued(messages, tools, prefill):
            return continued
        rest = _after_opened(opened, self.channels.write("", prefill) if self.channels else prefill)
        return text + rest, opened + rest

    def reply(self, messages: list[Message], tools: Schemas, prompt: str, opened: str) -> str:
        """Return what a model writes after `prompt` for the last message, and what ends it."""
        *before, message = messages
        message = self._with_own_reasoning(message)
        try:
            whole = self.render([*before, message], tools, add_generation_prompt=False)
        except DataError:
            if not (message.get("tool_calls") and reasoning_of(message) and message["content"]):
                raise
            # gpt-oss takes the words before a call for reasoning, and refuses to be given both.
            joined = f"{reasoning_of(message)}\n\n{message['content']}"
            message = _without_reasoning(message) | {"content": joined}
            whole = self.render([*before, message], tools, add_generation_prompt=False)
        self._refuse_lost_calls([*before, message], tools, add_generation_prompt=False)
        reasoning, content = reasoning_of(message), message["content"]
        if reasoning and (tag := _tag_at_end(prompt)) and tag[1]:
            raise DataError(
                "a reply has reasoning, but the model's chat template has turned that off. Turn "
                "it on in data.chat_template_kwargs, as by enable_thinking: true, or remove it"
            )
        words = [reasoning, *REASONING_TAG.split(content)[::2]]
        written = _after_prompt(whole, prompt, opened)
        if written is not None and all(each.strip() in written for each in words):
            return written
        # The template writes an earlier turn differently from a new one, or drops its reasoning.
        if self.channels:
            content = self.channels.write(reasoning, content)
        elif reasoning:
            opening = self.reasoning_tag or "<think>"
            content = f"{opening}\n{reasoning}\n{REASONING_TAGS[opening]}\n\n{content}"
        if (after := self.after_reply([*before, _without_reasoning(message)], tools)) is None:
            if content.strip():
                beside = " beside its `tool_calls`" if message.get("tool_calls") else ""
                raise DataError(f"the model's chat template leaves out a reply's text{beside}")
            after = whole[len(commonprefix([prompt, whole])) :]  # noqa: RUF071
        return _after_opened(opened, content) + (after if content else after.lstrip())

    def after_reply(self, messages: list[Message], tools: Schemas) -> str | None:
        """Return what follows the last message's text: its calls, and the end of its turn."""

        def around(reply: Message) -> tuple[str, str, str]:
            marked = [*messages[:-1], reply | {"content": SENTINEL}]
            return self.render(marked, tools, add_generation_prompt=False).rpartition(SENTINEL)

        before, found, after = around(messages[-1])
        if found and messages[-1].get("tool_calls"):
            # Gemma 4 writes the calls first.
            header = around(SENTINEL_REPLY)[0]
            after = before.removeprefix(header) + after if before.startswith(header) else after
        return after if found else None

    def refuse_omissions(self, messages: list[Message], tools: Schemas, text: str) -> None:
        """Raise DataError if part of a conversation has no effect on the prompt made of it."""
        plain = None
        perturbed = [(self, *change) for change in _perturbations(messages, tools, text)]
        if self.kwargs.get("documents"):
            others = {name: value for name, value in self.kwargs.items() if name != "documents"}
            perturbed.append((replace(self, kwargs=others), "the `documents`", messages, tools))
        for template, part, changed, changed_tools in perturbed:
            plain = plain or self.render(messages, tools)
            try:
                is_omitted = template.render(changed, changed_tools) == plain
            except DataError:  # so the template does look at it
                is_omitted = False
            if is_omitted:
                raise DataError(f"the model's chat template leaves out {part}")
        self._refuse_lost_calls(messages, tools, add_generation_prompt=True)

    def _refuse_lost_calls(
        self, messages: list[Message], tools: Schemas, *, add_generation_prompt: bool
    ) -> None:
        """gpt-oss's template writes a reply's first call, and silently drops the others."""
        render = partial(self.render, tools=tools, add_generation_prompt=add_generation_prompt)
        firsts = [
            each | {"tool_calls": calls[:1]}
            if isinstance(calls := each.get("tool_calls"), list)
            else each
            for each in messages
        ]
        is_lost = False
        with suppress(DataError):  # so the template does look at them
            is_lost = firsts != messages and render(firsts) == render(messages)
        if is_lost:
            raise DataError("the model's chat template leaves out all but a reply's first call")

    def _with_own_reasoning(self, message: Message) -> Message:
        """Put a reply's reasoning wherever the template may look for it."""
        reasoning, content = reasoning_of(message), message["content"]
        if self.channels and not reasoning and content.lstrip().startswith("<think>"):
            thought, closed, answer = content.partition("<think>")[2].partition("</think>")
            if closed:
                reasoning, content = thought.strip(), answer.lstrip()
        fields = dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
        return _without_reasoning(message) | fields | {"content": content}

    def _opened(self, text: str, messages: list[Message], tools: Schemas) -> str:
        """Return the reasoning block that the template has begun for the reply, if any."""
        if opened := opened_at_end(text):
            return opened
        tags = list(REASONING_TAG.finditer(text))
        if not tags or tags[-1][1]:
            return ""
        history = self.render(messages, tools, add_generation_prompt=False)
        is_the_templates = tags[-1].start() >= len(history) and text.startswith(history)
        return text[tags[-1].start() :] if is_the_templates else ""

    def _continued(
        self, messages: list[Message], tools: Schemas, prefill: str
    ) -> tuple[str, str] | None:
        """Let the template write the prefill, unless it would rewrite or drop its reasoning."""
        whole = [*messages, {"role": "assistant", "content": prefill}]
        try:
            text = self.render(
                whole, tools, add_generation_prompt=False, continue_final_message=True
            )
        except DataError:
            return None
        forms = (prefill, prefill.lstrip(), prefill.rstrip(), prefill.strip())
        if (shown := next(filter(text.endswith, forms), None)) is None:
            return None
        head = text.removesuffix(shown)
        # Some put an empty reasoning block before any text, also one that opens its own.
        if _tag_at_end(head) and REASONING_TAG.match(prefill.lstrip()):
            return None
        return text, opened_at_end(head) + shown


def opened_at_end(text: str) -> str:
    """Return the opening tag with which text ends, and the space after it."""
    if text.rstrip().endswith("<answer>"):
        return text[text.rindex("<answer>") :]
    tag = _tag_at_end(text)
    return text[tag.start() :] if tag and not tag[1] else ""


def after_leading_reasoning(reply: str) -> str:
    """Return what follows the block with which a reply opens: nothing, if that never ends."""
    if not (tag := REASONING_TAG.match(reply.lstrip())) or tag[1]:
        return reply
    _, closed, rest = reply.partition(REASONING_TAGS[tag[0]])
    return rest if closed else ""


def _tag_at_end(text: str) -> re.Match[str] | None:
    end = len(text.rstrip())
    tags = REASONING_TAG.finditer(text, max(0, end - 64))
    return next((tag for tag in tags if tag.end() == end), None)


def _with_parts(message: Message) -> Message:
    if not isinstance(content := message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": content}]}


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_FIELDS}


def _after_prompt(whole: str, prompt: str, opened: str) -> str | None:
    """Return the last reply of a conversation, if the template writes it as it would be sampled."""
    if whole.startswith(prompt):
        return _without_opening(opened, whole.removeprefix(prompt))
    # Some write a reply that has no reasoning without the opening tag, or the space after it.
    if opened and whole.startswith(head := prompt.removesuffix(opened)):
        reply = _without_opening(opened, whole.removeprefix(head))
        if (tag := REASONING_TAG.match(reply)) and tag[1]:
            return reply
    return None


def _without_opening(opened: str, text: str) -> str:
    """Return text without the tag that the prompt has already written."""
    tag = re.match(f"{_OPENING}|<answer>", opened)
    if tag and text.lstrip().startswith(tag[0]):
        return text.lstrip().removeprefix(tag[0]).lstrip()
    return text


def _after_opened(opened: str, content: str) -> str:
    """Return what a model writes for `content`, once the prompt has opened its reasoning."""
    tag = REASONING_TAG.match(opened)
    if tag and not REASONING_TAG.search(content):
        return f"{REASONING_TAGS[tag[0]]}\n\n{content}"
    return _without_opening(opened, content)


def _perturbations(
    messages: list[Message], tools: Schemas, text: str
) -> Iterator[tuple[str, list[Message], Schemas]]:
    """Yield each part that `text` may lack, and the conversation with that part changed."""
    if tools:
        yield "the `tools`", messages, ()
    if any(each.get("tool_calls") for each in messages):
        bare = [{k: v for k, v in each.items() if k != "tool_calls"} for each in messages]
        yield "`tool_calls`", bare, tools
    roles = [each["role"] for each in messages]
    for index, message in enumerate(messages):
        content = MEDIA_TAG.sub("", message["content"]).strip()
        # Earlier reasoning is dropped by design. A short text may be in the prompt by chance.
        is_first = roles.index(message["role"]) == index
        is_doubtful = content not in text or (len(content) < 20 and is_first and len(roles) > 1)
        if content and is_doubtful and message["role"] != "assistant":
            marked = message | {"content": SENTINEL + message["content"]}
            changed = [*messages[:index], marked, *messages[index + 1 :]]
            yield f"a `{message['role']}` message", changed, tools
