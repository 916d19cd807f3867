"""Finding a row's prompt among its columns and chats, and the turns that come before it."""

import re
from typing import NamedTuple

from rollbook_core.data.names import ALIASES
from rollbook_core.data.rows import BadRowError, ColumnError, brief
from rollbook_core.data.schemas import choices
from rollbook_core.data.schemas.actions import read_action
from rollbook_core.data.schemas.chat import (
    MessageMedia,
    content_of,
    is_only_context,
    maybe_chat,
    read_messages,
    role_of,
)
from rollbook_core.data.schemas.context import FileContext, Prompt
from rollbook_core.data.schemas.question import text_of, with_paragraphs
from rollbook_core.data.schemas.row_view import RowView, is_empty
from rollbook_core.data.schemas.values import contains, fill, structured, truth
from rollbook_core.types import REASONING_FIELDS, Message

VLM_R1_INSTRUCTION = "Reply with the final answer only, inside <answer> </answer> tags."
_TAGGED = re.compile(r"<answer>(.*)</answer>", re.DOTALL)

# The columns that go around a prompt.
FRAMING = frozenset(("query_prompt", "system_prompt", "history", "prefill"))
_PREFILL_FLAGS = ("prefix", "partial")  # as Mistral, DeepSeek and Kimi mark one


class FoundPrompt(NamedTuple):
    source: str  # in words
    prompt: Prompt
    reply: object = None  # what ends the chat


def prompt_of(
    view: RowView, attached: MessageMedia, context: FileContext, answer: object
) -> FoundPrompt:
    name = view.name("prompt")
    chat = view.name("messages") if "messages" in view.roles else None
    if chat and (name is None or _chat_wins(view, name, chat, has_answer=answer is not None)):
        name = chat
    if name is None and not choices.ROLES.isdisjoint(view.roles):
        name = view.name("stem") or view.name("sentence")
    if name is None:
        if context.for_scoring:
            return FoundPrompt("nowhere", "")
        raise _no_prompt(view)
    value = maybe_chat(view.fields.pop(name))
    if isinstance(value, dict) and isinstance(value.get("stem"), str) and "choices" in value:
        view.fields["choices"] = value["choices"]  # as ARC and its kin were first published
        view.roles, value = view.roles | {"choices": ["choices"]}, value["stem"]
    if isinstance(value, str):
        if name == "instruction" or len(view.roles.get("prompt", ())) > 1:
            return _joined(view, name, value)
        return FoundPrompt(name, value)
    if not isinstance(value, list):
        detail = f"`{name}` is {brief(value)}. Name the text in data.columns.prompt"
        raise BadRowError("the prompt is neither text nor a list of messages", detail)
    if exchange := _vlm_r1_exchange(value, has_images=bool(view.get("images"))):
        view.fields["question"] = exchange[0]
        if isinstance(exchange[1], str):  # to be imitated as the instruction asks
            view.fields.setdefault("reference_completion", f"<answer>{exchange[1]}</answer>")
        return FoundPrompt(f"{name} (VLM-R1)", f"{exchange[0]}\n{VLM_R1_INSTRUCTION}", exchange[1])
    messages, reply = read_messages(value, attached), None
    if messages[-1]["role"] == "assistant":
        if _is_prefill(view, name, messages[-1], has_answer=answer is not None):
            messages = with_prefill(messages)
        else:
            reply = reply_of(messages.pop(), view)
            if messages and _is_whole_turn(messages[-1]):
                messages[-1].setdefault("weight", 1)  # or it would pass for a prefill
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise BadRowError("the chat has no message from the user")
    return FoundPrompt(name, messages, reply)


