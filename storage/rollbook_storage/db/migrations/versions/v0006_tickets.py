"""The tickets of workers that take turns on a GPU."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0006", "0005"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "rb_tickets",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("worker_id", _ID, sa.ForeignKey("rb_workers.id"), nullable=False),
    )
