"""What paging through a large run needs, and a record of what was pruned."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0004", "0003"

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_VIEWS = {
    "prunings": """
        SELECT r.name AS run, p.part, p.at FROM rb_prunings p JOIN rb_runs r ON r.id = p.run_id
    """,
    "policy_versions": """
        SELECT r.name AS run, v.version AS policy_version, v.step,
               CASE WHEN v.abandoned THEN 'abandoned'
                    WHEN v.kind IS NOT NULL AND p.run_id IS NOT NULL THEN 'cleaned_up'
                    WHEN v.checkpoint IS NOT NULL THEN 'checkpoint'
                    WHEN v.files IS NOT NULL OR v.kind IS NULL THEN 'stored'
                    ELSE 'cleaned_up' END AS status,
               v.gap AS logprob_gap, v.epochs, v.created_at
        FROM rb_versions v
        JOIN rb_runs r ON r.id = v.run_id
        LEFT JOIN rb_prunings p ON p.run_id = v.run_id AND p.part = 'weights'
    """,
}


def upgrade() -> None:
    op.create_index("rb_groups_in_order", "rb_groups", ["run_id", "id"])
    op.create_index("rb_trajectories_reward", "rb_trajectories", ["reward"])
    op.create_index("rb_trajectories_ending", "rb_trajectories", ["ending", "group_id"])
    op.create_index("rb_trajectories_version", "rb_trajectories", ["policy_version", "group_id"])
    op.create_table(
        "rb_prunings",
        sa.Column("run_id", _ID, sa.ForeignKey("rb_runs.id"), primary_key=True),
        sa.Column("part", sa.Text, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
    )
    # Replaced rather than dropped where possible, as users may have built views on it.
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    if is_sqlite:
        op.execute("DROP VIEW policy_versions")
    for name, query in _VIEWS.items():
        op.execute(f"CREATE {'' if is_sqlite else 'OR REPLACE '}VIEW {name} AS {query}")
