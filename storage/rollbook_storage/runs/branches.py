"""Starting a run from a kept step of another, its parent, which may be in another store.

A branch gets its own copy of all that it needs, so it never looks at the parent again:

- The step's weights and checkpoint, as blobs of its own.
- The rows of the versions, steps and configs that led there, under the same numbers. So it rolls
  back, is audited and describes its model like a run that took those steps itself. The views leave
  them out, and their rollouts stay with the parent.
- The keys of the tasks that trained those weights, which can then never count as held out.
- Its place in the data; see `data_position`.

The blobs come first, and one transaction then writes every row. A start that is cut short leaves a
run that has not started.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.errors import StoreError
from rollbook_storage.db.bulk import batched
from rollbook_storage.db.columns import DbRow, JsonObject, Query
from rollbook_storage.db.schema import configs, metrics, steps, versions
from rollbook_storage.queues import held_out
from rollbook_storage.runs.configs import count_added, count_posted
from rollbook_storage.runs.data_position import Changes, DataPosition, copy_row
from rollbook_storage.runs.retention import idle_seconds, refuse_if_pruned
from rollbook_storage.store import Run
from rollbook_storage.weights.versions import (
    Version,
    held_version,
    kept_steps,
    scratch_folder,
    stored_version,
)

_ROWS_PER_INSERT = 1000


@dataclass(frozen=True)
class Ancestor:
    run: str
    step: int  # the last of its steps that the branch has
    # The tasks that its own steps had trained on by then, and that no config names.
    posted: int
    added: list[tuple[int, int]]  # the step after which they were added, and how many


def ancestors(run: Run) -> list[Ancestor]:
    """Return the runs that a branch descends from, its parent last."""
    return [Ancestor(**each) for each in run.row().ancestors or ()]


def require_kept(run: Run, step: int) -> None:
    if step not in (kept := kept_steps(run)):
        if step > 0:
            refuse_if_pruned(run, "weights", consequence="it has no checkpoint to branch from")
        row = run.row()
        earlier = f" Steps before {row.parent_step} are its parent's, {row.parent}."
        raise StoreError(
            f"Run {run.name} has no checkpoint for step {step}. "
            f"It has kept steps {', '.join(map(str, kept))}."
            + (earlier if step < (row.parent_step or 0) else "")
        )


def config_at(run: Run, step: int) -> JsonObject:
    """Return the config that trained a step. For step 0, it is the one that trained step 1."""
    trained = _surviving_steps(run, max(step, 1)).order_by(None).order_by(steps.c.step.desc())
    newest = trained.with_only_columns(steps.c.config_id).limit(1).scalar_subquery()
    with run.read() as db:
        config = db.scalar(sa.select(configs.c.config).where(configs.c.id == newest))
        return config or run.row(db).config


def start_branch(
    run: Run,
    parent: Run,
    step: int,
    changes: Changes,
    record: Mapping[str, JsonObject],
    start: held_out.TrainedTasks | None = None,
) -> None:
    """Make a run that has stored its tasks, and done nothing else, go on from the parent's step.

    `record` is its `config` and its `identity`. `start` is what trained the parent's start model.
    """
    with _held(parent, step) as version:
        _copy_weights(parent, run, version)
    trained, config = held_out.trained_tasks(parent, step), config_at(parent, step)
    unnamed = count_posted(parent, step), list(count_added(parent, step).items())
    lineage = [*ancestors(parent), Ancestor(parent.name, step, *unnamed)]
    with parent.read() as source:
        position = DataPosition(source, parent, step, config, changes)
        copy_pictures(parent, run, position.pictures())
        with run.change() as db:
            run.lock(db)
            position.write(db, run, _copy_history(source, parent, db, run, version))
            held_out.inherit(db, run, trained)
            held_out.inherit(db, run, start or {})
            origin = {"parent": parent.name, "parent_step": step}
            run.update(db, **origin, ancestors=list(map(asdict, lineage)), **record)


def copy_pictures(parent: Run, run: Run, digests: Collection[str]) -> None:
    if digests:
        refuse_if_pruned(parent, "pictures", consequence="a branch cannot go on with its data")
    for digest in digests:
        run.media.put(parent.media.get(digest))


@contextmanager
def _held(parent: Run, step: int) -> Iterator[Version]:
    """Only a live parent is written to, as a worker that keeps the step from its clean-up."""
    require_kept(parent, step)
    if idle_seconds(parent) is not None:
        yield stored_version(parent, step)
        return
    with held_version(parent, step) as version:
        require_kept(parent, step)
        yield version


def _copy_weights(parent: Run, run: Run, version: Version) -> None:
    """One file at a time, which bounds the scratch space. Within a file system they are links."""
    manifests = version.files or {}, version.checkpoint or {}
    for digest, name in {d: name for each in manifests for name, d in each.items()}.items():
        with scratch_folder(run) as folder:
            parent.blobs.get_folder({name: digest}, folder)
            run.blobs.put_folder(folder)


def _copy_history(
    source: Connection, parent: Run, db: Connection, run: Run, version: Version
) -> dict[int, int]:
    """Copy the steps up to a version, and return the id of each copy, by step."""
    theirs = source.execute(_surviving_steps(parent, version.step)).all()
    config_ids: dict[int | None, int | None] = {None: None}
    used = configs.c.id.in_({row.config_id for row in theirs} - {None})
    for row in source.execute(sa.select(configs).where(used).order_by(configs.c.id)).all():
        config_ids[row.id] = copy_row(db, configs, row, run_id=run.id)

    columns = versions.c["run_id", "version", "step", "kind", "epochs"]
    made = sa.select(*columns).filter_by(run_id=parent.id, abandoned=False)
    made = made.where(versions.c.step.between(1, version.step))
    _insert(db, versions, [_copy(row, run) for row in source.execute(made)])
    last = versions.update().filter_by(run_id=run.id, version=version.number)
    db.execute(last.values(files=version.files, checkpoint=version.checkpoint))

    _insert(db, steps, [_copy(row, run, config_id=config_ids[row.config_id]) for row in theirs])
    ids = dict(db.execute(sa.select(steps.c.step, steps.c.id).filter_by(run_id=run.id)).all())
    # The audit holds each step to the limits that it had.
    limits = _surviving_steps(parent, version.step).join(metrics, metrics.c.step_id == steps.c.id)
    limits = limits.with_only_columns(steps.c.step, metrics.c.name, metrics.c.value)
    found = source.execute(limits.where(metrics.c.name.startswith("limit/")))
    _insert(db, metrics, [{"step_id": ids[s], "name": n, "value": v} for s, n, v in found])
    return ids


def _surviving_steps(run: Run, last_step: int) -> Query:
    its_version = sa.and_(versions.c.run_id == run.id, versions.c.version == steps.c.version)
    return (
        sa.select(steps)
        .join_from(steps, versions, its_version)
        .where(steps.c.run_id == run.id, steps.c.step <= last_step, ~versions.c.abandoned)
        .order_by(steps.c.step)
    )


def _copy(row: DbRow, run: Run, **changes: object) -> dict[str, object]:
    values = {name: value for name, value in row._mapping.items() if name != "id"}
    return values | {"run_id": run.id} | changes


def _insert(db: Connection, table: sa.Table, rows: list[dict[str, object]]) -> None:
    for some in batched(rows, _ROWS_PER_INSERT):
        db.execute(table.insert(), some)
