"""What `rollbook compare` reads of a run: its metrics by step, and an evaluation task by task."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import sqlalchemy as sa

from rollbook_core.types import ENDING
from rollbook_storage.db.schema import TRAINED_ON, groups, scores, tasks, trajectories
from rollbook_storage.queues.held_out import TaskMatcher
from rollbook_storage.queues.tasks import TASK_COLUMNS, task_from
from rollbook_storage.store import Run

Points = list[tuple[int, float]]  # by step
TaskKey = tuple[str, str | None, int]

_CURVES = sa.text(
    """SELECT name, step, value FROM metrics
       WHERE run = :run AND value IS NOT NULL AND name NOT LIKE '%/std'
         AND (name IN ('reward', 'completion_tokens', 'teacher_kl') OR name LIKE 'reward/%')
       ORDER BY step"""
)
# As `eval_metrics` has them. That view would work out pass@k too, which takes ten times as long.
_HELD_OUT_CURVES = sa.text(
    """SELECT name, eval_id, avg(value) FROM (
           SELECT 'reward/' || s.function AS name, g.eval_id, avg(s.value) AS value
           FROM rb_groups g CROSS JOIN rb_trajectories j CROSS JOIN rb_scores s
           WHERE g.eval_id IN :ids AND j.group_id = g.id AND s.trajectory_id = j.id
             AND s.counted AND s.value IS NOT NULL
           GROUP BY g.eval_id, g.id, s.function
           UNION ALL
           SELECT 'completion_tokens', g.eval_id, avg(CAST(j.completion_tokens AS double precision))
           FROM rb_groups g CROSS JOIN rb_trajectories j
           WHERE g.eval_id IN :ids AND j.group_id = g.id
           GROUP BY g.eval_id, g.id) AS by_task
       GROUP BY name, eval_id"""
).bindparams(sa.bindparam("ids", expanding=True))
_TASK_METRICS = sa.text(
    "SELECT task_id, name, value FROM eval_task_metrics WHERE run = :run AND eval_id = :id"
)


@dataclass(frozen=True)
class EvaluatedTask:
    group_id: int
    prompt: str
    values: dict[str, float] = field(default_factory=dict)  # named as in `eval_metrics`


def training_curves(run: Run) -> dict[str, Points]:
    """Return the mean reward, each function's, the mean length and the teacher's KL."""
    found = defaultdict(list)
    with run.read() as db:
        for name, step, value in db.execute(_CURVES, {"run": run.name}):
            found[name].append((step, value))
    return dict(found)


def held_out_curves(run: Run, eval_ids: list[int]) -> dict[str, dict[int, float]]:
    """Return each function's mean score and the mean length, by name and then by evaluation."""
    found: dict[str, dict[int, float]] = defaultdict(dict)
    with run.read() as db:
        if db.dialect.name == "postgresql":
            db.exec_driver_sql("SET LOCAL jit = off")
        for name, eval_id, value in db.execute(_HELD_OUT_CURVES, {"ids": eval_ids or [0]}):
            found[name][eval_id] = value
    return dict(found)


def task_matcher(run: Run) -> TaskMatcher:
    row = run.row()
    return TaskMatcher(row.config, row.identity.get("environment_reads"))


def evaluated_tasks(run: Run, eval_id: int, matcher: TaskMatcher) -> dict[TaskKey, EvaluatedTask]:
    """Return an evaluation's tasks by what they ask and their answer, in the order of their file.

    Tasks that are alike in both are numbered, so that each is paired with one.
    """
    query = sa.select(groups.c.id.label("group_id"), groups.c.task_id, *TASK_COLUMNS)
    query = query.join_from(groups, tasks).where(groups.c.eval_id == eval_id)
    query = query.where(tasks.c.skip_reason.is_distinct_from(TRAINED_ON))
    found, seen = {}, Counter[tuple[str, str | None]]()
    values: dict[int, dict[str, float]] = defaultdict(dict)
    with run.read() as db:
        if db.dialect.name == "postgresql":  # compiling the view takes longer than reading it
            db.exec_driver_sql("SET LOCAL jit = off")
        for task_id, name, value in db.execute(_TASK_METRICS, {"run": run.name, "id": eval_id}):
            values[task_id][name] = float(value)
        for row in db.execute(query.order_by(tasks.c.position)):
            # "whole:" sorts after "part:".
            content = max(matcher.keys(task_from(row))), row.answer
            found[*content, seen[content]] = EvaluatedTask(
                row.group_id, row.prompt, values[row.task_id]
            )
            seen[content] += 1
    return found


def counted_versions(run: Run, eval_id: int) -> dict[str, str]:
    """Return the version of each function behind an evaluation's rewards."""
    query = sa.select(scores.c.function, scores.c.version).distinct()
    query = query.select_from(groups.join(trajectories).join(scores))
    query = query.where(groups.c.eval_id == eval_id, scores.c.counted, scores.c.function != ENDING)
    with run.read() as db:
        return dict(db.execute(query).all())


def completion_in(run: Run, group_id: int, function: str | None, *, best: bool) -> str:
    """Return that of the group's best or worst rollout, by one function or else by its reward."""
    value: sa.ColumnElement[float] = trajectories.c.reward
    if function is not None:
        own = sa.select(sa.func.max(scores.c.value)).filter_by(function=function, counted=True)
        value = own.where(scores.c.trajectory_id == trajectories.c.id).scalar_subquery()
    order = (value.desc() if best else value.asc()).nulls_last()
    query = sa.select(trajectories.c.completion).filter_by(group_id=group_id)
    with run.read() as db:
        return db.scalar(query.order_by(order, trajectories.c.id).limit(1)) or ""