def _vlm_r1_exchange(messages: object, *, has_images: bool) -> tuple[str, object] | None:
    """Return a VLM-R1 conversation's question and reference, or None for an ordinary chat."""
    if not isinstance(messages, list) or list(map(role_of, messages)) != ["user", "assistant"]:
        return None
    if is_only_context(messages[1]):
        return None
    question, reference = map(content_of, messages)
    if not isinstance(question, str) or "value" not in map(str.lower, messages[1]):
        return None
    if isinstance(reference, str):
        tagged = _TAGGED.fullmatch(reference.strip())
        text = (tagged[1] if tagged else reference).strip()
        is_object = text.startswith("{")
        if not ((has_images and (tagged or is_object)) or (is_object and "action_type" in text)):
            return None
        reference = structured(text)
        if is_object and isinstance(reference, str):
            raise BadRowError("the reference is not valid JSON", brief(text))
    elif not isinstance(reference, dict | list):
        return None
    if isinstance(reference, dict) and "action_type" in reference:
        # Parquet gives every action the keys of all the others, as nulls.
        reference = {key: value for key, value in reference.items() if value is not None}
        read_action(reference)
    if not (question := question.replace("<image>", "").strip()):
        raise BadRowError("the prompt is empty")
    return question, reference


def _chat_wins(view: RowView, name: str, chat_name: str, *, has_answer: bool) -> bool:
    """Chat data sets often repeat the question in a column of its own. The fuller one wins."""
    chat, asked = maybe_chat(view.fields[chat_name]), maybe_chat(view.fields[name])
    if not isinstance(chat, list) or not chat or role_of(chat[-1]) is None:
        return False
    if name == "q" or any(
        isinstance(content_of(m), dict) for m in chat if role_of(m) == "assistant"
    ):
        return True  # the latter is VLM-R1's
    attached, is_replied = MessageMedia(), role_of(chat[-1]) == "assistant"
    turns = [each["content"] for each in read_messages(chat, attached)]
    turns = turns[:-1] if is_replied else turns
    own = (
        read_messages(asked, MessageMedia())
        if isinstance(asked, list)
        else [{"content": str(asked)}]
    )
    adds_nothing = all(contains(text_of(own), turn) for turn in turns)
    has_media = any([*attached.images, *attached.videos])
    if adds_nothing and not has_media and (has_answer or not is_replied):
        return False
    if all(contains("\n".join(turns), each["content"]) for each in own):
        return True
    raise BadRowError(
        f"`{name}` and `{chat_name}` are different prompts",
        f"set data.columns.prompt to one, or data.columns.history to {chat_name} if it comes first",
    )


def _joined(view: RowView, name: str, text: str) -> FoundPrompt:
    """Join the columns that each hold a part of the question."""
    fields, used = view.fields, [name]
    if name == "instruction" and "input" not in view.roles.get("metadata", ()):
        if isinstance(fields.get("input"), str):  # Alpaca's second half of the question
            extra = fields.pop("input")
            text = f"{text}\n\n{extra}" if extra.strip() else text
        elif not is_empty(fields.get("input")):
            text = f"{text}\n\n{fields['input']}"
    for other, part in view.filled("prompt"):
        if other == "input" and name != "instruction" and _is_operand(part):
            if str(part) not in text:
                text = f"{text}\n\n{part}"
            used.append(other)
            continue
        # `content` is read as a passage, and `q` may be an operand.
        if (
            other in ("content", "q")
            or not isinstance(maybe_chat(part), str)
            or contains(text, part)
        ):
            continue
        if contains(part, text):
            if "<|" in part:  # it was put through a chat template already
                continue
            if used == ["question"]:  # MathVista's `query` wraps it in instructions
                fields["question"] = text
            text, used = part, [other]
        elif other == "input" or (other == "question" and name == "prompt"):
            text, used = f"{text}\n\n{part}", [*used, other]
            fields.pop("question", None)  # it would pass for the whole question
        # A lone word is a name. A `query` beside a question is the SQL that answers it.
        elif other in ("instruction", "problem") and (len(part.split()) > 1 or not part.isascii()):
            text, used = f"{part}\n\n{text}", [other, *used]
    return FoundPrompt(" + ".join(used), text)


def _is_operand(value: object) -> bool:
    return all(
        type(item) in (int, float) for item in (value if isinstance(value, list) else [value])
    )


def _is_prefill(view: RowView, name: str, last: Message, *, has_answer: bool) -> bool:
    if any(truth(last.get(flag)) for flag in _PREFILL_FLAGS) or truth(view.get("continues")):
        return True
    return name == "prompt" or (has_answer and name in ALIASES["prompt"])


