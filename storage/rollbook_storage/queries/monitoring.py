"""The numbers behind `/metrics` and `status`. They come from rows, so no worker needs a port."""

from collections import Counter
from dataclasses import dataclass, field

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_storage.db import schema
from rollbook_storage.db.columns import Column, DbRow, Expression, Now
from rollbook_storage.db.schema import (
    RUN_FINISHED,
    UNREADY,
    groups,
    scores,
    tool_calls,
    trajectories,
)
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.store import Run, Store

_WATCHED_SECONDS = 24 * 3600
_GROUP_IDS = (groups.c.id, trajectories.c.group_id)
_MAX_ID = 2**63 - 1


@dataclass
class RunTotals:
    """A run's totals. Groups that can no longer change are counted once, and never read again."""

    _counted_to: int = 0
    _final: Counter[tuple[str, ...]] = field(default_factory=Counter)

    def totals(self, run: Run) -> dict[tuple[str, ...], int]:
        """Return counts by what is counted, followed by the values of its labels."""
        with run.read() as db:
            last_final = _last_final_group(db, run, self._counted_to)
            newly_final = _count(db, run, self._counted_to + 1, last_final)
            totals = _count(db, run, last_final + 1, _MAX_ID)
        self._final.update(newly_final)
        self._counted_to = last_final
        totals.update(self._final)
        return totals


def watched_runs(store: Store) -> list[str]:
    """Return the runs that have workers, or have started or taken a step in the last day."""
    runs, versions, workers = schema.runs, schema.versions, schema.workers
    live = sa.exists().where(workers.c.run_id == runs.c.id, workers.c.expires_at > Now())
    newest = sa.select(versions.c.created_at).where(versions.c.run_id == runs.c.id)
    last_step = newest.order_by(versions.c.version.desc()).limit(1).scalar_subquery()
    query = sa.select(runs.c.name).where(sa.or_(live, last_step > Now() - _WATCHED_SECONDS))
    with store.database.read() as db:
        return list(db.scalars(query.order_by(runs.c.id)))


def dated_runs(store: Store) -> list[tuple[Run, float]]:
    """Return every run, with the time at which it was made."""
    query = sa.select(*schema.runs.c["id", "name", "blob_prefix", "created_at"]).order_by("id")
    with store.database.read() as db:
        return [(Run(store, *key), created_at) for *key, created_at in db.execute(query)]


def kept_steps(run: Run) -> list[RowDict]:
    query = sa.text("SELECT step, reason, bytes FROM kept_steps WHERE run = :run ORDER BY step")
    with run.read() as db:
        return [dict(row) for row in db.execute(query, {"run": run.name}).mappings()]


def step_totals(run: Run) -> tuple[int, int]:
    """Return trained tokens and skipped steps. Abandoned steps count, so that neither falls."""
    steps = schema.steps
    sums = sa.func.sum(steps.c.trained_tokens), sa.func.count(steps.c.skip_reason)
    with run.read() as db:
        tokens, skipped = db.execute(sa.select(*sums).where(schema.is_own_step(run.id))).one()
    return int(tokens or 0), skipped


def restart_counts(run: Run) -> dict[str, int]:
    query = sa.select(schema.restarts.c.role, sa.func.count()).filter_by(run_id=run.id)
    with run.read() as db:
        return dict(db.execute(query.group_by(schema.restarts.c.role)).all())


def undrawn_tasks(run: Run) -> int:
    """Count the training tasks that have yet to be sampled for the first time."""
    tasks, datasets = schema.tasks, schema.datasets
    training = sa.select(datasets.c.id).where(
        datasets.c.run_id == run.id, datasets.c.split.not_in(("eval", "given"))
    )
    query = sa.select(sa.func.count()).where(
        tasks.c.dataset_id.in_(training), tasks.c.epoch == 0, tasks.c.skip_reason.is_(None)
    )
    with run.read() as db:
        return int(db.execute(query).scalar_one())


def _last_final_group(db: Connection, run: Run, known: int) -> int:
    """Return the id up to which no group will gain a rollout or a score."""
    # A scored group may be sent back for more rollouts, and a finished run may be extended.
    is_open = sa.or_(groups.c.status.in_(UNREADY), groups.c.reason == RUN_FINISHED)
    bounds = sa.func.min(sa.case((is_open, groups.c.id))), sa.func.max(groups.c.id)
    query = sa.select(*bounds).where(groups.c.run_id == run.id, groups.c.id > known)
    first_open, last = db.execute(query).one()
    return int(first_open - 1 if first_open else last or known)


def _count(db: Connection, run: Run, first_group: int, last_group: int) -> Counter[tuple[str, ...]]:
    which = [groups.c.run_id == run.id, ~groups.c.given]
    which += [column.between(first_group, last_group) for column in _GROUP_IDS]

    def grouped(source: sa.FromClause, by: Column, *sums: Expression) -> list[DbRow]:
        query = sa.select(by, sa.func.count(), *sums).select_from(source).where(*which)
        return list(db.execute(query.group_by(by)))

    rollouts, found = groups.join(trajectories), Counter[tuple[str, ...]]()
    tokens = sa.func.sum(trajectories.c.completion_tokens)
    for ending, number, sampled in grouped(rollouts, trajectories.c.ending, tokens):
        found["trajectories", ending] = number
        found["sampled_tokens",] += int(sampled)
    errors = sa.func.count(scores.c.error)
    for function, number, failed in grouped(rollouts.join(scores), scores.c.function, errors):
        found["scores", function], found["score_errors", function] = number, failed
    for failure, number in grouped(rollouts.join(tool_calls), tool_calls.c.failure):
        found["tool_calls",] += number
        if failure:
            found["tool_errors", failure] = number
    return found
