"""A group and its trajectories: writing them, reading them back, and finding groups by status.

A trajectory is stored twice. Its payload is the exact record, which workers read. Its text, turns
and tool calls are also copied into columns, which only queries read.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_core.types import Task, Trajectory
from rollbook_storage import trajectory_format
from rollbook_storage.db.bulk import insert_numbered, insert_rows, select_binary
from rollbook_storage.db.schema import (
    OPEN,
    QUEUE_ORDER,
    groups,
    has_status,
    payloads,
    tasks,
    tool_calls,
    trajectories,
    turns,
)
from rollbook_storage.queues.staleness import AdmittedGroup
from rollbook_storage.queues.tasks import TASK_COLUMNS, task_from
from rollbook_storage.store import Run

_GROUPS = (
    sa.select(*groups.c["id", "epoch", "policy_step", "eval_id"], tasks.c.position, *TASK_COLUMNS)
    .join_from(groups, tasks)
    .where(groups.c.id.in_(sa.bindparam("ids", expanding=True)))
    .order_by(groups.c.id)
)
# Not a join, which a planner without fresh statistics would answer by reading every payload.
_TRAJECTORIES = """
SELECT id, group_id, reward, advantage, left_out,
       (SELECT data FROM rb_payloads WHERE trajectory_id = rb_trajectories.id)
FROM rb_trajectories WHERE group_id {among} ORDER BY id
"""


@dataclass(frozen=True)
class Record:
    """A stored trajectory, and what has been decided about it so far."""

    id: int
    trajectory: Trajectory
    reward: float | None = None
    advantage: float | None = None
    left_out: str | None = None  # why it is not trained on

    @property
    def awaits_score(self) -> bool:
        return self.reward is None and self.left_out is None


@dataclass(frozen=True)
class Group:
    """The rollouts of one task, which are scored and trained on together."""

    id: int
    task: Task
    position: int  # of the task in its file
    epoch: int
    policy_step: int | None  # of the weights that sampled its oldest token; None if offline
    records: list[Record]
    is_held_out: bool = False


def insert_trajectories(db: Connection, by_group: Mapping[int, Sequence[Trajectory]]) -> list[int]:
    """Store trajectories by their group's id, and return their own ids in the same order."""
    flat = [(group_id, each) for group_id, rollouts in by_group.items() for each in rollouts]
    if not flat:
        return []
    rows = [
        {
            "group_id": group_id,
            "origin": each.origin,
            "ending": each.ending,
            "seed": each.seed,
            "policy_version": min(each.versions, default=None),
            "prompt_tokens": each.prompt_tokens,
            "completion_tokens": each.completion_tokens,
            "completion": each.completion,
            "turns": sum(len(row.turns) for row in each.rows),
            "final_answer": each.episode and each.episode.final_answer,
            "error": each.episode and each.episode.error,
        }
        for group_id, each in flat
    ]
    columns = [trajectories.c[name] for name in rows[0]]
    ids = insert_numbered(db, columns, [tuple(row.values()) for row in rows])
    data = (
        trajectory_format.encode(each, previous)
        for rollouts in by_group.values()
        for each, previous in zip(rollouts, [None, *rollouts], strict=False)
    )
    insert_rows(db, [payloads.c.trajectory_id, payloads.c.data], zip(ids, data, strict=True))
    episodes = {i: each for i, (_, each) in zip(ids, flat, strict=True) if each.episode}
    for table, rows_of in ((turns, _turn_rows), (tool_calls, _tool_call_rows)):
        parts = [
            {"trajectory_id": i, **row} for i, each in episodes.items() for row in rows_of(each)
        ]
        if parts:
            db.execute(table.insert(), parts)
    return ids


def _turn_rows(trajectory: Trajectory) -> Iterator[dict[str, object]]:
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


def _tool_call_rows(trajectory: Trajectory) -> Iterator[dict[str, object]]:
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


def load_groups(db: Connection, ids: Iterable[int]) -> list[Group]:
    """Return whole groups, oldest first."""
    ids = list(ids)
    if not ids:
        return []
    found = {
        row.id: Group(
            row.id, task_from(row), row.position, row.epoch, row.policy_step, [], bool(row.eval_id)
        )
        for row in db.execute(_GROUPS, {"ids": ids})
    }
    for key, group_id, reward, advantage, left_out, data in select_binary(db, _TRAJECTORIES, ids):
        records = found[group_id].records
        trajectory = trajectory_format.decode(data, records[-1].trajectory if records else None)
        records.append(Record(key, trajectory, reward, advantage, left_out))
    return list(found.values())


def admitted_groups(db: Connection, run: Run) -> list[AdmittedGroup]:
    """Return the groups that hold a batch slot. That includes those queued for a resample."""
    columns = groups.c["id", "policy_step", "status", "trained_count", "trained_step"]
    has_slot = sa.or_(groups.c.status != "queued", groups.c.missing.is_not(None))
    return [
        AdmittedGroup(
            row.id, row.policy_step, row.status == "ready", row.trained_count, row.trained_step
        )
        for row in db.execute(sa.select(*columns).where(in_training(run, *OPEN), has_slot))
    ]


def in_training(run: Run, *statuses: str) -> ColumnElement[bool]:
    """Match the run's sampled training groups that have one of these statuses."""
    # `+ 0` stops planners from taking the eval index, in which nearly every group is NULL.
    is_training = (groups.c.eval_id + 0).is_(None)
    return sa.and_(groups.c.run_id == run.id, has_status(*statuses), is_training, ~groups.c.given)


def any_group(db: Connection, *which: ColumnElement[bool]) -> bool:
    """Whether a group of some run and status exists. EXISTS may read the whole table to say no."""
    first = sa.select(groups.c.id).where(*which).order_by(*QUEUE_ORDER).limit(1)
    return db.scalar(first) is not None


def requeue_tasks(db: Connection, which: ColumnElement[bool], reason: str) -> None:
    """Drop training groups, keeping their trajectories, and queue their tasks afresh."""
    dropped = (
        groups.update()
        .where(which)
        .values(status="dropped", reason=reason, worker_id=None, settled_step=None)
        .values(trained_count=0, trained_step=None)
        .returning(*groups.c["id", "run_id", "task_id", "epoch"])
    )
    again = [
        {"run_id": row.run_id, "task_id": row.task_id, "epoch": row.epoch, "status": "queued"}
        for row in sorted(db.execute(dropped))
    ]
    if again:
        db.execute(groups.insert(), again)
