"""Policy versions and checkpoints: finding them, holding them and fetching them."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_core.errors import StoreError
from rollbook_core.types import MediaItem, Probe, Weights
from rollbook_storage.blobs import Manifest
from rollbook_storage.db.columns import Now
from rollbook_storage.db.notifications import notify
from rollbook_storage.db.schema import evals, groups, metrics, steps, versions
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run, insert
from rollbook_storage.weights import registry
from rollbook_storage.weights.transport import WEIGHTS, Held

_STEPS = sa.select(versions.c.version, versions.c.step).where(
    versions.c.run_id == sa.bindparam("run"),
    versions.c.version.in_(sa.bindparam("numbers", expanding=True)),
)


@dataclass(frozen=True)
class Version:
    number: int
    step: int
    kind: Literal["full", "lora"] | None  # None is the model as named
    files: Manifest | None
    checkpoint: Manifest | None
    probe: Probe | None
    abandoned: bool
    epochs: int | None = None  # set if it is kept as the end of this many


def find_version(db: Connection, run: Run, number: int) -> Version:
    query = sa.select(versions).filter_by(run_id=run.id, version=number)
    return _version(db.execute(query).one())


def newest_version(db: Connection, run: Run, *conditions: ColumnElement[bool]) -> Version:
    """Return the newest surviving version that meets the conditions, or else version 0."""
    query = sa.select(versions).where(_surviving(run), *conditions)
    row = db.execute(query.order_by(versions.c.version.desc()).limit(1)).first()
    return _version(row) if row else find_version(db, run, 0)


def newest_checkpoint(db: Connection, run: Run) -> Version:
    return newest_version(db, run, versions.c.checkpoint.is_not(None))


def first_version(run: Run) -> Version | None:
    """Return the one that the run began from, unless it is a branch's and was cleaned up."""
    with run.read() as db:
        step = run.row(db).parent_step or 0
        first = newest_version(db, run, versions.c.step == step, _has_weights())
    return first if first.step == step else None


def stored_version(run: Run, step: int | None = None) -> Version:
    """Return the surviving version after `step`, or the newest, if its weights are still kept."""
    with run.read() as db:
        return _stored(db, run, step)


def kept_steps(run: Run) -> list[int]:
    """Return the steps that a branch can start from, in order."""
    query = sa.text("SELECT step FROM kept_steps WHERE run = :run ORDER BY step")
    with run.read() as db:
        return list(db.scalars(query, {"run": run.name}))


def step_of_epoch(run: Run, epoch: int) -> int:
    """Return the step whose checkpoint was kept at the end of an epoch, counted from 1."""
    query = sa.select(versions.c.epochs, versions.c.step).where(_surviving(run))
    with run.read() as db:
        by_epoch = dict(db.execute(query.where(versions.c.epochs.is_not(None))).all())
    if not (ended := [number for number in by_epoch if number >= epoch >= 1]):
        has = f"Its last is epoch {max(by_epoch)}" if by_epoch else "Set learner.save_each_epoch"
        raise StoreError(f"Run {run.name} has no checkpoint for epoch {epoch}. {has}.")
    return int(by_epoch[min(ended)])  # one step may end several short epochs


@contextmanager
def held_version(run: Run, step: int | None = None) -> Iterator[Version]:
    """Yield a stored version, and keep a live run from cleaning it up meanwhile."""
    with WorkerSession(run, "exporter") as member:
        with run.write() as db:
            run.lock(db)
            version = _stored(db, run, step)
            member.update(db, version=version.number)
        yield version


def wanted_version(run: Run) -> int:
    """Return the version a sampler should hold: the oldest with duties left, else the newest."""
    return int(run.store.database.run_alone(_wanted(run.id))[0][0])


def pin_wanted_version(member: WorkerSession) -> Version:
    """Return the wanted version, which is then kept until this worker pins another or leaves."""
    run = member.run
    with run.write() as db:
        run.lock_files(db, shared=True)
        version = find_version(db, run, db.execute(_wanted(run.id)).scalar_one())
        member.update(db, version=version.number)
    return version


def record_gap(run: Run, number: int, gap: float) -> None:
    larger = sa.or_(versions.c.gap.is_(None), versions.c.gap < gap)
    newer = sa.exists().where(versions.c.run_id == run.id, versions.c.version > number)
    with run.write() as db:
        update = versions.update().filter_by(run_id=run.id, version=number).where(larger)
        # Every sampler reports on every version, and it is news only if it lets them move on.
        if db.execute(update.values(gap=gap)).rowcount and db.scalar(sa.select(newer)):
            notify(db, run.id, "sampler")


def drop_probe(run: Run, number: int) -> None:
    """Let samplers move on from a version without a verdict on its log-probs."""
    with run.change("sampler") as db:
        update = versions.update().filter_by(run_id=run.id, version=number, gap=None)
        db.execute(update.values(probe=None))


