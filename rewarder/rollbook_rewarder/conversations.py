"""What a completion was a reply to: the system prompt, the task, and what an environment said."""

import json

from rollbook_core.records import Message, as_messages
from rollbook_rewarder.reward import Request


def question(request: Request) -> list[Message]:
    """Return what every completion of the group was asked."""
    prompt = request.task.prompt or ""
    if isinstance(prompt, list):  # a caller of the HTTP service may leave roles out
        prompt = [{"role": "user", "content": ""} | message for message in prompt]
    messages = as_messages(prompt, request.system_prompt)
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1]  # a prefilled start, which is part of the reply
    episode = request.episodes[0].episode if request.episodes else None
    if opening := getattr(episode, "opening", None):
        text = f"{messages[-1]['content']}\n\n{opening}"
        messages = [*messages[:-1], messages[-1] | {"content": text}]
    return messages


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
    if prompt and isinstance(prompt, list) and prompt[-1].get("role") == "assistant":
        start = str(prompt[-1].get("content") or "")
        if start.strip() not in text and not earlier_turns(request, place):
            return start + text
    return text


def with_reply(request: Request, place: int) -> list[Message]:
    last = {"role": "assistant", "content": reply(request, place)}
    return [*question(request), *earlier_turns(request, place), last]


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
        called = f" [calls {json.dumps(calls, ensure_ascii=False, default=str)}]" if calls else ""
        lines.append(f"{message.get('role')}: {text_of(message)}{called}")
    return "\n\n".join(lines)
