"""Teachers' log-probs, and rewards and advantages by turn."""

import sqlalchemy as sa
from alembic import op

from rollbook_storage.db.migrations.versions.v0001_initial import ID, VIEWS
from rollbook_storage.db.migrations.versions.v0007_research import replace_view

revision, down_revision = "0008", "0007"


def upgrade() -> None:
    op.add_column("rb_turns", sa.Column("reward", sa.Double))
    op.add_column("rb_turns", sa.Column("advantage", sa.Double))
    columns = "t.rewrite, t.reward, coalesce(t.advantage, j.advantage) AS advantage"
    replace_view("turns", VIEWS["turns"].replace("t.rewrite", columns))
    op.add_column("rb_scores", sa.Column("by_turn", sa.Text))
    replace_view("scores", VIEWS["scores"].replace("AS counted", "AS counted, s.logged, s.by_turn"))
    op.create_table(
        "rb_teacher_scores",
        sa.Column("trajectory_id", ID, sa.ForeignKey("rb_trajectories.id"), primary_key=True),
        sa.Column("version", sa.Text, primary_key=True),
        sa.Column("teacher", sa.Text, nullable=False),
        sa.Column("counted", sa.Boolean, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("logprob", sa.Double),
        sa.Column("kl", sa.Double),
        sa.Column("token_logprobs", sa.Text),
        sa.Column("top", sa.LargeBinary),
    )
    op.execute(
        """CREATE VIEW teacher_scores AS
        SELECT r.name AS run, s.trajectory_id, s.teacher, s.version, s.logprob, s.kl,
               s.token_logprobs, s.error, CASE WHEN s.counted THEN 1 ELSE 0 END AS counted
        FROM rb_teacher_scores s
        JOIN rb_trajectories j ON j.id = s.trajectory_id
        JOIN rb_groups g ON g.id = j.group_id
        JOIN rb_runs r ON r.id = g.run_id"""
    )
