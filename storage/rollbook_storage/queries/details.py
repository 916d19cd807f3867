"""Everything that is stored about one group or one trajectory."""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_core.types import Task, Trajectory
from rollbook_storage import trajectory_format
from rollbook_storage.db.columns import Query
from rollbook_storage.db.schema import (
    groups,
    payloads,
    scores,
    tasks,
    teacher_scores,
    tool_calls,
    turns,
)
from rollbook_storage.queries.pages import RowDict, everything, fetch_dicts
from rollbook_storage.queries.search import PUBLIC
from rollbook_storage.queues.tasks import TASK_COLUMNS, task_from
from rollbook_storage.store import Run


@dataclass(frozen=True)
class Rollout:
    row: RowDict  # of the `trajectories` view, with its `scores`, `episode` and `teacher`
    record: Trajectory | None  # None once its tokens have been pruned


@dataclass(frozen=True)
class Details:
    group: RowDict
    task: Task
    rollouts: list[Rollout]


def group_details(run: Run, group_id: int) -> Details | None:
    with run.read() as db:
        return _details(db, run, group_id, PUBLIC.c.group_id == group_id)


def trajectory_details(run: Run, trajectory_id: int) -> Details | None:
    """Return the trajectory as the only rollout of its group."""
    which = PUBLIC.c.trajectory_id == trajectory_id
    with run.read() as db:
        group_id = db.scalar(sa.select(PUBLIC.c.group_id).where(which))
        return None if group_id is None else _details(db, run, group_id, which)


def picture(run: Run, digest: str) -> bytes | None:
    is_there = run.store.backend.has(f"{run.row().blob_prefix}/media/{digest}")
    return run.media.get(digest) if is_there else None


def _details(db: Connection, run: Run, group_id: int, which: ColumnElement[bool]) -> Details | None:
    facts = groups.c["task_id", "eval_id", "epoch", "status", "reason", "trained_step"]
    query: Query = sa.select(*facts, *TASK_COLUMNS).join_from(groups, tasks)
    found = db.execute(query.where(groups.c.id == group_id, groups.c.run_id == run.id)).first()
    if found is None:
        return None
    rows = fetch_dicts(db, everything(PUBLIC).where(which).order_by(PUBLIC.c.trajectory_id))
    by_id: dict[int, RowDict] = {
        row["trajectory_id"]: row | {"scores": [], "episode": [], "teacher": None} for row in rows
    }

    def parts(table: sa.Table) -> list[RowDict]:
        theirs = sa.select(table).where(table.c.trajectory_id.in_(by_id))
        return fetch_dicts(db, theirs.order_by(*table.primary_key))

    for score in parts(scores):
        by_id[score["trajectory_id"]]["scores"].append(score)
    for score in parts(teacher_scores):
        if score["counted"]:
            by_id[score["trajectory_id"]]["teacher"] = score
    calls: dict[tuple[int, int], list[RowDict]] = {}
    for call in parts(tool_calls):
        calls.setdefault((call["trajectory_id"], call["turn"]), []).append(call)
    for turn in parts(turns):
        made = calls.get((turn["trajectory_id"], turn["turn"]), [])
        by_id[turn["trajectory_id"]]["episode"].append(turn | {"calls": made})
    records = {
        each["trajectory_id"]: trajectory_format.decode(each["data"]) for each in parts(payloads)
    }
    group = {"group_id": group_id} | {column.name: getattr(found, column.name) for column in facts}
    rollouts = [Rollout(row, records.get(key)) for key, row in by_id.items()]
    return Details(group, task_from(found), rollouts)
