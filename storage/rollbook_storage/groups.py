"""Writing and reading a group's trajectories, and counting the groups that hold seats."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_core.records import Task, Trajectory
from rollbook_storage import payload
from rollbook_storage.episodes import insert_episodes
from rollbook_storage.pacing import Seated
from rollbook_storage.schema import OPEN, groups, payloads, tasks, trajectories
from rollbook_storage.store import Run
from rollbook_storage.tasks import TASK_COLUMNS, task_from


@dataclass(frozen=True)
class Record:
    """A stored trajectory, and what has been decided about it so far."""

    id: int
    trajectory: Trajectory
    reward: float | None = None
    advantage: float | None = None
    left_out: str | None = None

    @property
    def awaits_score(self) -> bool:
        return self.reward is None and self.left_out is None


@dataclass(frozen=True)
class Group:
    id: int
    task: Task
    position: int  # of the task in its file
    epoch: int
    policy_step: int | None
    records: list[Record]


def insert_trajectories(db: Connection, by_group: Mapping[int, Sequence[Trajectory]]) -> list[int]:
    flat = [(group_id, each) for group_id, members in by_group.items() for each in members]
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
    insert = trajectories.insert().returning(trajectories.c.id, sort_by_parameter_order=True)
    ids = list(db.scalars(insert, rows))
    data = (payload.encode(each) for _, each in flat)
    db.execute(
        payloads.insert(), [{"trajectory_id": i, "data": d} for i, d in zip(ids, data, strict=True)]
    )
    insert_episodes(db, {i: each for i, (_, each) in zip(ids, flat, strict=True) if each.episode})
    return ids


def load_groups(db: Connection, ids: Iterable[int]) -> list[Group]:
    """Return whole groups, oldest first."""
    ids = list(ids)
    if not ids:
        return []
    heads = (
        sa.select(groups.c.id, groups.c.epoch, groups.c.policy_step, tasks.c.position)
        .add_columns(*TASK_COLUMNS)
        .join_from(groups, tasks)
        .where(groups.c.id.in_(ids))
        .order_by(groups.c.id)
    )
    found = {
        row.id: Group(row.id, task_from(row), row.position, row.epoch, row.policy_step, [])
        for row in db.execute(heads)
    }
    columns = trajectories.c["id", "group_id", "reward", "advantage", "left_out"]
    members = (
        sa.select(*columns, payloads.c.data)
        .join_from(trajectories, payloads)
        .where(trajectories.c.group_id.in_(ids))
        .order_by(trajectories.c.id)
    )
    for row in db.execute(members):
        record = Record(row.id, payload.decode(row.data), row.reward, row.advantage, row.left_out)
        found[row.group_id].records.append(record)
    return list(found.values())


def seated_groups(db: Connection, run: Run) -> list[Seated]:
    columns = groups.c["id", "policy_step", "status", "trained_count", "trained_step"]
    has_seat = sa.or_(groups.c.status != "queued", groups.c.missing.is_not(None))
    return [
        Seated(row.id, row.policy_step, row.status == "ready", row.trained_count, row.trained_step)
        for row in db.execute(sa.select(*columns).where(in_training(run, *OPEN), has_seat))
    ]


def in_training(run: Run, *statuses: str) -> ColumnElement[bool]:
    """Match the run's sampled training groups that have one of these statuses."""
    # `+ 0` stops planners from taking the eval index, in which nearly every group is NULL.
    is_training = (groups.c.eval_id + 0).is_(None)
    return sa.and_(
        groups.c.run_id == run.id, groups.c.status.in_(statuses), is_training, ~groups.c.given
    )


def sample_again(db: Connection, which: ColumnElement[bool], reason: str) -> None:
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