def is_abandoned(run: Run, number: int) -> bool:
    query = sa.select(versions.c.abandoned).filter_by(run_id=run.id, version=number)
    return bool(run.store.database.run_alone(query)[0][0])


def record_metrics(db: Connection, run: Run, number: int, values: Mapping[str, float]) -> None:
    """Add to the metrics of the step that made a version. The first value of a name stays."""
    step = sa.select(steps.c.id).filter_by(run_id=run.id, version=number).scalar_subquery()
    rows = [{"step_id": step, "name": name, "value": value} for name, value in values.items()]
    db.execute(insert(db, metrics).values(rows).on_conflict_do_nothing())


def record_load(run: Run, number: int, pause: float, uptime: float) -> None:
    """Note that a sampler has drawn its first token from a version, which paused it so long."""
    age = sa.select(Now() - versions.c.created_at).filter_by(run_id=run.id, version=number)
    with run.write() as db:
        seconds = db.scalar(age.where(versions.c.step > 0))
        # An older version has been waiting for the sampler to start, perhaps for days.
        if seconds is not None and seconds < uptime:
            values = {"seconds/commit_to_token": seconds, "seconds/sampler_pause": pause}
            record_metrics(db, run, number, values)


def is_unchecked() -> ColumnElement[bool]:
    return sa.and_(versions.c.gap.is_(None), versions.c.probe.is_not(None), ~versions.c.abandoned)


@contextmanager
def scratch_folder(run: Run) -> Iterator[Path]:
    """A folder beside the run's blobs if this node has them, so that files move by link."""
    parent = run.scratch
    folder = Path(tempfile.mkdtemp(prefix="rollbook-", dir=parent if parent.is_dir() else None))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def fetch_weights(
    run: Run, version: Version, folder: Path, held: Held | None = None
) -> Weights | None:
    if version.kind is None:
        return None
    assert version.files is not None, "only a pinned or newest version may be fetched"
    is_patch = registry.receive(run.blobs, version.files, folder, held)
    return Weights("patch" if is_patch else version.kind, folder)


def masters_in(checkpoint: Manifest | None) -> Manifest:
    """Return a checkpoint's float32 weights, which can stand in for those of its version."""
    inside = {k: v for k, v in (checkpoint or {}).items() if k.startswith(f"{WEIGHTS}/")}
    return {name.removeprefix(f"{WEIGHTS}/"): digest for name, digest in inside.items()}


def steps_behind(run: Run, numbers: set[int]) -> dict[int, int]:
    """Return how many steps lie behind each of these versions."""
    with run.read() as db:
        return steps_of(db, run, numbers)


def steps_of(db: Connection, run: Run, numbers: Iterable[int]) -> dict[int, int]:
    return dict(db.execute(_STEPS, {"run": run.id, "numbers": list(set(numbers))}).all())


def _stored(db: Connection, run: Run, step: int | None) -> Version:
    if step is None:
        return newest_whole(db, run)
    kept = sa.select(versions).where(_surviving(run), _has_weights()).order_by(versions.c.step)
    by_step = {row.step: _version(row) for row in db.execute(kept)}
    if step not in by_step:
        listed = ", ".join(map(str, by_step))
        raise StoreError(f"Run {run.name} has no weights for step {step}. It has steps {listed}.")
    return by_step[step]


@cache  # every sampler asks whenever it is woken
def _wanted(run_id: int) -> sa.Select[Any]:
    mine = sa.select(versions.c.version).where(versions.c.run_id == run_id)
    duties = sa.union_all(mine.where(is_unchecked()), under_evaluation(run_id, "queued")).subquery()
    whole = mine.where(~versions.c.abandoned, _has_weights()).order_by(versions.c.version.desc())
    oldest_duty = sa.select(sa.func.min(duties.c.version)).scalar_subquery()
    return sa.select(sa.func.coalesce(oldest_duty, whole.limit(1).scalar_subquery(), 0))


def newest_whole(db: Connection, run: Run) -> Version:
    """A step commits before its weights are stored, and until then its version has no files."""
    return newest_version(db, run, _has_weights())


def under_evaluation(run_id: int, *statuses: str) -> sa.Select[Any]:
    # `+ 0` stops planners from going through the groups of every past evaluation.
    open_groups = sa.select(groups.c.eval_id + 0).where(
        groups.c.run_id == run_id, groups.c.status.in_(statuses)
    )
    return sa.select(evals.c.version).where(evals.c.id.in_(open_groups))


def _surviving(run: Run) -> ColumnElement[bool]:
    return sa.and_(versions.c.run_id == run.id, ~versions.c.abandoned)


def _has_weights() -> ColumnElement[bool]:
    return sa.or_(versions.c.files.is_not(None), versions.c.kind.is_(None))


def _version(row: sa.Row[Any]) -> Version:
    probe = None
    if row.probe:
        probe = Probe(**row.probe | {"pictures": tuple(map(MediaItem.of, row.probe["pictures"]))})
    return Version(
        row.version, row.step, row.kind, row.files, row.checkpoint, probe, row.abandoned, row.epochs
    )
