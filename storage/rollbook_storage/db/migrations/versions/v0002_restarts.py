"""A record of each worker that was replaced."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0002", "0001"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "rb_restarts",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("run_id", _ID, sa.ForeignKey("rb_runs.id"), nullable=False, index=True),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
    )
    op.execute(
        "CREATE VIEW restarts AS SELECT r.name AS run, x.role, x.reason, x.at "
        "FROM rb_restarts x JOIN rb_runs r ON r.id = x.run_id"
    )
