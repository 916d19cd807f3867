"""Keeping held-out tasks out of training, wherever else they turn up.

Two tasks are the same if they ask the model the same, whatever their keys, answers and spacing. One
that only adds a system message or later turns to the other is the same too. An environment or an
external agent is also given the answer and the columns, so those that it reads count as well.

A task is reduced to digests: one of the whole prompt, and one of each part that could be a task of
its own, which is the prompt without its system message or cut before an assistant's turn. Two tasks
match if the whole of one is the whole or a part of the other. Two parts never match, or all chats
with the same opening would. The run stores the digests of its held-out tasks as keys, and every
training task is looked up in them, whether it comes from a file, the API or offline data.

A match is normally skipped in training. If the run has trained on it already, that is too late, and
the held-out task is left out of the evaluations instead. That includes what trained the weights
that a branch began with, whose keys it keeps.
"""

import hashlib
import json
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.data.media import media_of
from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.types import HINT_TAG, Task, as_messages
from rollbook_storage.db.bulk import batched
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.db.schema import (
    HELD_OUT,
    OPEN,
    RUN_FINISHED,
    TRAINED_ON,
    datasets,
    groups,
    held_out,
    steps,
    tasks,
    trained_keys,
    uses,
    versions,
)
from rollbook_storage.queues.tasks import POSTED, TASK_COLUMNS, task_from
from rollbook_storage.store import Run, insert

_BOOKKEEPING = {"id", "idx", "index", "uid", "split", "source", "data_source", "dataset_name"}
_NOT_CONTENT = _BOOKKEEPING | {SHOWN, IMAGES, VIDEOS}
_ROWS_AT_ONCE = 2000


@dataclass(frozen=True)
class Overlap:
    """What the training tasks and the held-out tasks have in common."""

    left_out: int  # training tasks that are skipped
    trainable: int  # those that are not
    trained_on: int  # held-out tasks that are not evaluated, as the run had trained on them
    held_out: int  # those that are


class TaskMatcher:
    """Turns tasks into keys, by what a run with this config shows the model."""

    def __init__(self, config: JsonObject, reads: Sequence[str] | None = None) -> None:
        """`reads` names what the environment takes of a task, if that is known."""
        sampler = config.get("sampler", {})
        self._is_interactive = bool(sampler.get("environment") or sampler.get("outside_agents"))
        # A written conversation has only its messages.
        self._reads = reads if self._is_interactive and sampler.get("enable_sampling", True) else []
        self._cuts_hints = bool(sampler.get("remove_experience"))

    def to_json(self) -> str:
        sampler = {"outside_agents": self._is_interactive, "remove_experience": self._cuts_hints}
        return json.dumps([{"sampler": sampler}, self._reads])

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(*json.loads(text))

    def keys_by_id(self, rows: Iterable[tuple[int, Task]]) -> dict[int, set[str]]:
        """Rows that are all alike get no keys if an environment makes up their episodes."""
        own = {i: self.keys(task) for i, task in rows}
        are_alike = len(own) > 1 and len(set(map(frozenset, own.values()))) == 1
        return {} if self._is_interactive and are_alike else own

    def keys(self, task: Task) -> set[str]:
        """Return the keys that a held-out task is stored under."""
        whole, *parts = self._digests(task)
        return {f"whole:{whole}", *(f"part:{part}" for part in parts)}

    def lookup_keys(self, task: Task) -> set[str]:
        """Return the keys of which a held-out task has one, if it is the same as this task."""
        digests = self._digests(task)
        return {f"part:{digests[0]}", *(f"whole:{digest}" for digest in digests)}

    def _digests(self, task: Task) -> list[str]:
        """The whole task's comes first, then those without its system message or later turns."""
        pictures = [each["digest"] for each in task.columns.get(SHOWN, ())] or media_of(task)
        if self._reads is None:
            inputs = [task.answer, _content(task.columns)]
        else:
            fields = task.columns | {"answer": task.answer}
            inputs = [fields.get(name) for name in self._reads]
        start = json.dumps([pictures, inputs], sort_keys=True) if pictures or inputs else ""
        full = without_system = _digest(start)
        digests = []
        for message in as_messages(task.prompt, None):
            if message["role"] == "assistant":
                digests += [full, without_system]
            text = str(message["content"])
            if self._cuts_hints:
                text = text.partition(HINT_TAG)[0]
            if pictures:  # a picture without a marker is shown all the same
                text = text.replace("<image>", " ").replace("<video>", " ")
            turn = message["role"], *unicodedata.normalize("NFC", text).split()
            if calls := message.get("tool_calls"):
                turn += (json.dumps(calls),)
            full = _digest(full, *turn)
            if message["role"] != "system":
                without_system = _digest(without_system, *turn)
        return list(dict.fromkeys([full, without_system, *digests]))


