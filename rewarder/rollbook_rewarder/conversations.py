"""What a completion was a reply to: the system prompt, the task, and what an environment said."""

import json

from rollbook_core.data.names import KNOWN
from rollbook_core.data.rows import fold
from rollbook_core.models.conversations import kwargs_of
from rollbook_core.types import Message, as_messages
from rollbook_rewarder import pictures
from rollbook_rewarder.reward import Request


def question(request: Request, place: int) -> list[Message]:
    """Return what a completion was asked. An environment may open each episode differently."""
    prompt = request.task.prompt or ""
    if isinstance(prompt, list):  # a caller of the HTTP service may leave roles out
        prompt = [{"role": "user", "content": ""} | message for message in prompt]
    messages = as_messages(prompt, request.system_prompt)
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1]  # a prefilled start, which is part of the reply
    episode = request.episodes[place].episode if request.episodes else None
    if opening := getattr(episode, "opening", None):
        text = f"{messages[-1]['content']}\n\n{opening}"
        messages = [*messages[:-1], messages[-1] | {"content": text}]
    return messages


def whole_question(request: Request, place: int) -> list[Message]:
    """Return the question with the documents and tools that a chat template set beside it."""
    *earlier, last = question(request, place)
    columns = request.task.columns
    beside = {"Documents": kwargs_of(request.task).get("documents"), "Tools": columns.get("tools")}
    texts = [f"{name}: {_as_json(value)}" for name, value in beside.items() if value]
    return [*earlier, last | {"content": "\n\n".join([*texts, text_of(last)])} if texts else last]


def lost_question(request: Request) -> str | None:
    """Say what a row seems to have lost. Only a run has checked its tasks."""
    task = request.task
    if request.is_from_a_run:
        return None
    if not task.prompt:
        for name, value in task.columns.items():
            if fold(name) not in KNOWN and isinstance(value, str) and len(value.split()) > 1:
                return f"there is no prompt. If `{name}` holds it, map that column to `prompt`"
    if "<image>" in str(task.prompt) and not pictures.has_pictures(request):
        return "the prompt has an <image> marker, but there is no image"
    return None


def earlier_turns(request: Request, place: int) -> list[Message]:
    """Return an episode's exchanges with its environment before the last reply.

    Tool calls are the model's own work, like its reasoning, and ask it nothing new.
    """
    episode = request.episodes[place].episode if request.episodes else None
    return [
        {"role": role, "content": text}
        for turn in (episode.turns[:-1] if episode else ())
        if turn.observation is not None
        for role, text in (("assistant", turn.text), ("user", turn.observation))
    ]


def reply(request: Request, place: int) -> str:
    """Return the completion, after its prefilled start if it does not hold that already."""
    text, prompt = request.completions[place], request.task.prompt
    is_prefilled = prompt and isinstance(prompt, list) and prompt[-1].get("role") == "assistant"
    if request.is_from_a_run or not is_prefilled:
        return text
    start = text_of(as_messages(prompt, None)[-1])
    return text if start.strip() in text else start + text


def replies(request: Request, place: int) -> list[Message]:
    """Return all that follows the question."""
    return [*earlier_turns(request, place), {"role": "assistant", "content": reply(request, place)}]


def text_of(message: Message) -> str:
    """Return a message's text, with a marker for each part that is not text."""
    content = message.get("content") or ""
    if not isinstance(content, list):
        return str(content)
    return " ".join(str(p.get("text") or f"[{p.get('type')}]") for p in content if type(p) is dict)


def transcript(messages: list[Message]) -> str:
    if len(messages) == 1 and not messages[0].get("tool_calls"):
        return text_of(messages[0])
    lines = []
    for message in messages:
        calls = message.get("tool_calls")
        called = f" [calls {_as_json(calls)}]" if calls else ""
        lines.append(f"{message.get('role')}: {text_of(message)}{called}")
    return "\n\n".join(lines)


def _as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
