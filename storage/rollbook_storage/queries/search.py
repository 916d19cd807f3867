"""Filtered pages of a run's trajectories and scores, in the order of their groups.

No index can serve every filter, text least of all. So a search reads ever larger windows of groups
until its page is full or its time is up, and then says where to go on.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection

from rollbook_storage.db.columns import Column, Id, Query, Text
from rollbook_storage.db.schema import (
    evals,
    groups,
    scores,
    steps,
    tasks,
    tool_calls,
    trajectories,
    turns,
    uses,
    versions,
)
from rollbook_storage.queries.pages import (
    Key,
    Page,
    Paging,
    RowDict,
    everything,
    fetch_dicts,
    matching,
    view,
    within,
)
from rollbook_storage.queries.text import Phrase, prompt_messages
from rollbook_storage.store import Run

PUBLIC = view("trajectories", trajectory_id=Id, group_id=Id, task_id=Id, status=Text, reason=Text)
FIRST_WINDOW = 128  # groups
SEARCH_SECONDS = 0.1
_MAX_ID = 2**63 - 1
# The texts of a rollout that are searched, each with the name of its place.
_OWN_TEXTS = {"completion": "reply", "final_answer": "final answer", "error": "error"}
_EPISODE_TEXTS = {
    turns: {"completion": "reply", "observation": "environment"},
    tool_calls: {"result": "tool result", "arguments": "tool call", "tool": "tool call"},
}


@dataclass(frozen=True)
class Filter:
    step: int | None = None
    split: str | None = None
    eval_id: int | None = None
    task_id: int | None = None
    group_id: int | None = None
    policy_version: int | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    ending: str | None = None
    status: str | None = None
    reason: str | None = None
    text: str | None = None

    @cached_property
    def phrase(self) -> Phrase | None:
        return Phrase(self.text) if self.text else None


def find_trajectories(run: Run, wanted: Filter, paging: Paging) -> Page:
    """Return rows of the `trajectories` view, each with its task's prompt.

    With a text to find, a row's `found` has the place and the whole of the rollout's first text
    that holds it. It is None if only the prompt does.
    """
    key = trajectories.c["group_id", "id"]
    with run.read() as db:
        query = _trajectories(wanted).with_only_columns(*key)
        found = _search(db, run, wanted, query, list(key), paging)
        chosen = (
            everything(PUBLIC)
            .add_columns(tasks.c.prompt)
            .join(tasks, tasks.c.id == PUBLIC.c.task_id)
            .where(PUBLIC.c.trajectory_id.in_([row["id"] for row in found.rows]))
        )
        rows = fetch_dicts(db, paging.in_order(chosen, PUBLIC.c.group_id, PUBLIC.c.trajectory_id))
        if wanted.phrase:
            texts = _texts_with(db, wanted.phrase, [row["trajectory_id"] for row in rows])
            rows = [row | {"found": texts.get(row["trajectory_id"])} for row in rows]
        return Page(rows, found.next)


def find_scores(
    run: Run,
    wanted: Filter,
    paging: Paging,
    *,
    function: str | None = None,
    failed: bool | None = None,
    counted: bool | None = None,
) -> Page:
    """Return the scores of the trajectories that match."""
    query = (
        _trajectories(wanted)
        .join(scores, scores.c.trajectory_id == trajectories.c.id)
        .with_only_columns(trajectories.c.group_id, *scores.c)
        .where(*matching((scores.c.function, function), (scores.c.counted, counted)))
    )
    if failed is not None:
        query = query.where(scores.c.error.is_not(None) if failed else scores.c.error.is_(None))
    key = [trajectories.c.group_id, *scores.c["trajectory_id", "function", "version"]]
    with run.read() as db:
        return _search(db, run, wanted, query, key, paging)


def _search(
    db: Connection, run: Run, wanted: Filter, query: Query, key: Sequence[Column], paging: Paging
) -> Page:
    of_groups = _groups(db, run, wanted)
    began, size, after = time.monotonic(), FIRST_WINDOW, paging.after
    first_id, last_id = (_MAX_ID, 0) if paging.newest_first else (0, _MAX_ID)
    rows: list[RowDict] = []
    if db.dialect.name == "postgresql":
        # A plan made for one window is wrong for the next, and none is worth compiling.
        db.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off")
    while True:
        window_began = time.monotonic()
        start = int(after[0]) if after else first_id
        end = _end_of_window(db, of_groups, start, size, paging)
        low, high = sorted((start, last_id if end is None else end))
        # Said of both tables, as planners carry only equalities across a join.
        inside = [column.between(low, high) for column in (groups.c.id, trajectories.c.group_id)]
        rest = query.where(*of_groups, *inside)
        if wanted.phrase:
            window = sa.select(groups.c.task_id).where(*of_groups, groups.c.id.between(low, high))
            rest = rest.where(_in_prompt(db, wanted.phrase, window) | _in_rollout(wanted.phrase))
        if after:
            rest = rest.where(paging.beyond(key, after))
        rows += fetch_dicts(db, paging.in_order(rest, *key).limit(paging.limit + 1 - len(rows)))
        if len(rows) > paging.limit:
            last: Key = tuple(rows[-2][column.name] for column in key)
            return Page(rows[:-1], last)
        if end is None:
            return Page(rows, None)
        after, now = (end,), time.monotonic()
        # As many groups as the time left allows at this window's speed, up to eight times as many.
        growth = min(8, (began + SEARCH_SECONDS - now) / max(now - window_began, 1e-6))
        if (size := int(size * growth)) < FIRST_WINDOW:
            return Page(rows, after)


def _end_of_window(
    db: Connection, of_groups: list[ColumnElement[bool]], start: int, size: int, paging: Paging
) -> int | None:
    ahead = sa.select(groups.c.id).where(*of_groups, paging.beyond([groups.c.id], (start,)))
    return db.scalar(paging.in_order(ahead, groups.c.id).offset(size - 1).limit(1))


def _groups(db: Connection, run: Run, wanted: Filter) -> list[ColumnElement[bool]]:
    conditions = matching(
        (groups.c.run_id, run.id),
        (groups.c.id, wanted.group_id),
        (groups.c.task_id, wanted.task_id),
        (groups.c.eval_id, wanted.eval_id),
    )
    if wanted.split in ("train", "eval"):
        eval_id = groups.c.eval_id + 0  # not by its index, in which nearly every group is NULL
        conditions.append(eval_id.is_(None) if wanted.split == "train" else eval_id.is_not(None))
    if wanted.step is not None:
        ids = list(db.scalars(_groups_of_step(run, wanted.step)))
        if wanted.split in ("eval", "all"):
            ids += db.scalars(_groups_evaluated_at(run, wanted.step))
        conditions.append(_among(groups.c.id, ids))
    return conditions


def _groups_of_step(run: Run, step: int) -> sa.CompoundSelect[int]:
    """Those behind the step's reward: its batch, and the flat groups that the batch replaced."""
    published = sa.and_(versions.c.run_id == run.id, versions.c.version == steps.c.version)
    batch = (
        sa.select(uses.c.group_id)
        .select_from(uses.join(steps).join(versions, published))
        .where(steps.c.run_id == run.id, steps.c.step == step, ~versions.c.abandoned)
    )
    return sa.union(batch, sa.select(groups.c.id).filter_by(run_id=run.id, settled_step=step))


