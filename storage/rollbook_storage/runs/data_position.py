"""A branch's place in the data: where its parent stood when a step was committed.

No checkpoint holds that, as the queue of tasks moves on. It is worked out from the parent's groups.
A group was *settled* by the step if a step up to it used the group or replaced it as flat. Each
task goes on in the epoch after its last settled group. What the parent had drawn ahead is simply
drawn again, and in a synchronous run that is nothing. Groups that had uses left are copied whole.

Tasks are matched by content, so the branch may have other tasks too. Those join the present epoch.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.data.names import IMAGES, VIDEOS
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_storage.db.bulk import batched, insert_rows, update_rows
from rollbook_storage.db.columns import DbRow, JsonObject
from rollbook_storage.db.schema import (
    SET_ASIDE,
    datasets,
    groups,
    payloads,
    scores,
    steps,
    tasks,
    teacher_scores,
    tool_calls,
    trajectories,
    turns,
    uses,
    versions,
)
from rollbook_storage.queues.flat_tasks import STAYED_FLAT
from rollbook_storage.queues.groups import load_groups
from rollbook_storage.queues.leases import WORKERS_DIED
from rollbook_storage.queues.more_tasks import content_digest
from rollbook_storage.queues.tasks import CANCELLED, POSTED, TASK_COLUMNS, TaskOrder, task_from
from rollbook_storage.store import Run

_ROWS_AT_ONCE = 2000
_PLACE = (
    *tasks.c["epoch", "turn", "skip_reason", "first_epoch"],
    *tasks.c["added_step", "inherited_trained", "inherited_flat"],
)
_BLOB = "sha256:"  # how a posted task names a file that no sampler has fitted yet


@dataclass(frozen=True)
class Changes:
    """How a branch differs from its parent, as far as that bears on its data."""

    order: TaskOrder
    max_trained_count: int  # 1 if the parent's rollouts or scores are not what it would make
    has_same_rewards: bool = True  # else a task that was flat may no longer be
    offline_dataset_id: int | None = None


@dataclass
class _TaskState:
    epoch: int = 0  # the next to draw it in
    unsettled: set[int] = field(default_factory=set)  # the epochs of its other groups
    trained: bool = False
    flat: int = 0  # groups in a row
    is_set_aside: bool = False
    is_cancelled: bool = False
    is_waiting: bool = True  # false if it was out of the queue, and so behind in its epochs
    added_step: int | None = None  # set if the parent did not have it


class DataPosition:
    """Reads from one snapshot of the parent, and writes in the branch's transaction."""

    def __init__(
        self, source: Connection, parent: Run, step: int, config: JsonObject, changes: Changes
    ) -> None:
        """`config` is the parent's at that step."""
        self._source, self._parent, self._step, self._changes = source, parent, step, changes
        self._skip_flat_after = config.get("data", {}).get("skip_flat_after")
        most_uses = config.get("objective", {}).get("max_trained_count", 1)
        max_staleness = config.get("sampler", {}).get("max_staleness", 0)
        self._used, self._trained_steps = self._read_uses()
        self._reused = self._read_reused(min(most_uses, changes.max_trained_count), max_staleness)
        self._states = self._read_tasks()
        self._posted = [] if changes.offline_dataset_id else self._read_posted()

    def pictures(self) -> set[str]:
        """Return the media that the copied rows name."""
        reused = load_groups(self._source, self._reused)
        found = {p.digest for g in reused for r in g.records for p in r.trajectory.pictures}
        for task in map(task_from, self._posted):
            found |= {picture["digest"] for picture in task.columns.get(SHOWN, ())}
            if SHOWN not in task.columns:
                files = [*task.columns.get(IMAGES, ()), *task.columns.get(VIDEOS, ())]
                found |= {name.removeprefix(_BLOB) for name in files}
        return found

    def write(self, db: Connection, run: Run, step_ids: Mapping[int, int]) -> None:
        """`step_ids` has the branch's copies of the parent's steps."""
        if self._changes.offline_dataset_id:
            group_ids = self._count_offline_uses(db, self._changes.offline_dataset_id)
        else:
            task_ids = self._place_tasks(db, run) | self._copy_posted(db, run)
            group_ids = {
                group.id: self._copy_group(db, run, group, task_ids[group.task_id])
                for group in self._reused.values()
                if group.task_id in task_ids
            }
        rows = [(step_ids[s], new) for i, new in group_ids.items() for s in self._trained_steps[i]]
        insert_rows(db, [uses.c.step_id, uses.c.group_id], rows)

    def _read_uses(self) -> tuple[dict[int, bool], dict[int, list[int]]]:
        """Return whether each batched group's last step trained on it, and all steps that did."""
        its_version = sa.and_(*(versions.c[key] == steps.c[key] for key in ("run_id", "version")))
        query = (
            sa.select(groups.c.id, steps.c.step, steps.c.skip_reason, groups.c.trained_count)
            .select_from(steps.join(versions, its_version).join(uses).join(groups))
            .where(steps.c.run_id == self._parent.id, steps.c.step <= self._step)
            .where(~versions.c.abandoned)
            .order_by(steps.c.step)
        )
        used, trained_steps = {}, defaultdict(list)
        for row in self._source.execute(query):
            used[row.id] = bool(row.trained_count) and not row.skip_reason
            if used[row.id]:
                trained_steps[row.id].append(row.step)
        return used, dict(trained_steps)

    def _read_reused(self, most_uses: int, max_staleness: int) -> dict[int, DbRow]:
        """Return the groups that have uses left, unless their tokens were pruned."""
        has_tokens = sa.exists().where(
            trajectories.c.group_id == groups.c.id, payloads.c.trajectory_id == trajectories.c.id
        )
        recent = groups.c.policy_step.between(self._step - max_staleness, self._step - 1)
        query = sa.select(groups).filter_by(run_id=self._parent.id).where(recent, has_tokens)
        return {
            row.id: row
            for row in self._source.execute(query.order_by(groups.c.id))
            if self._used.get(row.id) and len(self._trained_steps[row.id]) < most_uses
        }

    def _read_tasks(self) -> dict[int, _TaskState]:
        """Return the state of each training task, but for those that were added after the step."""
        columns = tasks.c["id", "first_epoch", "inherited_trained", "inherited_flat", "skip_reason"]
        query = sa.select(*columns).join(datasets).where(datasets.c.run_id == self._parent.id)
        query = query.where(datasets.c.split.in_(("train", POSTED)))
        query = query.where(sa.func.coalesce(tasks.c.added_step, 0) <= self._step)
        states = {
            row.id: _TaskState(
                row.first_epoch or 0,
                trained=bool(row.inherited_trained),
                flat=row.inherited_flat or 0,
                is_cancelled=row.skip_reason == CANCELLED,
                is_waiting=row.skip_reason in (None, STAYED_FLAT),
            )
            for row in self._source.execute(query)
        }
        settled = set()
        for group in self._read_groups():
            if (state := states.get(group.task_id)) is None:
                continue
            if not self._is_settled(group):
                if (group.task_id, group.epoch) not in settled and group.reason != STAYED_FLAT:
                    state.unsettled.add(group.epoch)
                continue
            settled.add((group.task_id, group.epoch))
            state.unsettled.discard(group.epoch)
            state.epoch = max(state.epoch, group.epoch + 1)
            state.trained |= group.id in self._trained_steps
            if group.rewards >= 2 and group.id not in self._reused:  # whose copy will count
                state.flat = state.flat + 1 if group.is_flat else 0
        for state in states.values():
            state.is_set_aside = 0 < (self._skip_flat_after or 0) <= state.flat
        return states

    def _read_groups(self) -> Iterable[DbRow]:
        reward = trajectories.c.reward
        columns = groups.c["id", "task_id", "epoch", "reason", "policy_step", "settled_step"]
        return self._source.execute(
            sa.select(*columns, sa.func.count(reward).label("rewards"))
            .add_columns((sa.func.min(reward) == sa.func.max(reward)).label("is_flat"))
            .outerjoin_from(groups, trajectories)
            .where(groups.c.run_id == self._parent.id, groups.c.eval_id.is_(None), ~groups.c.given)
            .group_by(groups.c.id)
            .order_by(groups.c.id)
        )

    def _is_settled(self, group: DbRow) -> bool:
        if group.reason == WORKERS_DIED:
            return bool((group.policy_step or 0) < self._step)
        return group.id in self._used or 0 < (group.settled_step or 0) <= self._step

    def _read_posted(self) -> list[DbRow]:
        """Return the posted tasks that are still needed, as no file would bring them back."""
        reused = {group.task_id for group in self._reused.values()}
        query = sa.select(tasks).where(_in_set(self._parent, POSTED))
        rows = self._source.execute(query.order_by(tasks.c.position))
        states = ((row, self._states[row.id]) for row in rows)
        return [
            row for row, its in states if row.id in reused or not (its.epoch or its.is_cancelled)
        ]

    def _place_tasks(self, db: Connection, run: Run) -> dict[int, int]:
        """Move the branch's tasks to their epochs, and return their ids by the parent's."""
        order, pairs = self._changes.order, list(self._matched_tasks(db, run))
        known = [self._states[theirs] for _, theirs in pairs if theirs]
        drawable = [each.epoch for each in known if each.is_waiting and not each.is_set_aside]
        present = min(drawable, default=max((each.epoch for each in known), default=0))
        # In epoch 0, new tasks would be all that is drawn until they had caught up.
        joined = min(present, (order.epochs or SET_ASIDE) - 1)
        new = _TaskState(is_waiting=False, added_step=self._step or None)
        placed, owed = [], []
        for own, theirs in pairs:
            state = self._states[theirs] if theirs else new
            epoch = state.epoch if state.is_waiting else max(state.epoch, joined)
            if epoch or state.is_cancelled or state.added_step:
                placed.append((own.id, *self._placed(state, own.position, epoch)))
            if not state.is_cancelled:
                earlier = (each for each in state.unsettled if each < state.epoch)
                owed += [(each, order.turn(own.position, each), own.id) for each in earlier]
        for some in batched(placed, _ROWS_AT_ONCE):
            update_rows(db, list(_PLACE), some)
        for epoch, _, task_id in sorted(owed):  # a later epoch's group had overtaken these
            queued = {"task_id": task_id, "epoch": epoch, "status": "queued"}
            db.execute(groups.insert().values(run_id=run.id, **queued))
        return {theirs: own.id for own, theirs in pairs if theirs}

    def _placed(self, state: _TaskState, position: int, epoch: int) -> tuple[object, ...]:
        """Return the columns in `_PLACE`. With no streak, the learner puts a flat task back."""
        queued, reason = epoch, None
        if state.is_cancelled:
            reason = CANCELLED
        elif state.is_set_aside:
            queued, reason = epoch + SET_ASIDE, STAYED_FLAT
        turn = self._changes.order.turn(position, epoch)
        flat = state.flat if self._changes.has_same_rewards else 0
        return queued, turn, reason, epoch, state.added_step, state.trained, flat

    def _matched_tasks(self, db: Connection, run: Run) -> Iterator[tuple[DbRow, int | None]]:
        """Yield each of the branch's tasks, with the id that it has in the parent."""
        ours, theirs = _training_set(db, run), _training_set(self._source, self._parent)
        # Pictures that are fitted to another size are still the same tasks.
        by_position = ours == theirs

        def read(source: Connection, of: Run) -> Iterator[tuple[Hashable, DbRow]]:
            query = sa.select(tasks.c.id, tasks.c.position, *(() if by_position else TASK_COLUMNS))
            query = query.where(_in_set(of, "train"))
            for row in source.execute(query.order_by(tasks.c.position)):
                yield row.position if by_position else content_digest(task_from(row)), row

        ids: dict[Hashable, list[int]] = defaultdict(list)
        for key, row in read(self._source, self._parent):
            if row.id in self._states:
                ids[key].append(row.id)
        for key, row in read(db, run):
            yield row, ids[key].pop(0) if ids.get(key) else None

    def _copy_posted(self, db: Connection, run: Run) -> dict[int, int]:
        query = sa.select(datasets).filter_by(run_id=self._parent.id, split=POSTED)
        if (dataset := self._source.execute(query).first()) is None:
            return {}
        dataset_id = copy_row(db, datasets, dataset, run_id=run.id, screened=None)
        ids = {}
        for row in self._posted:
            epoch = min(self._states[row.id].epoch, 1)
            place = {"epoch": epoch, "first_epoch": epoch, "skip_reason": None}
            place |= {"inherited_trained": self._states[row.id].trained}
            ids[row.id] = copy_row(db, tasks, row, run_id=run.id, dataset_id=dataset_id, **place)
        return ids

    def _copy_group(self, db: Connection, run: Run, group: DbRow, task_id: int) -> int:
        trained = self._trained_steps[group.id]
        state = {"trained_count": len(trained), "trained_step": trained[-1], "reason": None}
        new = copy_row(db, groups, group, run_id=run.id, task_id=task_id, status="ready", **state)
        rollouts = sa.select(trajectories).filter_by(group_id=group.id).order_by(trajectories.c.id)
        for rollout in self._source.execute(rollouts).all():
            own = {"trajectory_id": copy_row(db, trajectories, rollout, group_id=new)}
            for table in (payloads, scores, teacher_scores, turns, tool_calls):
                parts = self._source.execute(sa.select(table).filter_by(trajectory_id=rollout.id))
                if rows := [dict(part) | own for part in parts.mappings()]:
                    db.execute(table.insert(), rows)
        return new

    def _count_offline_uses(self, db: Connection, dataset_id: int) -> dict[int, int]:
        """Offline data is drawn by how often it was trained on. Other data begins afresh."""
        digest = db.scalar(sa.select(datasets.c.digest).filter_by(id=dataset_id))
        query = sa.select(tasks.c.position, groups.c.id).select_from(groups.join(tasks))
        ours = dict(db.execute(query.where(tasks.c.dataset_id == dataset_id)).all())
        same = query.where(_in_set(self._parent, "given", digest=digest))
        ids = {
            group_id: ours[position]
            for position, group_id in self._source.execute(same)
            if group_id in self._trained_steps and position in ours
        }
        trained = ((new, self._trained_steps[old]) for old, new in ids.items())
        counts = [(new, len(its), its[-1]) for new, its in trained]
        for some in batched(counts, _ROWS_AT_ONCE):
            update_rows(db, [groups.c.trained_count, groups.c.trained_step], some)
        return ids


def copy_row(db: Connection, table: sa.Table, row: DbRow, **changes: object) -> int:
    """Insert a row that may be another database's, and return its new id."""
    values = {name: value for name, value in row._mapping.items() if name != "id"} | changes
    return int(db.execute(table.insert().returning(table.c.id), values).scalar_one())


def _in_set(run: Run, split: str, **more: object) -> sa.ColumnElement[bool]:
    chosen = sa.select(datasets.c.id).filter_by(run_id=run.id, split=split, **more)
    return tasks.c.dataset_id.in_(chosen)


def _training_set(db: Connection, run: Run) -> tuple[object, ...]:
    """Return its digest and its size."""
    query = sa.select(datasets.c.digest, sa.func.count()).filter_by(run_id=run.id, split="train")
    return tuple(db.execute(query.join_from(datasets, tasks).group_by(datasets.c.digest)).all())
