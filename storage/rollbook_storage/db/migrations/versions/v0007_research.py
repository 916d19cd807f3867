"""Named held-out sets and their metrics, branches of runs, and text that can be searched."""

import sqlalchemy as sa
from alembic import op

from rollbook_storage.db.migrations.versions.v0001_initial import ID, NOW, VIEWS

revision, down_revision = "0007", "0006"


def upgrade() -> None:
    """One function for each part, in the order in which they depend on each other."""
    _add_branches()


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
    _replace_view("runs", runs.format(now=NOW[op.get_bind().dialect.name]))
    for name in ("steps", "metrics"):
        _replace_view(name, f"{VIEWS[name]} AND s.step > coalesce(r.parent_step, 0)")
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


def _replace_view(name: str, query: str) -> None:
    """It is not dropped where that can be helped, as users may have built views on it."""
    if is_sqlite := op.get_bind().dialect.name == "sqlite":
        op.execute(f"DROP VIEW {name}")
    op.execute(f"CREATE {'' if is_sqlite else 'OR REPLACE '}VIEW {name} AS {query}")
