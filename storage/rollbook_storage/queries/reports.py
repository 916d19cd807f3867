"""What people are shown of a run, read from the public views where they suffice."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from rollbook_core.types import Trajectory
from rollbook_storage import trajectory_format
from rollbook_storage.db import schema
from rollbook_storage.db.schema import HELD_OUT, OPEN, groups, payloads
from rollbook_storage.queues.flat_tasks import STAYED_FLAT, count_set_aside
from rollbook_storage.runs.retention import refuse_if_pruned
from rollbook_storage.store import Run

Line = dict[str, Any]
_PAGE = 500


@dataclass(frozen=True)
class Progress:
    status: str
    reason: str | None
    step: int
    workers: list[Line]
    queues: dict[str, int]  # open groups by status


def progress(run: Run) -> Progress:
    [state] = _lines(run, "SELECT status, reason, step FROM runs WHERE run = :run")
    workers = _lines(run, "SELECT * FROM workers WHERE run = :run ORDER BY role, worker_id")
    counts = (
        sa.select(groups.c.status, sa.func.count())
        .where(groups.c.run_id == run.id, groups.c.status.in_(OPEN))
        .group_by(groups.c.status)
    )
    with run.read() as db:
        found = dict(db.execute(counts).all())
    queues = {status: found[status] for status in OPEN if status in found}
    return Progress(**state, workers=workers, queues=queues)


def steps(run: Run, after: int = 0) -> list[Line]:
    query = "SELECT * FROM steps WHERE run = :run AND step > :after ORDER BY step"
    return _lines(run, query, after=after)


def step_metrics(run: Run, step: int) -> dict[str, float | None]:
    query = "SELECT name, value FROM metrics WHERE run = :run AND step = :step"
    return {line["name"]: line["value"] for line in _lines(run, query, step=step)}


def evals(run: Run, known: Collection[int] = ()) -> list[Line]:
    """Return the finished evaluations other than those with the `known` ids."""
    with run.read() as db:
        ids = db.scalars(sa.select(schema.evals.c.id).filter_by(run_id=run.id)).all()
    query = "SELECT * FROM evals WHERE run = :run AND eval_id = :id"
    return [line for i in sorted(ids) if i not in known for line in _lines(run, query, id=i)]


def trajectory_counts(run: Run) -> list[Line]:
    return _lines(
        run,
        """SELECT split, status, reason, count(*) AS trajectories FROM trajectories
           WHERE run = :run GROUP BY split, status, reason ORDER BY split DESC, 4 DESC""",
    )


def unusable_tasks(run: Run) -> list[Line]:
    """Count the tasks whose groups failed or stayed flat, by split and reason."""
    count = sa.func.count(groups.c.task_id.distinct()).label("tasks")
    query = (
        sa.select(schema.datasets.c.split, groups.c.reason, count)
        .select_from(groups.join(schema.tasks).join(schema.datasets))
        .where(groups.c.run_id == run.id, groups.c.status == "failed")
        .group_by(schema.datasets.c.split, groups.c.reason)
    )
    with run.read() as db:
        lines = [dict(line) for line in db.execute(query).mappings()]
        if flat := count_set_aside(db, run):
            lines.append({"split": "train", "reason": STAYED_FLAT, "tasks": flat})
    return lines


def count_held_out(run: Run) -> int:
    """Count the training tasks, posted ones included, that are skipped as they are held out."""
    query = sa.select(sa.func.count()).select_from(schema.tasks)
    with run.read() as db:
        return db.execute(query.filter_by(run_id=run.id, skip_reason=HELD_OUT)).scalar_one()


def before_and_after(run: Run, first_eval: int, last_eval: int, count: int) -> list[Line]:
    """Return the first held-out tasks with their completions in two evaluations."""
    return _lines(
        run,
        """SELECT t.prompt, t.answer, a.completion AS before, a.reward AS reward_before,
                  b.completion AS after, b.reward AS reward_after
           FROM trajectories a
           JOIN trajectories b ON b.task_id = a.task_id AND b.eval_id = :last
           JOIN tasks t ON t.task_id = a.task_id
           WHERE a.run = :run AND a.eval_id = :first ORDER BY a.task_id LIMIT :count""",
        first=first_eval,
        last=last_eval,
        count=count,
    )


def all_trajectories(run: Run) -> Iterator[tuple[Line, Trajectory]]:
    """Yield each line of the `trajectories` view, with its task's text, and the exact record."""
    refuse_if_pruned(run, "tokens", so="only their text is left. `rollbook sql --json` prints it")
    query = sa.text(
        """SELECT j.*, t.prompt, t.answer FROM trajectories j JOIN tasks t USING (task_id)
           WHERE j.trajectory_id IN :ids ORDER BY j.trajectory_id"""
    )
    # The ids come first, or SQLite would sort the rest of the run for every page.
    mine = sa.select(schema.trajectories.c.id).join(groups).where(groups.c.run_id == run.id)
    with run.read() as db:
        everyone = sorted(db.scalars(mine))
    for start in range(0, len(everyone), _PAGE):
        ids = everyone[start : start + _PAGE]
        stored = sa.select(payloads).where(payloads.c.trajectory_id.in_(ids))
        with run.read() as db:
            lines = db.execute(query.bindparams(sa.bindparam("ids", ids, expanding=True)))
            page = [dict(line) for line in lines.mappings()]
            data: dict[int, bytes] = dict(db.execute(stored).all())
        yield from ((line, trajectory_format.decode(data[line["trajectory_id"]])) for line in page)


def _lines(run: Run, query: str, **values: Any) -> list[Line]:
    with run.read() as db:
        result = db.execute(sa.text(query), {"run": run.name, **values})
        return [dict(line) for line in result.mappings()]


_RECENT_SCORES = 2000


def metric_series(run: Run) -> dict[str, list[float]]:
    """Return each metric's values, in the order of the steps that have one."""
    query = "SELECT name, value FROM metrics WHERE run = :run AND value IS NOT NULL ORDER BY step"
    series = defaultdict(list)
    with run.read() as db:
        for name, value in db.execute(sa.text(query), {"run": run.name}):
            series[name].append(value)
    return series


def recent_scores(run: Run) -> list[Line]:
    query = """SELECT function, error FROM scores WHERE run = :run AND counted = 1
               ORDER BY trajectory_id DESC LIMIT :most"""
    with run.read() as db:
        found = db.execute(sa.text(query), {"run": run.name, "most": _RECENT_SCORES})
        return [dict(line) for line in found.mappings()]


def restarts(run: Run) -> list[Line]:
    query = sa.text("SELECT role, reason FROM restarts WHERE run = :run ORDER BY at")
    with run.read() as db:
        return [dict(line) for line in db.execute(query, {"run": run.name}).mappings()]
