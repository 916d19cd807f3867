"""Tasks and episodes that arrive while a run is live."""

import sqlalchemy as sa
from alembic import op

from rollbook_storage.db.migrations.versions.v0001_initial import ID, NOW, VIEWS

revision, down_revision = "0003", "0002"


def upgrade() -> None:
    _alter_tasks()
    _create_episodes()
    runs = VIEWS["runs"].replace("'running', 'stopping'", "'running', 'paused', 'stopping'")
    runs = runs.format(now=NOW[dialect := op.get_bind().dialect.name])
    if dialect == "sqlite":
        op.execute("DROP VIEW runs")
        op.execute(f"CREATE VIEW runs AS {runs}")
    else:  # users may have built views on it, and granted it to their roles
        op.execute(f"CREATE OR REPLACE VIEW runs AS {runs}")


def _alter_tasks() -> None:
    op.add_column("rb_datasets", sa.Column("posted", sa.BigInteger))
    op.add_column("rb_tasks", sa.Column("idempotency_key", sa.Text))
    op.add_column("rb_tasks", sa.Column("digest", sa.Text))
    has_key = sa.text("idempotency_key IS NOT NULL")
    op.create_index(
        "rb_tasks_idempotency",
        "rb_tasks",
        ["idempotency_key", "dataset_id"],
        unique=True,
        sqlite_where=has_key,
        postgresql_where=has_key,
    )
    op.create_index("rb_tasks_pages", "rb_tasks", ["run_id", "id"])


def _create_episodes() -> None:
    op.create_table(
        "rb_episodes",
        sa.Column("id", ID, primary_key=True),
        sa.Column("run_id", ID, sa.ForeignKey("rb_runs.id"), nullable=False),
        _part_of("group_id", "rb_groups.id", index=True),
        sa.Column("slot", sa.Integer, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("reason", sa.Text),
        sa.Column("reward", sa.Double),
        sa.Column("patience", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double),
        sa.Column("max_turns", sa.Integer, nullable=False),
        sa.Index("rb_episodes_queue", "run_id", "status", "id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "rb_exchanges",
        _part_of("episode_id", "rb_episodes.id", primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("reply", sa.Text),
        sa.Column("record", sa.LargeBinary),
        sa.Column("version", sa.Integer),
        sa.Column("delivered", sa.Boolean, nullable=False),
    )


def _part_of(name: str, owner: str, **options: bool) -> sa.Column[int]:
    link = sa.ForeignKey(owner, ondelete="CASCADE")
    return sa.Column(name, ID, link, nullable=False, **options)  # type: ignore[arg-type]
