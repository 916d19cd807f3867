"""What makes figures comparable: settings by step and by evaluation, and the held-out tasks."""

import json
from collections import defaultdict
from typing import Any

import msgpack
import sqlalchemy as sa
from alembic import op

from rollbook_storage.db.migrations.versions.v0001_initial import ID, VIEWS

revision, down_revision = "0005", "0004"

_VIEWS = {
    "tasks": VIEWS["tasks"].replace("d.source", "coalesce(t.source, d.source) AS source"),
    "evals": VIEWS["evals"]
    .replace(
        "AS policy_version, d.source",
        "AS policy_version, d.source, e.settings, "
        "CASE WHEN e.on_curve THEN 1 ELSE 0 END AS on_curve",
    )
    .replace("e.version, d.source", "e.version, d.source, e.settings, e.on_curve"),
}
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_OTHER_SETTINGS = (
    *("max_new_tokens", "max_prompt_tokens", "stop_tokens", "max_turns", "tool_call_parser"),
    *("end_on_plain_reply", "repetition_early_stop_times", "enable_repetition_compress"),
    *("new_context", "context_margin", "outside_agents", "max_tool_result_chars"),
)


def upgrade() -> None:
    _alter_tables()
    db = op.get_bind()
    for run in db.execute(sa.text("SELECT id, config, identity FROM rb_runs")).all():
        if config := json.loads(run.config):
            _describe_steps(db, run)
            _describe_evals(db, run.id, config)
    is_sqlite = db.dialect.name == "sqlite"
    for name, query in _VIEWS.items():
        if is_sqlite:
            op.execute(f"DROP VIEW {name}")
        # Replaced rather than dropped where possible, as users may have built views on it.
        op.execute(f"CREATE {'' if is_sqlite else 'OR REPLACE '}VIEW {name} AS {query}")


def _alter_tables() -> None:
    op.create_table(
        "rb_configs",
        sa.Column("id", ID, primary_key=True),
        sa.Column("run_id", ID, sa.ForeignKey("rb_runs.id"), nullable=False, index=True),
        sa.Column("config", sa.Text, nullable=False),
        sa.Column("reward_versions", sa.Text),
    )
    op.create_table(
        "rb_held_out",
        sa.Column("run_id", ID, sa.ForeignKey("rb_runs.id"), primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
    )
    op.add_column("rb_runs", sa.Column("eval_settings", sa.Text))
    op.add_column("rb_datasets", sa.Column("screened", sa.BigInteger))
    op.add_column("rb_tasks", sa.Column("source", sa.Text))
    op.add_column("rb_steps", sa.Column("config_id", ID))
    op.add_column("rb_evals", sa.Column("settings", sa.Text))
    op.add_column("rb_evals", sa.Column("on_curve", sa.Boolean))


def _describe_steps(db: sa.Connection, run: sa.Row[Any]) -> None:
    """Only the config of the last start was kept. Having no reward versions marks it as such."""
    unset: dict[str, Any] = {"model.glimpse": None, "data.chat_template_kwargs": {}}
    values = {"run": run.id, "identity": json.dumps(unset | json.loads(run.identity))}
    values["config"] = json.dumps(json.loads(run.config, object_hook=_without_free_values))
    for statement in (
        "INSERT INTO rb_configs (run_id, config) VALUES (:run, :config)",
        """UPDATE rb_steps SET config_id = (SELECT id FROM rb_configs WHERE run_id = :run)
           WHERE run_id = :run""",
        "UPDATE rb_runs SET identity = :identity WHERE id = :run",
    ):
        db.execute(sa.text(statement), values)


def _without_free_values(section: dict[str, Any]) -> dict[str, Any]:
    """These were stored with whatever the environment put in them, and cards are published."""
    free = ("options", "extra_body", "system_prompt", "where", "judge_prompt_template")
    return {key: value for key, value in section.items() if key not in free}


def _describe_evals(db: sa.Connection, run_id: int, config: dict[str, Any]) -> None:
    """The curve is the largest set of versions that were evaluated alike."""
    query = """SELECT e.id, e.dataset_id, e.version, (
                   SELECT p.data FROM rb_groups g JOIN rb_trajectories j ON j.group_id = g.id
                   JOIN rb_payloads p ON p.trajectory_id = j.id
                   WHERE g.eval_id = e.id ORDER BY j.prompt_tokens LIMIT 1) AS payload
               FROM rb_evals e WHERE e.run_id = :run ORDER BY e.id"""
    alike = defaultdict(list)
    for row in db.execute(sa.text(query), {"run": run_id}).all():
        alike[row.dataset_id, _settings(config["sampler"], row.payload)].append(row)
    curve = max(alike, key=lambda key: len({row.version for row in alike[key]}), default=None)
    update = sa.text("UPDATE rb_evals SET settings = :settings, on_curve = :on WHERE id = :id")
    for key, rows in alike.items():
        db.execute(update, [{"settings": key[1], "on": key == curve, "id": row.id} for row in rows])


def _settings(sampler: dict[str, Any], payload: bytes | None) -> str:
    """A rollout says how it was sampled. If its tokens were pruned, the config has to do."""
    settings = {key: sampler.get(key) for key in (*_SAMPLING, *_OTHER_SETTINGS)}
    if sampler.get("eval_temperature") is not None:
        settings["temperature"] = sampler["eval_temperature"]
    if payload is not None:
        sampling = msgpack.unpackb(payload, unicode_errors="surrogatepass")["sampling"]
        settings |= {key: sampling[key] for key in (*_SAMPLING, "max_new_tokens")}
    return json.dumps({key: value for key, value in sorted(settings.items()) if _is_set(value)})


def _is_set(value: Any) -> bool:
    return value is not None and value is not False and value != []
