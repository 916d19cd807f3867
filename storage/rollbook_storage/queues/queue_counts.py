"""A run's open groups, counted in one statement: all that admission needs to know of them."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_storage.db.schema import LEASED, OPEN, evals, groups, runs, versions
from rollbook_storage.queues.leases import is_expired
from rollbook_storage.queues.staleness import AdmittedGroup, StalenessBudget
from rollbook_storage.store import Run


@dataclass
class QueueCounts:
    """The run as a sampler that holds one version finds it."""

    is_open: bool  # the run is not paused, and the version is not abandoned
    policy_step: int
    done: int  # steps
    expired: int = 0  # leases
    held_out: int = 0  # queued for this version
    repairs: int = 0  # queued for more rollouts
    drawn: int = 0  # queued, and without a seat
    unused: int = 0  # seated, and not yet trained on
    replays: list[AdmittedGroup] = field(default_factory=list)

    def room(self, staleness_budget: StalenessBudget | None) -> int:
        if staleness_budget is None:
            return 0
        return max(
            0, staleness_budget.room(self.replays, self.done, self.policy_step) - self.unused
        )


def count_queue(db: Connection | None, run: Run, version: int) -> QueueCounts:
    """Count within a transaction, or without one."""
    if db is None:
        rows = run.store.database.run_alone(_query(run.id), version=version)
    else:
        rows = db.execute(_query(run.id), {"version": version}).all()
    first = rows[0]
    counts = QueueCounts(
        first.run_status != "paused" and not first.abandoned, first.step, first.done
    )
    for row in rows:
        if row.size is None:  # no group is open
            continue
        is_queued = row.status == "queued"
        counts.expired += row.size if row.status in LEASED and row.is_expired else 0
        if row.eval_id is not None:
            counts.held_out += row.size if is_queued and row.eval_version == version else 0
        elif is_queued and not row.is_repair:
            counts.drawn += row.size
        elif row.trained_count:
            counts.replays += [
                AdmittedGroup(0, 0, True, row.trained_count, row.trained_step)
            ] * row.size
        else:
            counts.unused += row.size
        counts.repairs += row.size if is_queued and row.is_repair else 0
    return counts


@cache  # building it takes longer than running it
def _query(run_id: int) -> sa.Select[Any]:
    kinds = (
        *groups.c["status", "eval_id", "trained_count", "trained_step"],
        groups.c.missing.is_not(None).label("is_repair"),
        is_expired(run_id).label("is_expired"),
    )
    counted = (
        sa.select(*kinds, sa.func.count().label("size"))
        .where(groups.c.run_id == run_id, groups.c.status.in_(OPEN), ~groups.c.given)
        .group_by(*kinds)
        .subquery()
    )
    newest = versions.alias()
    done = sa.select(newest.c.step).where(newest.c.run_id == run_id, ~newest.c.abandoned)
    eval_version = sa.select(evals.c.version).where(evals.c.id == counted.c.eval_id)
    return (
        sa.select(
            runs.c.status.label("run_status"),
            *versions.c["step", "abandoned"],
            done.order_by(newest.c.version.desc()).limit(1).scalar_subquery().label("done"),
            eval_version.scalar_subquery().label("eval_version"),
            counted,
        )
        .select_from(runs.join(versions).outerjoin(counted, sa.true()))
        .where(runs.c.id == run_id, versions.c.version == sa.bindparam("version"))
    )