def _is_whole_turn(message: Message) -> bool:
    is_text = message["role"] == "assistant" and not message.get("tool_calls")
    return is_text and not any(truth(message.get(flag)) for flag in _PREFILL_FLAGS)


def with_prefill(messages: list[Message]) -> list[Message]:
    """Check the assistant's opening words, which the model is to continue."""
    *earlier, last = messages
    if last.get("tool_calls"):
        raise BadRowError("the prompt ends with a tool call", "add its result, or remove it")
    last = {key: value for key, value in last.items() if key not in _PREFILL_FLAGS}
    return [*earlier, last] if any(map(last.get, ("content", *REASONING_FIELDS))) else earlier


def reply_of(message: Message, view: RowView) -> str | None:
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if message.keys() & {"tool_calls", "reasoning_content", "thinking", "weight"}:
        view.fields["reference_message"] = message
    if message.get("tool_calls"):
        return None  # it can be imitated, but it is no answer
    if not message["content"].strip():
        raise BadRowError("the last assistant message is empty")
    return str(message["content"])


def with_framing(
    prompt: Prompt, view: RowView, attached: MessageMedia, *, ends_in_list: bool = False
) -> Prompt:
    """Add the row's template, earlier turns, system prompt and prefill."""
    template, system = view.take("query_prompt"), view.take("system_prompt")
    prefill = view.take("prefill")
    if isinstance(system, list) and all(isinstance(part, dict) for part in system):
        system = read_messages([{"role": "system", "content": system}], attached)[0]["content"]
        system = system or None
    for name, text in (("query_prompt", template), ("system_prompt", system), ("prefill", prefill)):
        if text is not None and not isinstance(text, str):
            raise BadRowError(f"`{name}` is not text", brief(text))
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if template is not None:
        first = next(message for message in messages if message["role"] == "user")
        view.fields["question"] = first["content"]
        first["content"] = fill(template, first["content"], ends_in_list=ends_in_list)
    if histories := view.filled("history"):
        name, history = histories[0]
        messages = _after_history(messages, name, structured(history), attached)
    if system is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    elif system is not None and not contains(messages[0]["content"], system):
        problem = "differs from the chat's own system message"
        raise ColumnError(view.roles["system_prompt"][0], problem, "keep one")
    if prefill is not None:
        if messages[-1]["role"] == "assistant":
            raise ColumnError(view.roles["prefill"][0], "follows a prefilled prompt", "keep one")
        messages = [*messages, {"role": "assistant", "content": prefill}]
    return messages[0]["content"] if isinstance(prompt, str) and len(messages) == 1 else messages


def _after_history(
    messages: list[Message], name: str, history: object, attached: MessageMedia
) -> list[Message]:
    asked = text_of(messages)
    if isinstance(history, str):  # a transcript, or a patient's
        if not contains(asked, history):
            with_paragraphs(messages, [history], [])
        return messages
    if not isinstance(history, list) or not all(isinstance(t, dict | list) for t in history):
        raise ColumnError(name, "is not a list of messages or of pairs", brief(history))
    if all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        history = [
            {"role": role, "content": content}
            for pair in history
            for role, content in zip(("user", "assistant"), pair, strict=True)
        ]
    its_own = MessageMedia()
    try:
        earlier = read_messages(history, its_own)
    except BadRowError as error:
        raise ColumnError(name, "is not a list of messages or of pairs", str(error)) from None
    if len(messages) > len(earlier) and all(contains(asked, t["content"]) for t in earlier):
        return messages
    if earlier[-1] == messages[-1]:  # it runs up to the question itself
        earlier.pop()
    attached.images[:0], attached.videos[:0] = its_own.images, its_own.videos
    start = 1 if messages[0]["role"] == "system" else 0
    return [*messages[:start], *earlier, *messages[start:]]


def _no_prompt(view: RowView) -> BadRowError:
    if names := view.roles.get("prompt") or view.roles.get("messages"):
        return BadRowError("the prompt is empty", f"`{names[0]}` has no value")
    columns = ", ".join(view.fields)[:200] or "none"
    return BadRowError(
        "the row has no prompt",
        f"its columns are {columns}. Name one `prompt` or `question`, or set data.columns.prompt",
    )
