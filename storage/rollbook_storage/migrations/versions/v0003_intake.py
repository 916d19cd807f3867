"""Tasks and episodes that arrive while a run is live."""

revision, down_revision = "0003", "0002"


def upgrade() -> None:
    pass
