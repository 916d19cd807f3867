"""A written conversation as a trajectory to imitate."""

import numpy as np

from rollbook_core.errors import DataError
from rollbook_core.prefix_tree import shared_length
from rollbook_core.records import Ids, Row, Sampling, Span, Task, Trajectory
from rollbook_core.tokenizer import Tokenizer, as_messages


def demonstration(task: Task, tokenizer: Tokenizer, system_prompt: str | None) -> Trajectory:
    """Train each assistant turn once, in the context that the model would have sampled it in."""
    answer = str(task.reply)
    messages = [*as_messages(task.prompt, system_prompt), {"role": "assistant", "content": answer}]
    rows: list[Row] = []
    try:
        for turn, message in enumerate(messages):
            if turn and message["role"] == "assistant":
                prompt = tokenizer.encode_prompt(messages[:turn])
                _add_turn(rows, prompt, tokenizer.encode_reply(messages[: turn + 1]))
    except DataError as error:
        raise DataError(f"{task.where}: {error}") from error
    longest = max(len(row.tokens) for row in rows)
    return Trajectory(tuple(rows), answer, "stop", Sampling(longest), seed=0, origin="given")


def _add_turn(rows: list[Row], prompt: Ids, reply: Ids) -> None:
    # Nobody sampled these tokens, so they have no log-probs.
    span = Span(len(prompt), 0, np.full(len(reply), np.nan, np.float32))
    # A template that rewrites earlier turns, dropping their reasoning say, starts a new row.
    continues = rows and shared_length(rows[-1].tokens, prompt) == len(rows[-1].tokens)
    earlier = rows.pop().spans if continues else ()
    rows.append(Row(np.concatenate([prompt, reply]), (*earlier, span)))
