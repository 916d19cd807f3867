"""Writing episodes' turns and tool calls where SQL can read them."""

from collections.abc import Iterator, Mapping
from typing import Any

from sqlalchemy import Connection

from rollbook_core.records import Trajectory
from rollbook_storage.schema import tool_calls, turns


def insert_episodes(db: Connection, by_id: Mapping[int, Trajectory]) -> None:
    for table, lines in ((turns, _turns), (tool_calls, _calls)):
        rows = [{"trajectory_id": i, **line} for i, each in by_id.items() for line in lines(each)]
        if rows:
            db.execute(table.insert(), rows)


def _turns(trajectory: Trajectory) -> Iterator[dict[str, Any]]:
    if trajectory.episode is None:
        return
    replies = (spans for row in trajectory.rows for spans in row.turns)
    for turn, spans in zip(trajectory.episode.turns, replies, strict=True):
        yield {
            "turn": spans[0].turn,
            "state": turn.state,
            "policy_version": spans[0].version if trajectory.origin == "policy" else None,
            "prompt_tokens": spans[0].start,
            "completion_tokens": spans[-1].stop - spans[0].start,
            "completion": turn.text,
            "observation": turn.observation,
            "rewrite": turn.rewrite,
        }


def _calls(trajectory: Trajectory) -> Iterator[dict[str, Any]]:
    for number, turn in enumerate(trajectory.episode.turns if trajectory.episode else (), 1):
        for position, call in enumerate(turn.calls, 1):
            yield {
                "turn": number,
                "position": position,
                "tool": call.name,
                "arguments": call.arguments,
                "result": call.result,
                "failure": call.failure,
                "seconds": call.seconds,
            }
