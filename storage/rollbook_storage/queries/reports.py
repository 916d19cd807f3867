"""A run's figures for the command line: its progress, steps, evaluations, failures and exports.

They are read from the public views wherever those suffice, so users can get the same with SQL.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from rollbook_core.types import Trajectory
from rollbook_storage import trajectory_format
from rollbook_storage.db import schema
from rollbook_storage.db.bulk import batched
from rollbook_storage.db.schema import HELD_OUT, OPEN, groups, payloads
from rollbook_storage.queries.pages import RowDict, fetch_dicts
from rollbook_storage.queues.flat_tasks import STAYED_FLAT, count_set_aside
from rollbook_storage.runs.retention import refuse_if_pruned
from rollbook_storage.store import Run

_TRAJECTORIES_PER_READ = 500
_RECENT_SCORES = 2000


@dataclass(frozen=True)
class Progress:
    status: str
    reason: str | None
    step: int
    workers: list[RowDict]
    queues: dict[str, int]  # open groups by status


def progress(run: Run) -> Progress:
    [state] = _select(run, "SELECT status, reason, step FROM runs WHERE run = :run")
    workers = _select(run, "SELECT * FROM workers WHERE run = :run ORDER BY role, worker_id")
    counts = (
        sa.select(groups.c.status, sa.func.count())
        .where(groups.c.run_id == run.id, groups.c.status.in_(OPEN))
        .group_by(groups.c.status)
    )
    with run.read() as db:
        found = dict(db.execute(counts).all())
    queues = {status: found[status] for status in OPEN if status in found}
    return Progress(**state, workers=workers, queues=queues)


def steps(run: Run, after: int = 0) -> list[RowDict]:
    query = "SELECT * FROM steps WHERE run = :run AND step > :after ORDER BY step"
    return _select(run, query, after=after)


def step_metrics(run: Run, step: int) -> dict[str, float | None]:
    query = "SELECT name, value FROM metrics WHERE run = :run AND step = :step"
    return {row["name"]: row["value"] for row in _select(run, query, step=step)}


def most_favoured(run: Run, step: int) -> RowDict | None:
    """Return the prompt, completion and reward of a step's rollout with the highest advantage."""
    rollouts, all_steps = schema.trajectories, schema.steps
    newest = sa.select(sa.func.max(all_steps.c.id)).filter_by(run_id=run.id, step=step)
    query = (
        sa.select(schema.tasks.c.prompt, rollouts.c.completion, rollouts.c.reward)
        .select_from(schema.uses.join(groups).join(schema.tasks).join(rollouts))
        .where(schema.uses.c.step_id == newest.scalar_subquery(), rollouts.c.origin != "reference")
        .where(rollouts.c.reward.is_not(None))
        .order_by(sa.func.coalesce(rollouts.c.advantage, 0).desc(), rollouts.c.id)
    )
    with run.read() as db:
        return next(iter(fetch_dicts(db, query.limit(1))), None)


def metric_series(run: Run) -> dict[str, list[float]]:
    """Return each metric's values, in the order of the steps that have one."""
    query = "SELECT name, value FROM metrics WHERE run = :run AND value IS NOT NULL ORDER BY step"
    series = defaultdict(list)
    with run.read() as db:
        for name, value in db.execute(sa.text(query), {"run": run.name}):
            series[name].append(value)
    return series


def evals(run: Run, known: Collection[int] = ()) -> list[RowDict]:
    """Return the finished evaluations other than those with the `known` ids."""
    with run.read() as db:
        ids = db.scalars(sa.select(schema.evals.c.id).filter_by(run_id=run.id)).all()
    query = "SELECT * FROM evals WHERE run = :run AND eval_id = :id"
    return [row for i in sorted(ids) if i not in known for row in _select(run, query, id=i)]


def trajectory_counts(run: Run) -> list[RowDict]:
    return _select(
        run,
        """SELECT split, status, reason, count(*) AS trajectories FROM trajectories
           WHERE run = :run GROUP BY split, status, reason ORDER BY split DESC, 4 DESC""",
    )


