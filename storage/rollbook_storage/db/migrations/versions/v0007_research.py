"""Named held-out sets and their metrics, branches of runs, and scores that came late."""

import json
import re
from typing import Any

import sqlalchemy as sa
from alembic import op

from rollbook_storage.db.migrations.versions.v0001_initial import ID, NOW, VIEWS

revision, down_revision = "0007", "0006"


def upgrade() -> None:
    """One function for each part, in the order in which they depend on each other."""
    _add_branches()
    _mark_added_tasks()
    _measure_evaluations()
    _keep_what_rewards_log()
    _name_late_scores()


def _add_branches() -> None:
    for table, name, kind in (
        ("rb_runs", "parent", sa.Text),
        ("rb_runs", "parent_step", sa.Integer),
        ("rb_runs", "ancestors", sa.Text),
        ("rb_tasks", "first_epoch", sa.Integer),
        ("rb_tasks", "inherited_trained", sa.Boolean),
        ("rb_tasks", "inherited_flat", sa.Integer),
        ("rb_versions", "kept_for", sa.Text),
        ("rb_versions", "kept_bytes", sa.BigInteger),
    ):
        op.add_column(table, sa.Column(name, kind))
    op.create_table(
        "rb_trained_keys",
        sa.Column("run_id", ID, sa.ForeignKey("rb_runs.id"), primary_key=True),
        sa.Column("matcher", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
    )
    runs = VIEWS["runs"].replace("'running', 'stopping'", "'running', 'paused', 'stopping'")
    runs = runs.replace("r.created_at", "r.created_at, r.parent, r.parent_step")
    replace_view("runs", runs.format(now=NOW[op.get_bind().dialect.name]))
    for name in ("steps", "metrics"):
        replace_view(name, f"{VIEWS[name]} AND s.step > coalesce(r.parent_step, 0)")
    op.execute(
        """CREATE VIEW kept_steps AS
        SELECT r.name AS run, v.step, v.version AS policy_version,
               CASE WHEN v.step = 0 THEN 'start' ELSE coalesce(v.kept_for, 'newest') END AS reason,
               CASE WHEN v.step = 0 THEN 0 ELSE v.kept_bytes END AS bytes
        FROM rb_versions v
        JOIN rb_runs r ON r.id = v.run_id
        LEFT JOIN rb_prunings p ON p.run_id = v.run_id AND p.part = 'weights'
        WHERE NOT v.abandoned AND v.step >= coalesce(r.parent_step, 0)
          AND (v.step = 0 OR (v.checkpoint IS NOT NULL AND p.run_id IS NULL))"""
    )


def _mark_added_tasks() -> None:
    op.add_column("rb_tasks", sa.Column("added_step", sa.Integer))
    columns = "coalesce(t.source, d.source) AS source, t.added_step"
    replace_view("tasks", VIEWS["tasks"].replace("d.source", columns))


# SQLite hands a condition on a view down through one GROUP BY only, and has no statistics to order
# joins by. So there, {join} fixes that order, and means over tasks are taken in a window.
_EVALUATIONS = """
    rb_evals e
    {join} rb_runs r ON r.id = e.run_id
    {join} rb_datasets d ON d.id = e.dataset_id
    {join} rb_versions v ON v.run_id = e.run_id AND v.version = e.version
    {join} rb_groups g ON g.eval_id = e.id
"""
_IS_FINISHED = """
    NOT v.abandoned AND NOT EXISTS (SELECT 1 FROM rb_groups o WHERE o.eval_id = e.id
                                    AND o.status NOT IN ('evaluated', 'failed'))
"""
_MEAN = "(SELECT avg(j.reward) FROM rb_trajectories j WHERE j.group_id = g.id)"
_SCORED = "(SELECT count(j.reward) FROM rb_trajectories j WHERE j.group_id = g.id)"
_EVALS = f"""
    SELECT r.name AS run, v.step, avg({_MEAN}) AS reward, count({_MEAN}) AS tasks,
           count(*) - count({_MEAN}) AS unscored, e.id AS eval_id, e.version AS policy_version,
           d.source, e.settings, CASE WHEN e.on_curve THEN 1 ELSE 0 END AS on_curve,
           coalesce(d.name, 'eval') AS eval_set, CAST(sum({_SCORED}) AS bigint) AS rollouts
    FROM {_EVALUATIONS} WHERE {_IS_FINISHED}
    GROUP BY r.name, v.step, e.id, d.source, d.name
"""
# Each part of a union names its run and evaluation, so that a condition on them reaches the tables.
_TASK = """
    r.name AS run, e.id AS eval_id, v.step, coalesce(d.name, 'eval') AS eval_set,
    CASE WHEN e.on_curve THEN 1 ELSE 0 END AS on_curve, g.task_id
"""
_ROLLOUTS = f"{_EVALUATIONS} {{join}} rb_trajectories j ON j.group_id = g.id"
_BY_TASK = "GROUP BY r.name, e.id, v.step, d.name, g.task_id"
# 1 or 0, or -1 if the reward that decides has failed. See `rollbook_storage.runs.pass_rules`.
_PASSED = """
    coalesce((SELECT CASE WHEN s.value >= p.threshold THEN 1
                          WHEN s.value < p.threshold THEN 0 ELSE -1 END AS passed
              FROM rb_scores s {join} rb_pass_rules p ON p.function = s.function
              WHERE s.trajectory_id = j.id AND p.run_id = e.run_id AND s.counted
                AND (s.value IS NOT NULL OR s.error IS NOT NULL)
              ORDER BY p.place, passed LIMIT 1),
             CASE WHEN j.reward >= 1 THEN 1 ELSE 0 END)
"""
_KS = (*range(1, 11), 16, 32, 50, 64, 100, 128, 256, 512, 1024)
# 1 - C(n - c, k) / C(n, k), of Chen et al. (arXiv:2107.03374), as a product that cannot overflow.
_PASS_AT_K = f"""
    SELECT run, eval_id, step, eval_set, on_curve, task_id, 'pass@' || k AS name,
           CASE WHEN c = 0 THEN 0.0 WHEN n - c < k THEN 1.0 ELSE (
               WITH RECURSIVE draws (i, all_fail) AS (
                   SELECT 0, CAST(1 AS double precision)
                   UNION ALL
                   SELECT i + 1, all_fail * (n - c - i) / (n - i) FROM draws
                   WHERE i < k AND all_fail > 1e-18)
               SELECT 1 - min(all_fail) FROM draws) END AS value
    FROM (SELECT t.*, coalesce(ks.column1, t.drawn) AS k
          FROM (SELECT {_TASK}, count(*) AS drawn,
                       count(CASE WHEN j.reward IS NOT NULL AND {_PASSED} >= 0 THEN 1 END) AS n,
                       count(CASE WHEN j.reward IS NOT NULL AND {_PASSED} = 1 THEN 1 END) AS c
                FROM {_ROLLOUTS} WHERE {_IS_FINISHED} {_BY_TASK}) AS t
          JOIN (VALUES {", ".join(f"({k})" for k in _KS)}, (NULL)) AS ks
            ON ks.column1 IS NULL OR ks.column1 < t.drawn) AS wanted
    WHERE k <= n
"""
_TASK_METRICS = f"""
    SELECT {_TASK}, 'reward' AS name, avg(j.reward) AS value
    FROM {_ROLLOUTS} WHERE {_IS_FINISHED} AND j.reward IS NOT NULL {_BY_TASK}
    UNION ALL
    SELECT {_TASK}, 'reward/' || s.function, avg(s.value)
    FROM {_ROLLOUTS} {{join}} rb_scores s ON s.trajectory_id = j.id
    WHERE {_IS_FINISHED} AND s.counted AND s.value IS NOT NULL {_BY_TASK}, s.function
    UNION ALL
    {_PASS_AT_K}
    UNION ALL
    SELECT {_TASK}, 'completion_tokens', avg(CAST(j.completion_tokens AS double precision))
    FROM {_ROLLOUTS} WHERE {_IS_FINISHED} {_BY_TASK}
    UNION ALL
    SELECT {_TASK}, 'truncated_ratio',
           avg(CAST(CASE WHEN j.ending IN ('length', 'length_limit_error', 'turns_limit_error')
                         THEN 1 ELSE 0 END AS double precision))
    FROM {_ROLLOUTS} WHERE {_IS_FINISHED} {_BY_TASK}
"""
_EVAL_METRICS = {
    "postgresql": f"""
        SELECT run, eval_id, step, eval_set, name, avg(value) AS value,
               stddev_samp(value) / sqrt(count(*)) AS stderr, count(*) AS tasks, on_curve
        FROM ({_TASK_METRICS}) AS by_task GROUP BY run, eval_id, step, eval_set, on_curve, name
    """,
    "sqlite": f"""
        SELECT DISTINCT run, eval_id, step, eval_set, name, mean AS value,
               CASE WHEN variance < 1e-12 * mean * mean AND tasks > 1 THEN 0.0
                    ELSE sqrt(variance / (tasks - 1)) END AS stderr, tasks, on_curve
        FROM (SELECT run, eval_id, step, eval_set, on_curve, name, count(*) OVER alike AS tasks,
                     avg(value) OVER alike AS mean,
                     avg(value * value) OVER alike - power(avg(value) OVER alike, 2) AS variance
              FROM ({_TASK_METRICS})
              WINDOW alike AS (PARTITION BY eval_id, name, run, step, eval_set, on_curve))
    """,
}


def _measure_evaluations() -> None:
    """The views work from the rollouts, so they follow every rescoring and rollback."""
    op.add_column("rb_datasets", sa.Column("name", sa.Text))
    rules = op.create_table(
        "rb_pass_rules",
        sa.Column("run_id", ID, sa.ForeignKey("rb_runs.id"), primary_key=True),
        sa.Column("function", sa.Text, primary_key=True),
        sa.Column("threshold", sa.Double, nullable=False),
        sa.Column("place", sa.Integer, nullable=False),
    )
    db = op.get_bind()
    for run in db.execute(sa.text("SELECT id, config, identity FROM rb_runs")).all():
        rows = [
            {"run_id": run.id, "function": label, "threshold": 1.0, "place": place}
            for place, label in enumerate(_deciding_order(run), 1)
        ]
        op.bulk_insert(rules, rows)

    dialect = db.dialect.name
    join = "CROSS JOIN" if dialect == "sqlite" else "JOIN"
    replace_view("evals", _EVALS.format(join=join))
    op.execute(f"CREATE VIEW eval_task_metrics AS {_TASK_METRICS.format(join=join)}")
    op.execute(f"CREATE VIEW eval_metrics AS {_EVAL_METRICS[dialect].format(join=join)}")


def _deciding_order(run: sa.Row[Any]) -> list[str]:
    """Return the labels of a run's rewards, with correctness first and form last."""
    entries = json.loads(run.config).get("rewards", [])
    rewards = [(each["name"], each["weight"], each["label"]) for each in entries]
    rescored = json.loads(run.identity).get("rewards")
    if rescored and rescored != [[name, weight] for name, weight, _ in rewards]:
        labels = {name: label for name, _, label in rewards}
        rewards = [(name, weight, labels.get(name)) for name, weight in rescored]

    def order(reward: tuple[str, float, str | None]) -> tuple[bool, bool, float]:
        names = f"{reward[0].rpartition(':')[2]} {reward[2] or ''}".lower()
        is_form = bool(re.search("format|length|style|penalty|diversity", names))
        return is_form, not re.search("correct|accura", names), -reward[1]

    ordered = sorted(rewards, key=order)
    return list(dict.fromkeys(label or name for name, weight, label in ordered if weight > 0))


def _name_late_scores() -> None:
    """A rollout that a step left out for want of a score may get one when it is rescored."""
    query = VIEWS["trajectories"].replace(
        "j.left_out = 'no_score' OR", "(j.left_out = 'no_score' AND j.reward IS NULL) OR"
    )
    late = "WHEN j.left_out = 'no_score' AND j.reward IS NOT NULL THEN 'scored_late'"
    replace_view("trajectories", query.replace("ELSE coalesce(", f"{late} ELSE coalesce("))


def _keep_what_rewards_log() -> None:
    op.add_column("rb_scores", sa.Column("logged", sa.Text))
    replace_view("scores", VIEWS["scores"].replace("END AS counted", "END AS counted, s.logged"))


def replace_view(name: str, query: str) -> None:
    """It is not dropped where that can be helped, as users may have built views on it."""
    if is_sqlite := op.get_bind().dialect.name == "sqlite":
        op.execute(f"DROP VIEW {name}")
    op.execute(f"CREATE {'' if is_sqlite else 'OR REPLACE '}VIEW {name} AS {query}")