# The lookup keys of the tasks that trained some weights, by the matcher that made them, as JSON.
TrainedTasks = dict[str, set[str]]


def trained_tasks(run: Run, last_step: int | None = None) -> TrainedTasks:
    with run.read() as db:
        return _trained(db, run, run.row(db).config, last_step)


def inherit(db: Connection, run: Run, trained: TrainedTasks) -> None:
    """Keep these tasks out of a new branch's evaluations, whatever becomes of its parent."""
    rows = ({"run_id": run.id, "matcher": m, "key": key} for m in trained for key in trained[m])
    for some in batched(rows, _ROWS_AT_ONCE):
        db.execute(insert(db, trained_keys).on_conflict_do_nothing(), some)


def hold_out(
    run: Run, config: JsonObject, dataset_ids: Collection[int], start: TrainedTasks | None = None
) -> Overlap:
    """Add data sets to what the run holds out, and skip the training tasks that repeat any.

    No worker may be running. It is too late for a task that a surviving step has trained on, or
    the run that made the `start` model, so that one is left out of the evaluations instead.
    """
    with run.change() as db:
        run.lock(db)
        matcher = _matcher(db, run, config)
        for dataset_id in dataset_ids:
            own = matcher.keys_by_id(_read(db, tasks.c.dataset_id == dataset_id))
            if rows := [{"run_id": run.id, "key": key} for keys in own.values() for key in keys]:
                db.execute(insert(db, held_out).on_conflict_do_nothing(), rows)
        known = set(db.scalars(sa.select(held_out.c.key).filter_by(run_id=run.id)))
        # Writing to the posted tasks' set also makes posters wait for the new keys.
        unscreened = datasets.update().where(
            datasets.c.run_id == run.id,
            sa.or_(datasets.c.split != "eval", datasets.c.id.in_(dataset_ids)),
            datasets.c.screened.is_distinct_from(len(known)),
        )
        if db.execute(unscreened.values(screened=len(known))).rowcount and known:
            untrained = _read(db, _is_training(run), ~_is_trained())
            repeats = [
                i for i, task in untrained if not known.isdisjoint(matcher.lookup_keys(task))
            ]
            skip_tasks(db, repeats)
            too_late = tasks.update().values(skip_reason=TRAINED_ON)
            trained = _trained(db, run, config)
            trained_on = (i for each in dataset_ids for i in _trained_on(db, each, trained, start))
            for some in batched(trained_on, _ROWS_AT_ONCE):
                db.execute(too_late.where(tasks.c.id.in_(some)))
        return Overlap(
            *_count(db, _is_training(run), HELD_OUT),
            *_count(db, tasks.c.dataset_id.in_(dataset_ids), TRAINED_ON),
        )


def count_trained_on(
    run: Run, config: JsonObject, dataset_id: int, start: TrainedTasks | None = None
) -> int:
    """Count the tasks of an evaluation to come that the run has trained on."""
    with run.read() as db:
        return len(_trained_on(db, dataset_id, _trained(db, run, config), start))


def count_to_evaluate(run: Run, dataset_id: int) -> int:
    with run.read() as db:
        return _count(db, tasks.c.dataset_id == dataset_id, TRAINED_ON)[1]


def are_held_out(db: Connection, run: Run, candidates: Sequence[Task]) -> list[bool]:
    mine = sa.select(held_out.c.key).filter_by(run_id=run.id)
    if db.scalar(mine.limit(1)) is None:
        return [False] * len(candidates)
    matcher = _matcher(db, run, run.row(db).config)
    lookup_keys = [matcher.lookup_keys(task) for task in candidates]
    found = {
        key
        for some in batched(set().union(*lookup_keys), _ROWS_AT_ONCE)
        for key in db.scalars(mine.where(held_out.c.key.in_(some)))
    }
    return [not found.isdisjoint(each) for each in lookup_keys]


