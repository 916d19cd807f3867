"""The first schema and its views."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NOW = {
    "postgresql": "extract(epoch FROM statement_timestamp())",
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
}

VIEWS = {
    "runs": """
        SELECT r.name AS run,
               CASE WHEN r.status IN ('running', 'stopping') AND NOT d.expires_at > {now}
                    THEN 'interrupted' ELSE r.status END AS status,
               r.reason,
               (SELECT v.step FROM rb_versions v WHERE v.run_id = r.id AND NOT v.abandoned
                ORDER BY v.version DESC LIMIT 1) AS step,
               r.config, r.created_at
        FROM rb_runs r LEFT JOIN rb_workers d ON d.id = r.driver_id
    """,
    "workers": """
        SELECT r.name AS run, w.id AS worker_id, w.role, w.host, w.pid, w.waiting_for
        FROM rb_workers w JOIN rb_runs r ON r.id = w.run_id
        WHERE w.expires_at > {now}
    """,
    "tasks": """
        SELECT r.name AS run, t.id AS task_id,
               CASE WHEN d.split = 'eval' THEN 'eval' ELSE 'train' END AS split,
               CASE WHEN t.skip_reason IS NOT NULL THEN 'skipped'
                    WHEN g.id IS NULL AND r.status = 'finished' THEN 'unused'
                    WHEN g.id IS NULL OR g.status = 'queued' THEN 'pending'
                    WHEN g.status = 'failed' THEN 'failed'
                    WHEN g.status IN ('trained', 'evaluated', 'dropped') THEN 'completed'
                    ELSE 'running' END AS status,
               CASE WHEN t.skip_reason IS NOT NULL THEN t.skip_reason
                    WHEN g.id IS NULL AND r.status = 'finished' THEN 'run_finished'
                    ELSE g.reason END AS reason,
               t.key, t.prompt, t.answer, d.source
        FROM rb_tasks t
        JOIN rb_runs r ON r.id = t.run_id
        JOIN rb_datasets d ON d.id = t.dataset_id
        LEFT JOIN rb_groups g ON g.id = (SELECT max(id) FROM rb_groups WHERE task_id = t.id)
    """,
    "trajectories": """
        SELECT r.name AS run, j.id AS trajectory_id, g.task_id, j.group_id,
               CASE WHEN g.eval_id IS NULL THEN 'train' ELSE 'eval' END AS split,
               CASE WHEN j.left_out IS NULL AND g.trained_count > 0 THEN 'trained'
                    WHEN j.left_out = 'no_score' OR g.status = 'failed' THEN 'failed'
                    WHEN j.left_out IS NOT NULL OR g.status = 'dropped' THEN 'abandoned'
                    ELSE g.status END AS status,
               CASE WHEN j.left_out IS NULL AND g.trained_count > 0 THEN NULL
                    ELSE coalesce(j.left_out, g.reason) END AS reason,
               j.policy_version, j.prompt_tokens, j.completion_tokens, j.completion,
               j.reward, j.advantage,
               CASE WHEN j.left_out IS NULL THEN g.trained_count ELSE 0 END AS trained_count,
               CASE WHEN j.left_out IS NULL THEN g.trained_step END AS trained_step,
               g.policy_step, g.epoch, g.eval_id, j.origin, j.ending, j.seed,
               j.turns, j.final_answer, j.error AS episode_error
        FROM rb_trajectories j
        JOIN rb_groups g ON g.id = j.group_id
        JOIN rb_runs r ON r.id = g.run_id
    """,
    "turns": """
        SELECT r.name AS run, t.trajectory_id, t.turn, t.state, t.policy_version, t.prompt_tokens,
               t.completion_tokens, t.completion, t.observation, t.rewrite
        FROM rb_turns t
        JOIN rb_trajectories j ON j.id = t.trajectory_id
        JOIN rb_groups g ON g.id = j.group_id
        JOIN rb_runs r ON r.id = g.run_id
    """,
    "tool_calls": """
        SELECT r.name AS run, c.trajectory_id, c.turn, c.position, c.tool, c.arguments, c.result,
               c.failure, c.seconds
        FROM rb_tool_calls c
        JOIN rb_trajectories j ON j.id = c.trajectory_id
        JOIN rb_groups g ON g.id = j.group_id
        JOIN rb_runs r ON r.id = g.run_id
    """,
    "scores": """
        SELECT r.name AS run, s.trajectory_id, s.function, s.version, s.value, s.error,
               CASE WHEN s.counted THEN 1 ELSE 0 END AS counted
        FROM rb_scores s
        JOIN rb_trajectories j ON j.id = s.trajectory_id
        JOIN rb_groups g ON g.id = j.group_id
        JOIN rb_runs r ON r.id = g.run_id
    """,
    "steps": """
        SELECT r.name AS run, s.step, s.reward, s.loss, s.trained_tokens, s.max_staleness,
               CASE WHEN v.gap IS NULL OR s.on_policy_gap > v.gap THEN s.on_policy_gap
                    ELSE v.gap END AS logprob_gap,
               s.seconds, s.version AS policy_version, s.skip_reason, v.created_at
        FROM rb_steps s
        JOIN rb_versions v ON v.run_id = s.run_id AND v.version = s.version
        JOIN rb_runs r ON r.id = s.run_id
        WHERE NOT v.abandoned
    """,
    "metrics": """
        SELECT r.name AS run, s.step, m.name, m.value
        FROM rb_metrics m
        JOIN rb_steps s ON s.id = m.step_id
        JOIN rb_versions v ON v.run_id = s.run_id AND v.version = s.version
        JOIN rb_runs r ON r.id = s.run_id
        WHERE NOT v.abandoned
    """,
    "policy_versions": """
        SELECT r.name AS run, v.version AS policy_version, v.step,
               CASE WHEN v.abandoned THEN 'abandoned'
                    WHEN v.checkpoint IS NOT NULL THEN 'checkpoint'
                    WHEN v.files IS NOT NULL OR v.kind IS NULL THEN 'stored'
                    ELSE 'cleaned_up' END AS status,
               v.gap AS logprob_gap, v.epochs, v.created_at
        FROM rb_versions v JOIN rb_runs r ON r.id = v.run_id
    """,
    "evals": """
        SELECT r.name AS run, v.step, avg(j.reward) AS reward, count(j.reward) AS tasks,
               count(*) - count(j.reward) AS unscored, e.id AS eval_id,
               e.version AS policy_version, d.source
        FROM rb_evals e
        JOIN rb_runs r ON r.id = e.run_id
        JOIN rb_datasets d ON d.id = e.dataset_id
        JOIN rb_versions v ON v.run_id = e.run_id AND v.version = e.version
        JOIN rb_groups g ON g.eval_id = e.id
        LEFT JOIN rb_trajectories j ON j.group_id = g.id
        WHERE NOT v.abandoned
        GROUP BY r.name, v.step, e.id, e.version, d.source
        HAVING count(CASE WHEN g.status NOT IN ('evaluated', 'failed') THEN 1 END) = 0
    """,
}


def upgrade() -> None:
    _create_runs_and_tasks()
    _create_history()
    _create_rollouts()
    _create_episodes()
    now = NOW[op.get_bind().dialect.name]
    for name, query in VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query.format(now=now)}")


def _create_runs_and_tasks() -> None:
    op.create_table(
        "rb_runs",
        _id(),
        sa.Column("name", sa.Text, nullable=False, unique=True),
        *_required(blob_prefix=sa.Text, status=sa.Text, config=sa.Text, identity=sa.Text),
        *_required(created_at=sa.Double),
        *_optional(reason=sa.Text, driver_id=ID, learner_id=ID),
    )
    op.create_table(
        "rb_workers",
        _id(),
        _link("run_id", "runs", index=True),
        *_required(role=sa.Text, host=sa.Text, pid=sa.Integer, expires_at=sa.Double),
        *_optional(waiting_for=sa.Text, version=sa.Integer),
    )
    op.create_table(
        "rb_datasets",
        _id(),
        _link("run_id", "runs"),
        *_required(split=sa.Text, source=sa.Text, digest=sa.Text),
        sa.UniqueConstraint("run_id", "split", "digest", name="rb_datasets_content"),
    )
    op.create_table(
        "rb_tasks",
        _id(),
        _link("run_id", "runs"),
        _link("dataset_id", "datasets"),
        *_required(position=sa.BigInteger, epoch=sa.Integer, turn=sa.BigInteger),
        *_required(key=sa.Text, prompt=sa.Text),
        *_optional(answer=sa.Text, exact=sa.Text, skip_reason=sa.Text),
        sa.Index("rb_tasks_queue", "dataset_id", "epoch", "turn"),
    )


def _create_history() -> None:
    op.create_table(
        "rb_versions",
        _link("run_id", "runs", primary_key=True),
        sa.Column("version", sa.Integer, primary_key=True),
        *_required(step=sa.Integer, abandoned=sa.Boolean, created_at=sa.Double),
        *_optional(gap=sa.Double, kind=sa.Text, files=sa.Text, checkpoint=sa.Text, probe=sa.Text),
        *_optional(epochs=sa.Integer),
    )
    op.create_table(
        "rb_steps",
        _id(),
        _link("run_id", "runs"),
        *_required(step=sa.Integer, version=sa.Integer, trained_tokens=sa.BigInteger),
        *_required(max_staleness=sa.Integer, seconds=sa.Double),
        *_optional(skip_reason=sa.Text, reward=sa.Double, loss=sa.Double, on_policy_gap=sa.Double),
        sa.UniqueConstraint("run_id", "version", name="rb_steps_version"),
    )
    op.create_table(
        "rb_metrics",
        _link("step_id", "steps", primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        *_optional(value=sa.Double),
    )
    op.create_table(
        "rb_evals",
        _id(),
        _link("run_id", "runs", index=True),
        _link("dataset_id", "datasets"),
        *_required(version=sa.Integer),
    )


def _create_rollouts() -> None:
    op.create_table(
        "rb_groups",
        _id(),
        _link("run_id", "runs"),
        _link("task_id", "tasks", index=True),
        _link("eval_id", "evals", nullable=True, index=True),
        *_required(epoch=sa.Integer, status=sa.Text, fence=sa.Integer, lost_leases=sa.Integer),
        *_required(trained_count=sa.Integer, given=sa.Boolean),
        *_optional(reason=sa.Text, worker_id=ID, policy_step=sa.Integer, missing=sa.Integer),
        *_optional(newest_version=sa.Integer, settled_step=sa.Integer, trained_step=sa.Integer),
        sa.Index("rb_groups_queue", "run_id", "status", "id"),
        sa.Index("rb_groups_settled", "run_id", "settled_step"),
    )
    op.create_table(
        "rb_uses",
        _link("step_id", "steps", primary_key=True),
        _link("group_id", "groups", primary_key=True, index=True),
    )
    op.create_table(
        "rb_trajectories",
        _id(),
        _link("group_id", "groups", index=True),
        *_required(origin=sa.Text, ending=sa.Text, seed=sa.BigInteger),
        *_required(prompt_tokens=sa.Integer, completion_tokens=sa.Integer),
        *_optional(policy_version=sa.Integer, reward=sa.Double, advantage=sa.Double),
        *_required(turns=sa.Integer),
        *_optional(left_out=sa.Text, final_answer=sa.Text, error=sa.Text),
        *_required(completion=sa.Text),
    )
    op.create_table(
        "rb_payloads",
        _link("trajectory_id", "trajectories", primary_key=True, autoincrement=False),
        *_required(data=sa.LargeBinary),
    )
    op.create_table(
        "rb_scores",
        _link("trajectory_id", "trajectories", primary_key=True),
        sa.Column("function", sa.Text, primary_key=True),
        sa.Column("version", sa.Text, primary_key=True),
        *_required(counted=sa.Boolean),
        *_optional(value=sa.Double, error=sa.Text),
    )


def _create_episodes() -> None:
    op.create_table(
        "rb_turns",
        _link("trajectory_id", "trajectories", primary_key=True),
        sa.Column("turn", sa.Integer, primary_key=True),
        *_required(state=sa.Text, prompt_tokens=sa.Integer, completion_tokens=sa.Integer),
        *_optional(policy_version=sa.Integer, rewrite=sa.Text, observation=sa.Text),
        *_required(completion=sa.Text),
    )
    op.create_table(
        "rb_tool_calls",
        _link("trajectory_id", "trajectories", primary_key=True),
        sa.Column("turn", sa.Integer, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        *_optional(failure=sa.Text),
        *_required(seconds=sa.Double, tool=sa.Text, arguments=sa.Text, result=sa.Text),
    )


def _id() -> sa.Column[int]:
    return sa.Column("id", ID, primary_key=True)


def _link(name: str, table: str, *, nullable: bool = False, **options: Any) -> sa.Column[int]:
    return sa.Column(name, ID, sa.ForeignKey(f"rb_{table}.id"), nullable=nullable, **options)


def _required(**kinds: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in kinds.items()]


def _optional(**kinds: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name, kind in kinds.items()]
