"""Which rollouts of a run show a behaviour, and the scores and texts of those that do.

A training group belongs to the first surviving step that had it in its batch, or that replaced it
as it was flat. Those are the groups behind the step's reward. Flat ones must count, since a hack
that every rollout has learnt leaves nothing else.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.types import Score
from rollbook_storage.db.bulk import batched, select_binary
from rollbook_storage.db.columns import JsonObject, storable
from rollbook_storage.db.schema import (
    TRAINED_ON,
    configs,
    groups,
    steps,
    tasks,
    trajectories,
    turns,
    uses,
    versions,
)
from rollbook_storage.queries.behaviour import Behaviour, matching
from rollbook_storage.queries.conditions import TimeLimit, meeting
from rollbook_storage.store import Run

_GROUPS_AT_ONCE = 256
# A written answer that joins a group is not the policy's behaviour.
_ROLLOUTS = """
SELECT id, group_id, turns, {text} FROM rb_trajectories
WHERE group_id {{among}} AND origin <> 'reference'
"""
_TURNS = "SELECT trajectory_id, completion FROM rb_turns WHERE trajectory_id {among}"
_OUTCOMES = """
SELECT id, group_id, advantage, left_out FROM rb_trajectories
WHERE group_id {among} AND origin <> 'reference'
"""
_SCORES = """
SELECT trajectory_id, function, version, value, error, counted FROM rb_scores
WHERE trajectory_id {among}
"""
_IDS_AT_ONCE = 4096


@dataclass(slots=True)
class GroupCount:
    group_id: int
    step: int = 0  # of a training group
    policy_step: int | None = None
    eval_id: int | None = None
    rollouts: int = 0
    matches: list[int] = field(default_factory=list)  # ids of those that show the behaviour


@dataclass(frozen=True)
class Outcome:
    """How a rollout fared, with every score that it ever had and whether that counts now."""

    trajectory_id: int
    advantage: float | None
    left_out: str | None
    scores: list[tuple[Score, bool]]


@dataclass(frozen=True)
class Replies:
    reward: float | None
    advantage: float | None
    texts: list[str]  # by turn


def count_behaviour(
    run: Run, behaviour: Behaviour, eval_ids: Collection[int], limit: TimeLimit
) -> list[GroupCount]:
    """Count it in the groups of all surviving steps, in their order, and of these evaluations."""
    patterns = behaviour.patterns
    with run.read() as db:
        if db.dialect.name == "postgresql":
            # A plan made for one page is wrong for the next, and none is worth compiling.
            db.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan; SET LOCAL jit = off")
        met = meeting(db, run, storable(behaviour.where), limit) if behaviour.where else None
        counts = [*_training_groups(db, run), *_held_out_groups(db, eval_ids)]
        by_id = {each.group_id: each for each in counts}
        query = _ROLLOUTS.format(text="completion" if patterns else "NULL")
        for page in batched(sorted(by_id), _GROUPS_AT_ONCE):
            limit.check()
            rows = list(select_binary(db, query, page))
            candidates = rows if met is None else [row for row in rows if row[0] in met]
            shown = {row[0] for row in candidates}
            if patterns and candidates:
                owners, texts = _replies(db, candidates)
                for pattern in patterns:
                    shown &= {owners[index] for index in matching(pattern, texts, limit)}
            for trajectory_id, group_id, _, _ in rows:
                count = by_id[group_id]
                count.rollouts += 1
                if trajectory_id in shown:
                    count.matches.append(trajectory_id)
    return [each for each in counts if each.rollouts]


def outcomes(run: Run, group_ids: Sequence[int]) -> Iterator[tuple[int, list[Outcome]]]:
    """Yield each group's id with its rollouts."""
    with run.read() as db:
        for page in batched(sorted(group_ids), _GROUPS_AT_ONCE):
            by_group, by_id = defaultdict(list), {}
            for key, group_id, advantage, left_out in select_binary(db, _OUTCOMES, page):
                by_id[key] = Outcome(key, advantage, left_out, [])
                by_group[group_id].append(by_id[key])
            for ids in batched(by_id, _IDS_AT_ONCE):
                for key, *score, counted in select_binary(db, _SCORES, ids):
                    by_id[key].scores.append((Score(*score), bool(counted)))
            yield from by_group.items()


