"""A written conversation as a trajectory to imitate."""

import numpy as np

from rollbook_core.errors import DataError
from rollbook_core.prefix_tree import shared_length
from rollbook_core.records import Ids, Message, Row, Sampling, Span, Task, Trajectory, TurnState
from rollbook_core.tokenizer import Tokenizer, as_messages
from rollbook_core.vision.spots import pictures_in, prompt_of


def demonstration(task: Task, tokenizer: Tokenizer, system_prompt: str | None) -> Trajectory:
    """Train each assistant turn once, in the context that the model would have sampled it in."""
    messages = [*as_messages(prompt_of(task), system_prompt), task.reply_message]
    rows: list[Row] = []
    try:
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant":
                prompt = tokenizer.encode_prompt(messages[:turn])
                reply = tokenizer.encode_reply(messages[: turn + 1])
                _add_turn(rows, prompt, reply, written_span(message, len(prompt), len(reply)))
    except DataError as error:
        raise DataError(f"{task.where}: {error}") from error
    longest = max(len(row.tokens) for row in rows)
    answer = messages[-1]["content"]
    shown = pictures_in(messages)
    return Trajectory(tuple(rows), answer, "stop", Sampling(longest), 0, "given", pictures=shown)


def written_span(message: Message, start: int, length: int, turn: int = 1) -> Span:
    """Nobody sampled a written reply, so it has no log-probs. A weight of 0 makes it context."""
    state: TurnState = "dropped" if message.get("weight") in (0, "0") else "completed"
    return Span(start, 0, np.full(length, np.nan, np.float32), state, turn=turn)


def _add_turn(rows: list[Row], prompt: Ids, reply: Ids, span: Span) -> None:
    # A template that rewrites earlier turns, dropping their reasoning say, starts a new row.
    continues = rows and shared_length(rows[-1].tokens, prompt) == len(rows[-1].tokens)
    earlier = rows.pop().spans if continues else ()
    rows.append(Row(np.concatenate([prompt, reply]), (*earlier, span)))