def recent_scores(run: Run) -> list[RowDict]:
    query = """SELECT function, error FROM scores WHERE run = :run AND counted = 1
               ORDER BY trajectory_id DESC LIMIT :limit"""
    return _select(run, query, limit=_RECENT_SCORES)


def restarts(run: Run) -> list[RowDict]:
    return _select(run, "SELECT role, reason FROM restarts WHERE run = :run ORDER BY at")


def unusable_tasks(run: Run) -> list[RowDict]:
    """Count the tasks whose groups failed or stayed flat, by split and reason."""
    count = sa.func.count(groups.c.task_id.distinct()).label("tasks")
    query = (
        sa.select(schema.datasets.c.split, groups.c.reason, count)
        .select_from(groups.join(schema.tasks).join(schema.datasets))
        .where(groups.c.run_id == run.id, groups.c.status == "failed")
        .group_by(schema.datasets.c.split, groups.c.reason)
    )
    with run.read() as db:
        rows = fetch_dicts(db, query)
        if flat := count_set_aside(db, run):
            rows.append({"split": "train", "reason": STAYED_FLAT, "tasks": flat})
    return rows


def count_held_out(run: Run) -> int:
    """Count the training tasks, posted ones included, that are skipped as they are held out."""
    query = sa.select(sa.func.count()).select_from(schema.tasks)
    with run.read() as db:
        return db.execute(query.filter_by(run_id=run.id, skip_reason=HELD_OUT)).scalar_one()


def before_and_after(run: Run, first_eval: int, last_eval: int, count: int) -> list[RowDict]:
    """Return the first held-out tasks with their first completions in two evaluations."""
    return _select(
        run,
        """SELECT t.prompt, t.answer, a.completion AS before, a.reward AS reward_before,
                  b.completion AS after, b.reward AS reward_after
           FROM trajectories a
           JOIN trajectories b ON b.task_id = a.task_id AND b.eval_id = :last
            AND b.trajectory_id = (SELECT min(id) FROM rb_trajectories WHERE group_id = b.group_id)
           JOIN tasks t ON t.task_id = a.task_id
           WHERE a.run = :run AND a.eval_id = :first
             AND a.trajectory_id = (SELECT min(id) FROM rb_trajectories WHERE group_id = a.group_id)
           ORDER BY a.task_id LIMIT :count""",
        first=first_eval,
        last=last_eval,
        count=count,
    )


def all_trajectories(run: Run) -> Iterator[tuple[RowDict, Trajectory]]:
    """Yield each row of the `trajectories` view, with its task's text, and the exact record."""
    refuse_if_pruned(
        run, "tokens", consequence="only their text is left. `rollbook sql --json` prints it"
    )
    query = sa.text(
        """SELECT j.*, t.prompt, t.answer FROM trajectories j JOIN tasks t USING (task_id)
           WHERE j.trajectory_id IN :ids ORDER BY j.trajectory_id"""
    )
    # The ids come first, or SQLite would sort the rest of the run for every page.
    mine = sa.select(schema.trajectories.c.id).join(groups).where(groups.c.run_id == run.id)
    with run.read() as db:
        all_ids = sorted(db.scalars(mine))
    for ids in batched(all_ids, _TRAJECTORIES_PER_READ):
        stored = sa.select(payloads).where(payloads.c.trajectory_id.in_(ids))
        with run.read() as db:
            rows = db.execute(query.bindparams(sa.bindparam("ids", ids, expanding=True)))
            page = [dict(row) for row in rows.mappings()]
            data: dict[int, bytes] = dict(db.execute(stored).all())
        yield from ((row, trajectory_format.decode(data[row["trajectory_id"]])) for row in page)


def _select(run: Run, query: str, **values: object) -> list[RowDict]:
    """Run a query in which `:run` is the run's name."""
    with run.read() as db:
        result = db.execute(sa.text(query), {"run": run.name, **values})
        return [dict(row) for row in result.mappings()]
