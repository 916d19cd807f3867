"""A run's open groups, counted in one statement: all that admission needs to know of them.

Samplers ask this whenever they wake, and again under the run's lock, so it must cost the same
however many groups are in flight.
"""

from dataclasses import dataclass, field
from functools import cache

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_storage.db.columns import Query
from rollbook_storage.db.schema import LEASED, OPEN, evals, groups, runs, versions
from rollbook_storage.queues.leases import is_expired
from rollbook_storage.queues.staleness import AdmittedGroup, StalenessBudget
from rollbook_storage.store import Run


@dataclass
class QueueCounts:
    """The run as a sampler that holds one version finds it."""

    is_open: bool  # the run is not paused, and the version is not abandoned
    policy_step: int  # of that version
    steps_done: int
    expired_leases: int = 0
    eval_groups: int = 0  # queued for this version
    resamples: int = 0  # queued again, for rollouts in place of failed ones
    unadmitted: int = 0  # queued, and without a batch slot
    untrained: int = 0  # admitted, and not yet trained on
    replays: list[AdmittedGroup] = field(default_factory=list)  # trained on, with uses left

    def admissible(self, budget: StalenessBudget | None) -> int:
        """Return how many more training groups the sampler may start."""
        if budget is None:
            return 0
        free_slots = budget.admissible(self.replays, self.steps_done, self.policy_step)
        return max(0, free_slots - self.untrained)


def count_queue(db: Connection | None, run: Run, version: int) -> QueueCounts:
    """Count within a transaction, or without one."""
    if db is None:
        rows = run.store.database.run_alone(_query(run.id), version=version)
    else:
        rows = db.execute(_query(run.id), {"version": version}).all()
    first = rows[0]
    is_open = first.run_status != "paused" and not first.abandoned
    counts = QueueCounts(is_open, first.step, first.done)
    for row in rows:
        if row.size is None:  # no group is open
            continue
        is_queued = row.status == "queued"
        if row.status in LEASED and row.is_expired:
            counts.expired_leases += row.size
        if is_queued and row.is_resample:
            counts.resamples += row.size
        if row.eval_id is not None:
            if is_queued and row.eval_version == version:
                counts.eval_groups += row.size
        elif is_queued and not row.is_resample:
            counts.unadmitted += row.size
        elif row.trained_count:
            # Only its uses matter to the slots that it books, not its id or its age.
            replay = AdmittedGroup(0, 0, True, row.trained_count, row.trained_step)
            counts.replays += [replay] * row.size
        else:
            counts.untrained += row.size
    return counts


@cache  # building it takes longer than running it
def _query(run_id: int) -> Query:
    kinds = (
        *groups.c["status", "eval_id", "trained_count", "trained_step"],
        groups.c.missing.is_not(None).label("is_resample"),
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
