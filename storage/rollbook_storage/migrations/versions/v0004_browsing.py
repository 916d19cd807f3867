"""What paging through a large run needs."""

revision, down_revision = "0004", "0003"


def upgrade() -> None:
    pass
