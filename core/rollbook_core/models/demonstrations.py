"""A written conversation as a trajectory to imitate."""

import numpy as np

from rollbook_core.errors import DataError
from rollbook_core.models.conversations import kwargs_of, reasoning_of, split_prefill, tools_of
from rollbook_core.models.prefix_tree import shared_length
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.models.vision.media_tags import pictures_in, prompt_of
from rollbook_core.types import (
    Ids,
    Message,
    Row,
    Sampling,
    Span,
    Task,
    Trajectory,
    TurnState,
    as_messages,
)


def demonstration(task: Task, tokenizer: Tokenizer, system_prompt: str | None) -> Trajectory:
    """Train each assistant turn once, in the context that the model would have sampled it in."""
    rows: list[Row] = []
    try:
        tokenizer, tools = tokenizer.with_kwargs(kwargs_of(task)), tools_of(task)
        messages, prefill = written_conversation(task, system_prompt)
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant":
                begun = prefill if turn == len(messages) - 1 else ""
                prompt = tokenizer.prompt(messages[:turn], tools, begun)
                reply = tokenizer.encode_reply(messages[: turn + 1], tools, begun)
                span = written_span(message, len(prompt.ids), len(reply))
                _add_turn(rows, prompt.ids, reply, span)
    except DataError as error:
        raise DataError(f"{task.where}: {error}") from error
    sampling = Sampling(max(len(row.tokens) for row in rows))
    text = tokenizer.completion(prompt.lead, tokenizer.without_eos(reply))
    return Trajectory(tuple(rows), text, "stop", sampling, 0, "given", None, pictures_in(messages))


def written_conversation(task: Task, system_prompt: str | None) -> tuple[list[Message], str]:
    """Return a task's messages through its reply, and the prefill which that reply continues."""
    prompt, reply = as_messages(prompt_of(task), system_prompt), task.reply_message
    # Files often give a call, and the words before it, a message each.
    prompt, prefill = (prompt, "") if reply.get("tool_calls") else split_prefill(prompt)
    if prefill and reasoning_of(reply):
        raise DataError("the reply has reasoning, which cannot follow its prefill")
    return [*prompt, reply], prefill


def is_context(message: Message) -> bool:
    """Whether a written reply is shown, but not trained on."""
    return message.get("weight") in (0, "0")


def written_span(message: Message, start: int, length: int, turn: int = 1) -> Span:
    """Nobody sampled a written reply, so it has no log-probs."""
    state: TurnState = "dropped" if is_context(message) else "completed"
    return Span(start, 0, np.full(length, np.nan, np.float32), state, turn=turn)


def _add_turn(rows: list[Row], prompt: Ids, reply: Ids, span: Span) -> None:
    # A template that rewrites earlier turns, dropping their reasoning say, starts a new row.
    continues = rows and shared_length(rows[-1].tokens, prompt) == len(rows[-1].tokens)
    earlier = rows.pop().spans if continues else ()
    rows.append(Row(np.concatenate([prompt, reply]), (*earlier, span)))
