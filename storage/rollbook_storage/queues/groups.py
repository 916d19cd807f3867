"""A group and its trajectories: writing them, reading them back, and finding groups by status.

A trajectory is stored twice. Its payload is the exact record, which workers read. Its text, turns
and tool calls are also copied into columns, which only queries read.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_core.teaching import TeacherScore
from rollbook_core.types import Task, Trajectory
from rollbook_storage import trajectory_format
from rollbook_storage.db.bulk import insert_numbered, insert_rows, select_binary
from rollbook_storage.db.columns import DbRow, Query
from rollbook_storage.db.schema import (
    OPEN,
    QUEUE_ORDER,
    groups,
    has_status,
    payloads,
    scores,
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
class Term:
    """One function's part in a reward."""

    function: str
    weight: float
    value: float
    by_turn: Sequence[float | None] | None = None


@dataclass(frozen=True)
class Record:
    """A stored trajectory, and what has been decided about it so far."""

    id: int
    trajectory: Trajectory
    reward: float | None = None
    advantage: float | None = None
    left_out: str | None = None  # why it is not trained on
    turn_advantages: Sequence[float] | None = None  # in place of `advantage`
    terms: Sequence[Term] = ()  # only while advantages are assigned
    teacher: TeacherScore | None = None  # only for the teacher and the learner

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
            "reward": turn.reward,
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


def with_field(found: list[Group], name: str, by_record: Mapping[int, object]) -> list[Group]:
    """Set a field of those records that have a value for it."""

    def changed(record: Record) -> Record:
        values: dict[str, Any] = {name: by_record[record.id]} if record.id in by_record else {}
        return replace(record, **values)

    return [replace(group, records=list(map(changed, group.records))) for group in found]


def parts_of(db: Connection, query: Query, found: Sequence[Group]) -> list[DbRow]:
    """Run a query on a table of parts of trajectories, for those of these groups."""
    its_groups = trajectories.c.group_id.in_([group.id for group in found])
    return list(db.execute(query.join(trajectories).where(its_groups))) if found else []


def with_terms(db: Connection, found: list[Group], weights: Mapping[str, float]) -> list[Group]:
    """`weights` is by the names that scores have."""
    query = sa.select(*scores.c["trajectory_id", "function", "value", "by_turn"])
    query = query.where(scores.c.counted, scores.c.value.is_not(None)).order_by(scores.c.function)
    terms = defaultdict(list)
    for key, function, value, by_turn in parts_of(db, query, found):
        if weight := weights.get(function):
            terms[key].append(Term(function, weight, value, by_turn))
    return with_field(found, "terms", terms)


def with_turn_advantages(db: Connection, found: list[Group]) -> list[Group]:
    played = [group for group in found if any(r.trajectory.episode for r in group.records)]
    query = sa.select(turns.c.trajectory_id, turns.c.advantage).order_by(*turns.primary_key)
    advantages = defaultdict(list)
    for key, advantage in parts_of(db, query.where(turns.c.advantage.is_not(None)), played):
        advantages[key].append(advantage)
    return with_field(found, "turn_advantages", advantages) if advantages else found


def store_turn_advantages(db: Connection, found: Sequence[Group]) -> None:
    """Replace those that the groups' episodes had, even by none."""
    played = [record for group in found for record in group.records if record.trajectory.episode]
    if not played:
        return
    theirs = turns.c.trajectory_id.in_([record.id for record in played])
    db.execute(turns.update().where(theirs, turns.c.advantage.is_not(None)).values(advantage=None))
    rows = [
        {"record": record.id, "number": number, "advantage": advantage}
        for record in played
        for number, advantage in enumerate(record.turn_advantages or (), 1)
    ]
    if rows:
        is_it = turns.c.trajectory_id == sa.bindparam("record")
        db.execute(turns.update().where(is_it, turns.c.turn == sa.bindparam("number")), rows)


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