def _groups_evaluated_at(run: Run, step: int) -> sa.Select[int]:
    evaluated = sa.and_(versions.c.run_id == run.id, versions.c.version == evals.c.version)
    theirs = sa.select(evals.c.id).join(versions, evaluated)
    theirs = theirs.where(evals.c.run_id == run.id, versions.c.step == step, ~versions.c.abandoned)
    return sa.select(groups.c.id).where(groups.c.eval_id.in_(theirs))


def _trajectories(wanted: Filter) -> Query:
    query = (
        sa.select(trajectories.c.id)
        .join_from(groups, trajectories)
        .where(*matching((trajectories.c.policy_version, wanted.policy_version)))
        .where(*matching((trajectories.c.ending, wanted.ending)))
        .where(*within(trajectories.c.reward, wanted.min_reward, wanted.max_reward))
    )
    if outcome := matching((PUBLIC.c.status, wanted.status), (PUBLIC.c.reason, wanted.reason)):
        query = query.where(_exists(PUBLIC.c.trajectory_id == trajectories.c.id, *outcome))
    return query


def _in_prompt(db: Connection, phrase: Phrase, task_ids: sa.Select[int]) -> ColumnElement[bool]:
    """Chats are stored as JSON, so their messages are read here, once for each task."""
    prompts = db.execute(sa.select(tasks.c.id, tasks.c.prompt).where(tasks.c.id.in_(task_ids)))
    found = [
        task_id
        for task_id, prompt in prompts.all()
        if any(phrase.regex.search(text) for _, text in prompt_messages(prompt))
    ]
    return _among(groups.c.task_id, found)


def _in_rollout(phrase: Phrase) -> ColumnElement[bool]:
    def in_any(table: sa.Table, names: Iterable[str]) -> ColumnElement[bool]:
        return sa.or_(*(phrase.found_in(table.c[name]) for name in names))

    in_episode = [
        _exists(table.c.trajectory_id == trajectories.c.id, in_any(table, names))
        for table, names in _EPISODE_TEXTS.items()
    ]
    return sa.or_(in_any(trajectories, _OWN_TEXTS), *in_episode)


def _texts_with(db: Connection, phrase: Phrase, ids: list[int]) -> dict[int, tuple[str, str]]:
    """Return the place and the text of each trajectory's first match."""
    found: dict[int, tuple[str, str]] = {}
    for table, places in {trajectories: _OWN_TEXTS, **_EPISODE_TEXTS}.items():
        owner, *order = table.primary_key
        query = sa.select(table).where(owner.in_([each for each in ids if each not in found]))
        for row in fetch_dicts(db, query.order_by(*order)):
            turn = f"turn {row['turn']}, " if "turn" in row else ""
            for name, place in places.items():
                if phrase.regex.search(row[name] or ""):
                    found.setdefault(row[owner.name], (turn + place, row[name]))
    return found


def _among(column: Column, ids: list[int]) -> ColumnElement[bool]:
    """The ids are written into the statement, as there may be more than it can have parameters."""
    return column.in_(sa.bindparam(None, ids, Id, expanding=True, literal_execute=True))


def _exists(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """EXISTS, in a form that no planner turns into a scan of the whole other table."""
    found = sa.select(sa.literal_column("1", Id)).where(*conditions).correlate(trajectories)
    return found.limit(1).scalar_subquery().is_not(None)
