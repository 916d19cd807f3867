"""A written conversation with tool calls, as the episode that a model should have played."""

from rollbook_core.errors import DataError
from rollbook_core.models.conversations import kwargs_of, tools_of
from rollbook_core.models.demonstrations import written_conversation, written_span
from rollbook_core.models.vision.media_tags import readable
from rollbook_core.types import (
    Episode,
    Message,
    Sampling,
    Schemas,
    Task,
    ToolCall,
    Trajectory,
    Turn,
    as_messages,
)
from rollbook_sampler.rollouts.agent.chat import Chat, calls_of
from rollbook_sampler.rollouts.agent.context import Context
from rollbook_sampler.tools.tool import json_text


def uses_tools(task: Task) -> bool:
    messages = [*as_messages(task.prompt, None), task.reply_message]
    calls = any(each["role"] == "tool" or each.get("tool_calls") for each in messages)
    return calls or bool(task.columns.get("tools"))


def episode_demonstration(
    task: Task, chat: Chat, tools: Schemas, system_prompt: str | None
) -> Trajectory:
    """Its ids are those that the loop would build, had the model sampled these replies."""
    try:
        chat = chat.with_kwargs(kwargs_of(task))
        messages, prefill = written_conversation(task, system_prompt)
        starts = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
        if prefill:  # as in the loop, the turns before one are the prompt
            starts = starts[-1:]
        context = Context(chat, messages[: starts[0]], tools_of(task) or tools, prefill=prefill)
        turns = [
            _add_turn(context, chat, number, messages[start], messages[start + 1 : stop], prefill)
            for number, (start, stop) in enumerate(zip(starts, [*starts[1:], None], strict=True), 1)
        ]
    except DataError as error:
        raise DataError(f"{task.where}: {error}.") from error
    sampling, episode = Sampling(len(context.tokens)), Episode(tuple(turns))
    rows, text = tuple(context.rows), turns[-1].text
    return Trajectory(rows, text, "answered", sampling, 0, "given", episode, context.pictures)


def _add_turn(
    context: Context,
    chat: Chat,
    number: int,
    reply: Message,
    responses: list[Message],
    prefill: str,
) -> Turn:
    calls = calls_of(reply)
    results = [each for each in responses if each["role"] == "tool"]
    others = [each for each in responses if each["role"] != "tool"]
    # Templates may insist on the name and the id, which files often leave out.
    names = [call.name for call in calls] + [""] * len(results)
    results = [
        {"name": name, "tool_call_id": "call00001"} | result
        for name, result in zip(names, results, strict=False)
    ]
    ids = chat.written_reply(reply, results + others, context.messages, context.tools, prefill)
    span = written_span(reply, len(context.tokens), len(ids), number)
    text = chat.tokenizer.decode_after(context.lead, chat.tokenizer.without_eos(ids))
    context.record(ids, [span])
    context.append(text, ids, results + others)
    made = tuple(
        ToolCall(call.id or "", call.name, json_text(call.arguments), readable(result["content"]))
        for call, result in zip(calls, results, strict=False)
    )
    observation = readable("\n".join(each["content"] for each in others))
    return Turn(text, span.state, made, observation or None)