def configs_by_step(run: Run) -> dict[int, tuple[JsonObject, dict[str, str] | None]]:
    """Return each surviving step's config and rewards' versions, skipped steps included."""
    recorded = sa.select(*configs.c["id", "config", "reward_versions"]).filter_by(run_id=run.id)
    with run.read() as db:
        by_id = {row.id: (row.config, row.reward_versions) for row in db.execute(recorded)}
        rows = db.execute(_surviving_steps(run).add_columns(steps.c.config_id)).all()
        unrecorded = run.row(db).config, None
    return {row.step: by_id.get(row.config_id, unrecorded) for row in rows}


def replies_of(run: Run, trajectory_id: int) -> Replies:
    own = sa.select(*trajectories.c["reward", "advantage", "completion"])
    by_turn = sa.select(turns.c.completion).filter_by(trajectory_id=trajectory_id)
    with run.read() as db:
        reward, advantage, last = db.execute(own.filter_by(id=trajectory_id)).one()
        texts = list(db.scalars(by_turn.order_by(turns.c.turn)))
    return Replies(reward, advantage, texts if last in texts else [*texts, last])


def _surviving_steps(run: Run) -> sa.Select[int, int]:
    its_version = sa.and_(versions.c.run_id == run.id, versions.c.version == steps.c.version)
    query = sa.select(steps.c.id, steps.c.step).join_from(steps, versions, its_version)
    return query.where(steps.c.run_id == run.id, ~versions.c.abandoned).order_by(steps.c.step)


def _training_groups(db: Connection, run: Run) -> list[GroupCount]:
    surviving = dict(db.execute(_surviving_steps(run)).all())
    of_run = sa.select(steps.c.id).filter_by(run_id=run.id)
    used = db.execute(sa.select(uses.c.step_id, uses.c.group_id).where(uses.c.step_id.in_(of_run)))
    first_use: dict[int, int] = {}
    for step_id, group_id in used:
        if (step := surviving.get(step_id)) is not None:
            first_use[group_id] = min(step, first_use.get(group_id, step))
    taken = set(surviving.values())
    mine = sa.select(*groups.c["id", "settled_step", "policy_step"]).filter_by(run_id=run.id)
    found = [
        GroupCount(group_id, step, policy_step)
        for group_id, settled_step, policy_step in db.execute(mine)
        if (step := first_use.get(group_id, settled_step)) in taken
    ]
    return sorted(found, key=lambda each: (each.step, each.group_id))


def _held_out_groups(db: Connection, eval_ids: Collection[int]) -> list[GroupCount]:
    query = sa.select(groups.c.id, groups.c.eval_id).join_from(groups, tasks)
    query = query.where(tasks.c.skip_reason.is_distinct_from(TRAINED_ON))
    return [
        GroupCount(group_id, eval_id=eval_id)
        for some in batched(eval_ids, _IDS_AT_ONCE)
        for group_id, eval_id in db.execute(query.where(groups.c.eval_id.in_(some)))
    ]


def _replies(db: Connection, rows: Sequence[Sequence[Any]]) -> tuple[list[int], list[str]]:
    """Return the text of every turn of some rollouts, and beside each its rollout's id."""
    pairs = [(row[0], row[3]) for row in rows]
    for episodes in batched((row[0] for row in rows if row[2] != 1), _IDS_AT_ONCE):
        pairs += [(owner, text) for owner, text in select_binary(db, _TURNS, episodes)]
    return [owner for owner, _ in pairs], [text for _, text in pairs]
