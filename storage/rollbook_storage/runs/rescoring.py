"""Replacing a stopped run's rewards.

New scores are stored uncounted as they come. One last transaction makes them count, so a run
never holds rewards of two kinds, and an interrupted rescoring loses little work.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import LeaseLostError, RunError, StoreError
from rollbook_core.types import NO_SCORE, Score, Verdict
from rollbook_storage.db.bulk import batched
from rollbook_storage.db.schema import evals, groups, payloads, scores, trajectories
from rollbook_storage.queues.groups import Group, Record, load_groups
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.runs.retention import pruned_parts
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run, insert
from rollbook_storage.weights.versions import newest_checkpoint

_GROUPS_PER_PAGE = 128
_ROWS_PER_WRITE = 1000


@dataclass(frozen=True)
class StoredGroup:
    group: Group
    status: str
    trained_step: int | None
    scores: Mapping[int, list[tuple[Score, bool]]]  # by trajectory, and whether each counts

    @property
    def scorable(self) -> list[int]:
        """The indices of all records but those that were set aside without being scored."""
        return [
            index
            for index, record in enumerate(self.group.records)
            if record.reward is not None or record.left_out in (None, NO_SCORE)
        ]

    def counted(self, record: Record) -> list[Score]:
        return [score for score, counts in self.scores.get(record.id, ()) if counts]


def stored_groups(run: Run) -> Iterator[StoredGroup]:
    """Yield the groups that the run sampled and has not pruned, with every score they ever had."""
    sampled = sa.exists().where(
        trajectories.c.group_id == groups.c.id, payloads.c.trajectory_id == trajectories.c.id
    )
    query = (
        sa.select(*groups.c["id", "status", "trained_step"])
        .where(groups.c.run_id == run.id, ~groups.c.given, sampled)
        .order_by(groups.c.id)
        .limit(_GROUPS_PER_PAGE)
    )
    after = 0
    while True:
        with run.read() as db:
            page = db.execute(query.where(groups.c.id > after)).all()
            ids = [row.id for row in page]
            found, known = load_groups(db, ids), _scores_of(db, ids)
        if not page:
            return
        for row, group in zip(page, found, strict=True):
            yield StoredGroup(group, row.status, row.trained_step, known)
        after = ids[-1]


def outdated_functions(run: Run, versions: Mapping[str, str]) -> set[str]:
    """Return the functions whose counted scores have none of these versions and can be redone."""
    kept = sa.exists().where(payloads.c.trajectory_id == scores.c.trajectory_id)
    query = _outdated(run, versions).with_only_columns(scores.c.function).where(kept).distinct()
    with run.read() as db:
        return set(db.scalars(query))


def take_outdated_off_curve(run: Run, versions: Mapping[str, str]) -> None:
    """An evaluation whose tokens were pruned keeps its old scores, so it is not compared."""
    if "tokens" in pruned_parts(run):
        outdated = _outdated(run, versions).where(scores.c.function.in_(versions))
        with run.write() as db:
            _take_off_curve(db, outdated)


def _take_off_curve(db: Connection, eval_ids: sa.Select[int]) -> None:
    theirs = evals.update().where(evals.c.id.in_(eval_ids))
    db.execute(theirs.values(settings={"rewards": "outdated"}, on_curve=False))


def _pruned_evals(run: Run) -> sa.Select[int]:
    return (
        sa.select(groups.c.eval_id)
        .select_from(groups.join(trajectories).outerjoin(payloads))
        .where(groups.c.run_id == run.id, groups.c.eval_id > 0, payloads.c.trajectory_id.is_(None))
    )


def _outdated(run: Run, versions: Mapping[str, str]) -> sa.Select[int]:
    is_current = sa.tuple_(scores.c.function, scores.c.version).in_(list(versions.items()))
    return (
        sa.select(groups.c.eval_id)
        .select_from(groups.join(trajectories).join(scores))
        .where(groups.c.run_id == run.id, scores.c.counted, ~is_current)
    )


@contextmanager
def as_driver(run: Run) -> Iterator[WorkerSession]:
    """Hold the run as its driver does, so that it can neither be live nor be resumed meanwhile."""
    with WorkerSession(run, "driver") as session:
        try:
            Lifecycle(session).become_driver()
        except RunError:
            raise RunError(
                f"Run {run.name} is live, and its rewards cannot change under it. Stop it first."
            ) from None
        yield session


@contextmanager
def rescoring(driver: WorkerSession) -> Iterator["Rescoring"]:
    """Yield a writer whose staged scores are kept for the next attempt if this one fails."""
    writer = Rescoring(driver)
    try:
        yield writer
    except BaseException:
        with suppress(StoreError):
            writer.flush()
        raise


class Rescoring:
    """Collects new verdicts with `stage`, and makes them all count at once with `apply`."""

    def __init__(self, session: WorkerSession) -> None:
        self._session, self._run = session, session.run
        with self._run.read() as db:
            self._checkpoint_step = newest_checkpoint(db, self._run).step
        self._unwritten: list[dict[str, object]] = []
        self._rewards: list[tuple[int, float | None, str | None]] = []
        # Trajectory ids, by a function, its version, and whether that is to count for them.
        self._counts: dict[tuple[str, str, bool], list[int]] = defaultdict(list)
        self._reopened: list[int] = []

    def stage(self, stored: StoredGroup, verdicts: Mapping[int, Verdict]) -> None:
        """Keep a group's new verdicts, by record index, without changing what counts."""
        records = stored.group.records
        changed = False
        for index, verdict in verdicts.items():
            record = records[index]
            # The same sum may have other terms, which advantages can depend on.
            changed |= self._stage_scores(stored, record, verdict.scores)
            left_out = self._left_out(stored, record, verdict.reward)
            if (verdict.reward, left_out) != (record.reward, record.left_out):
                self._rewards.append((record.id, verdict.reward, left_out))
                changed = True
        if changed and stored.status in ("scored", "ready") and stored.trained_step is None:
            self._reopened.append(stored.group.id)
        if len(self._unwritten) >= _ROWS_PER_WRITE:
            self.flush()

    def flush(self) -> None:
        if not self._unwritten:
            return
        with self._fenced() as db:
            new = insert(db, scores).values(counted=False)
            retried = {name: new.excluded[name] for name in ("value", "error", "logged", "by_turn")}
            upsert = new.on_conflict_do_update(index_elements=scores.primary_key, set_=retried)
            db.execute(upsert, self._unwritten)
        self._unwritten = []

    def apply(self, rewards: Sequence[Sequence[object]]) -> int:
        """Make the staged verdicts the run's own.

        `rewards` describes the new functions in the run's identity. Return how many groups need
        new advantages.
        """
        self.flush()
        with self._fenced() as db:
            for (function, version, counted), ids in self._counts.items():
                update = scores.update().filter_by(function=function, version=version)
                for chunk in batched(ids, _ROWS_PER_WRITE):
                    db.execute(
                        update.where(scores.c.trajectory_id.in_(chunk)), {"counted": counted}
                    )
            for changes in batched(self._rewards, _ROWS_PER_WRITE):
                db.execute(
                    trajectories.update().where(trajectories.c.id == sa.bindparam("record")),
                    [{"record": i, "reward": new, "left_out": why} for i, new, why in changes],
                )
            for chunk in batched(self._reopened, _ROWS_PER_WRITE):
                _reopen(db, chunk)
            identity = self._run.lock(db).identity
            if identity.get("rewards") != rewards:
                _take_off_curve(db, _pruned_evals(self._run))
            self._run.update(db, identity=identity | {"rewards": rewards})
        return len(self._reopened)

    def _stage_scores(self, stored: StoredGroup, record: Record, new: Sequence[Score]) -> bool:
        """Return whether other scores are to count than before."""
        old = {score for score, _ in stored.scores.get(record.id, ())}
        self._unwritten += [{"trajectory_id": record.id, **vars(s)} for s in new if s not in old]
        before = {(score.function, score.version) for score in stored.counted(record)}
        after = {(score.function, score.version) for score in new}
        for key in before ^ after:
            self._counts[*key, key in after].append(record.id)
        return before != after

    def _left_out(self, stored: StoredGroup, record: Record, reward: float | None) -> str | None:
        step = stored.trained_step
        # Steps after the checkpoint are undone on resume, and the learner must then skip it.
        if reward is None and (step is None or step > self._checkpoint_step):
            return NO_SCORE
        # Once a group is trained, `left_out` is history: it says what that step used.
        return None if step is None and record.left_out == NO_SCORE else record.left_out

    @contextmanager
    def _fenced(self) -> Iterator[Connection]:
        with self._run.write() as db:
            if self._run.lock(db).driver_id != self._session.id:
                raise LeaseLostError(f"Run {self._run.name} was resumed, so no reward was changed.")
            yield db


def _scores_of(db: Connection, group_ids: list[int]) -> dict[int, list[tuple[Score, bool]]]:
    query = sa.select(scores).join(trajectories).where(trajectories.c.group_id.in_(group_ids))
    found = defaultdict(list)
    for row in db.execute(query):
        score = Score(row.function, row.version, row.value, row.error, by_turn=row.by_turn)
        found[row.trajectory_id].append((score, row.counted))
    return found


def _reopen(db: Connection, group_ids: Sequence[int]) -> None:
    db.execute(
        groups.update()
        .where(groups.c.id.in_(group_ids))
        .values(status="scored", reason=None, settled_step=None)
    )
    db.execute(
        trajectories.update()
        .where(trajectories.c.group_id.in_(group_ids))
        .values(advantage=None)
        .values(left_out=sa.case((trajectories.c.reward.is_(None), trajectories.c.left_out)))
    )