def skip_tasks(db: Connection, task_ids: Iterable[int]) -> None:
    """Take tasks out of the queue, and drop their groups that could still be trained on."""
    waiting = sa.or_(groups.c.status.in_(OPEN), groups.c.reason == RUN_FINISHED, groups.c.given)
    # A posted task leaves the queue by its epoch.
    is_posted = sa.exists().where(datasets.c.id == tasks.c.dataset_id, datasets.c.split == POSTED)
    for some in batched(task_ids, _ROWS_AT_ONCE):
        skipped = tasks.update().where(tasks.c.id.in_(some)).values(skip_reason=HELD_OUT)
        db.execute(skipped.values(epoch=sa.case((is_posted, 1), else_=tasks.c.epoch)))
        theirs = groups.update().where(groups.c.task_id.in_(some), waiting)
        db.execute(theirs.values(status="dropped", reason=HELD_OUT, worker_id=None))


def _matcher(db: Connection, run: Run, config: JsonObject) -> TaskMatcher:
    return TaskMatcher(config, run.row(db).identity.get("environment_reads"))


def _trained(
    db: Connection, run: Run, config: JsonObject, last_step: int | None = None
) -> TrainedTasks:
    matcher, rows = _matcher(db, run, config), _read(db, _is_training(run), _is_trained(last_step))
    trained = {matcher.to_json(): {key for _, task in rows for key in matcher.lookup_keys(task)}}
    inherited = sa.select(*trained_keys.c["matcher", "key"]).filter_by(run_id=run.id)
    for its_matcher, key in db.execute(inherited):
        trained.setdefault(its_matcher, set()).add(key)
    return trained


def _trained_on(db: Connection, dataset_id: int, *trained: TrainedTasks | None) -> set[int]:
    """Return those of a data set's tasks in use that were trained on."""
    in_use = tasks.c.dataset_id == dataset_id, tasks.c.skip_reason.is_distinct_from(TRAINED_ON)
    return {
        task_id
        for each in filter(None, trained)
        for matcher, lookup_keys in each.items()
        for task_id, keys in TaskMatcher.from_json(matcher).keys_by_id(_read(db, *in_use)).items()
        if not lookup_keys.isdisjoint(keys)
    }


def _is_training(run: Run) -> sa.ColumnElement[bool]:
    splits = datasets.c.run_id == run.id, datasets.c.split.in_(("train", "given", POSTED))
    return tasks.c.dataset_id.in_(sa.select(datasets.c.id).where(*splits))


def _is_trained(last_step: int | None = None) -> sa.ColumnElement[bool]:
    trained = [groups.c.task_id == tasks.c.id, groups.c.trained_count > 0]
    if last_step is not None:
        its_version = sa.and_(*(versions.c[key] == steps.c[key] for key in ("run_id", "version")))
        by_then = sa.select(uses.c.group_id).join(steps).join(versions, its_version)
        by_then = by_then.where(steps.c.step <= last_step, ~versions.c.abandoned)
        trained.append(by_then.where(uses.c.group_id == groups.c.id).correlate(groups).exists())
    return sa.or_(tasks.c.inherited_trained.is_(True), sa.exists().where(*trained))


def _read(db: Connection, *where: sa.ColumnElement[bool]) -> Iterator[tuple[int, Task]]:
    query = sa.select(tasks.c.id, *TASK_COLUMNS).where(*where)
    for row in db.execute(query.execution_options(yield_per=_ROWS_AT_ONCE)):
        yield row.id, task_from(row)


def _count(db: Connection, where: sa.ColumnElement[bool], reason: str) -> tuple[int, int]:
    """Return how many tasks are skipped for this reason, and how many are not."""
    skipped = sa.func.count().filter(tasks.c.skip_reason == reason)
    some, everything = db.execute(sa.select(skipped, sa.func.count()).where(where)).one()
    return some, everything - some


def _content(value: object) -> object:
    """Drop the columns that only say where a task came from, at any depth."""
    if not isinstance(value, dict):
        return value
    return {name: _content(item) for name, item in value.items() if name not in _NOT_CONTENT}


def _digest(*words: str) -> str:
    return hashlib.blake2b(" ".join(words).encode(errors="replace"), digest_size=12).hexdigest()
