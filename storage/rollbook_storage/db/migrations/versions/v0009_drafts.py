"""The part of a reply that has been sampled so far, for agents that stream it."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0009", "0008"


def upgrade() -> None:
    op.add_column("rb_exchanges", sa.Column("draft", sa.Text))
