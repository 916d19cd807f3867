"""Named held-out sets and their metrics, branches of runs, and text that can be searched."""

revision, down_revision = "0007", "0006"


def upgrade() -> None:
    """One function for each part, in the order in which they depend on each other."""
