"""How much a caller may send. docs/api.md states each limit."""

from dataclasses import dataclass

MAX_BODY_BYTES = 32 << 20
MAX_QUEUED_TASKS = 1_000_000
MAX_TASKS_PER_REQUEST = 10_000


@dataclass(frozen=True)
class Limits:
    body_bytes: int = MAX_BODY_BYTES
    queued_tasks: int = MAX_QUEUED_TASKS
