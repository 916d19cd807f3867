"""Which versions and checkpoints a run keeps. Clean-up deletes the blobs of all the others.

A run always keeps its newest checkpoints, those that end an epoch, the weights of its best version,
and whatever a worker is using. Its other checkpoints are its history: the steps to go back to.

The history has a budget in bytes. The best version's checkpoint has the first claim on it. When the
others exceed what is left, the one goes whose loss leaves the smallest gap. Of k checkpoints, there
is always one that leaves a gap of about 2/k of the run or less, so those that remain are spread
over the whole run, however long it gets.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_storage.db.columns import DbRow, Now
from rollbook_storage.db.schema import UNSCORED, versions, workers
from rollbook_storage.store import Run
from rollbook_storage.weights.best import best_versions
from rollbook_storage.weights.versions import is_unchecked, newest_whole, under_evaluation

LONGEST_HISTORY = 50  # checkpoints, however small, as clean-up looks at each after every step
EARLY_STEPS = (*range(2, 10, 2), *range(10, 51, 5))
_SMALL_IF_SO_MANY_FIT = 10


@dataclass(frozen=True)
class Retention:
    newest: int  # checkpoints
    history_bytes: int = 0
    best: bool = True

    def wants_extra_checkpoint(self, step: int, weight_bytes: int, *, is_evaluated: bool) -> bool:
        """Whether to save a step besides the regular ones, so that short runs have a history."""
        return self.is_small(weight_bytes) and (step in EARLY_STEPS or is_evaluated)

    def is_small(self, weight_bytes: int) -> bool:
        """A checkpoint is up to six times the size of the weights that samplers load."""
        return 0 < 6 * weight_bytes * _SMALL_IF_SO_MANY_FIT <= self.history_bytes


def release_old_versions(
    db: Connection, run: Run, retention: Retention, sizes: Mapping[str, int]
) -> set[str]:
    """Forget the files that are not kept, and return the digests still in use.

    `sizes` has the bytes of each blob.
    """
    run.lock_files(db, shared=False)
    mine = versions.c.run_id == run.id
    stored = sa.or_(versions.c.files.is_not(None), versions.c.checkpoint.is_not(None))
    rows = db.execute(sa.select(versions).where(mine, stored).order_by(versions.c.version)).all()
    live = workers.c.run_id == run.id, workers.c.expires_at > Now(), workers.c.version.is_not(None)
    pins = db.execute(sa.select(workers.c.role, workers.c.version).where(*live)).all()
    best = best_versions(db, run) if retention.best else set()

    # These versions keep their weights...
    needed = {newest_whole(db, run).number, *best, *(number for _, number in pins)}
    needed |= set(db.scalars(under_evaluation(run.id, *UNSCORED)))
    needed |= set(db.scalars(sa.select(versions.c.version).where(mine, is_unchecked())))
    weights = {d for row in rows if row.version in needed for d in (row.files or {}).values()}
    # ...and these their checkpoints too.
    checkpoints = [row for row in rows if row.checkpoint and not row.abandoned]
    reasons = {number: "in_use" for role, number in pins if role == "exporter"}
    reasons |= {row.version: "newest" for row in checkpoints[-retention.newest :]}
    reasons |= {row.version: "epoch" for row in checkpoints if row.epochs is not None}
    required = weights | _digests(row for row in rows if row.version in reasons)
    if retention.history_bytes:
        costs = {digest: size for digest, size in sizes.items() if digest not in required}
        reasons |= _history(checkpoints, reasons, best, costs, retention.history_bytes)

    counted: set[str] = set()
    for row in reversed(rows):
        values: dict[str, object] = {"checkpoint": None, "kept_for": None, "kept_bytes": None}
        if row.version in reasons and row.checkpoint:
            own = _digests([row]) - counted
            values = {"kept_for": reasons[row.version], "kept_bytes": _total(own, sizes)}
            counted |= own
        elif row.version not in needed:
            values |= {"files": None, "probe": None}
        if any(getattr(row, name) != value for name, value in values.items()):
            db.execute(versions.update().where(mine, versions.c.version == row.version), values)
    return weights | counted


def _history(
    checkpoints: Sequence[DbRow],
    required: Collection[int],
    best: Collection[int],
    costs: Mapping[str, int],
    budget: int,
) -> dict[int, str]:
    """Return the versions whose checkpoints the budget pays for, and why."""
    by_step = {row.step: row for row in checkpoints}

    def fits(steps: list[int]) -> bool:
        cost = _total(_digests(by_step[step] for step in steps), costs)
        return cost <= budget and len(steps) <= LONGEST_HISTORY

    fixed = {step for step, row in by_step.items() if row.version in required}
    first: list[int] = []
    for step, row in by_step.items():
        if row.version in best and step not in fixed and fits([*first, step]):
            first.append(step)
    others = thin(list(by_step), fixed.union(first), lambda steps: fits([*first, *steps]))
    reasons = dict.fromkeys(others, "history") | dict.fromkeys(first, "best")
    return {by_step[step].version: reason for step, reason in reasons.items()}


def thin(steps: list[int], fixed: Collection[int], fits: Callable[[list[int]], bool]) -> list[int]:
    """Drop steps until those that are not `fixed` fit, and return these.

    The steps are in order, and the last is fixed.
    """
    kept = [0, *steps]
    while (history := [step for step in kept[1:] if step not in fixed]) and not fits(history):
        gaps = {step: kept[i + 1] - kept[i - 1] for i, step in enumerate(kept) if step in history}
        # The run goes on, and widens the last gap. Were that not counted, a history of one
        # checkpoint would stay at the run's beginning.
        gaps[history[-1]] *= 2
        kept.remove(min(gaps, key=gaps.__getitem__))
    return history


def _digests(rows: Iterable[DbRow]) -> set[str]:
    manifests = (manifest or {} for row in rows for manifest in (row.files, row.checkpoint))
    return {digest for manifest in manifests for digest in manifest.values()}


def _total(digests: Iterable[str], sizes: Mapping[str, int]) -> int:
    return sum(sizes.get(digest, 0) for digest in digests)
