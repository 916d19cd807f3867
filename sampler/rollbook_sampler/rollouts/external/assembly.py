"""Making one trajectory of the requests and replies of an external agent's episode.

A request whose ids begin with those of the last one goes on in the same row. If the agent changed
its history, a new row begins. The sampler ran no tools, so the results of a reply's calls are read
from the later request in which the agent sent them back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rollbook_core.models.prefix_tree import shared_length
from rollbook_core.types import (
    Episode,
    Ids,
    MediaItem,
    Message,
    Row,
    Sampling,
    ToolCall,
    Trajectory,
    Turn,
)
from rollbook_sampler.rollouts.external.history import echoed
from rollbook_storage.queues.external.sampler_side import Exchange, Transcript


def assemble(
    transcript: Transcript,
    prompt: Ids,
    task_pictures: tuple[MediaItem, ...],
    sampling: Sampling,
    seed: int,
) -> Trajectory:
    """The task's own prompt and pictures are recorded only if nothing was sampled."""
    exchanges = transcript.exchanges
    rows, turns = _rows_and_turns(exchanges)
    answer = next((each.record.completion for each in reversed(exchanges) if each.delivered), None)
    if transcript.status == "finished" and answer is not None:
        episode = Episode(tuple(turns), answer.strip(), reward=transcript.reward)
    else:
        error = f"{transcript.status}: {transcript.reason or 'its replies are no longer stored'}"
        episode = Episode(tuple(turns), error=error)
    pictures = tuple(dict.fromkeys(p for each in exchanges for p in each.record.pictures))
    return Trajectory(
        tuple(rows) or (Row(prompt, ()),),
        answer or "",
        "failed_error" if episode.error else "done",
        sampling,
        seed,
        episode=episode,
        pictures=pictures if rows else task_pictures,
    )


def continues(row: Row, earlier: Row) -> bool:
    """Whether a reply's prompt begins with all of an earlier row."""
    return shared_length(earlier.tokens, row.tokens[: row.spans[0].start]) == len(earlier.tokens)


def _rows_and_turns(exchanges: Sequence[Exchange]) -> tuple[list[Row], list[Turn]]:
    rows: list[Row] = []
    turns: list[Turn] = []
    for number, exchange in enumerate(exchanges, 1):
        row, turn = exchange.record.rows[0], _turn(exchange, exchanges[number:])
        spans = tuple(replace(span, state=turn.state, turn=number) for span in row.spans)
        row = replace(row, spans=spans)
        if rows and continues(row, rows[-1]):
            row = row.after(rows.pop())
        # The template, and not the agent, changes a stop token alone.
        elif rows and shared_length(rows[-1].tokens, row.tokens) != len(rows[-1].tokens) - 1:
            turns[-1] = replace(turns[-1], rewrite="messages")
        rows.append(row)
        turns.append(turn)
    return rows, turns


def _turn(exchange: Exchange, later: Sequence[Exchange]) -> Turn:
    assert exchange.record.episode is not None
    turn = exchange.record.episode.turns[0]
    if not exchange.delivered:  # it had no part in the reward
        return replace(turn, state="cancelled")
    responses = next(_responses(exchange, later), [])
    results = {each.get("tool_call_id"): each["content"] for each in responses}
    calls = tuple(
        ToolCall(call["id"], **call["function"], result=results.get(call["id"], ""))
        for call in exchange.reply["message"].get("tool_calls", ())
    )
    observation = "\n".join(each["content"] for each in responses if each["role"] != "tool")
    return replace(turn, calls=calls, observation=observation or None)


def _responses(exchange: Exchange, later: Sequence[Exchange]) -> Iterator[list[Message]]:
    """Yield what followed the reply, in each later request in which it is the last reply."""
    for each in later:
        messages = [m | {"content": _readable(m["content"])} for m in each.request["messages"]]
        if (each.reply or {}).get("prefill"):
            messages.pop()
        last = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=None)
        if last is not None and echoed(messages[last], [exchange]):
            yield messages[last + 1 :]


def _readable(content: str | list[dict[str, str]]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "[image]") for part in content)
