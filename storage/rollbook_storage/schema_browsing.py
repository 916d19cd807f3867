"""The part of the schema that only readers and `rollbook prune` use."""

import sqlalchemy as sa

from rollbook_storage.columns import Id, Now, Number, Text
from rollbook_storage.schema import groups, metadata, trajectories

sa.Index("rb_groups_in_order", groups.c.run_id, groups.c.id)
sa.Index("rb_trajectories_reward", trajectories.c.reward)
sa.Index("rb_trajectories_ending", trajectories.c.ending, trajectories.c.group_id)
sa.Index("rb_trajectories_version", trajectories.c.policy_version, trajectories.c.group_id)

prunings = sa.Table(
    "rb_prunings",
    metadata,
    sa.Column("run_id", Id, sa.ForeignKey("rb_runs.id"), primary_key=True),
    sa.Column("part", Text, primary_key=True),
    sa.Column("at", Number, nullable=False, default=Now()),
)
