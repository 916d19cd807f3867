"""How much a caller may send. docs/reference/api.md states each limit."""

from dataclasses import dataclass

MAX_BODY_BYTES = 32 << 20
MAX_QUEUED_TASKS = 1_000_000
MAX_TASKS_PER_REQUEST = 10_000
MAX_TASK_CHARACTERS = 4_000_000
MAX_MEDIA_PER_TASK = 64
MAX_PRIORITY = 1_000_000
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_WAITING_REQUESTS = 4096
MAX_WAIT_SECONDS = 60
MAX_REPLY_SECONDS = 540  # under the 600 that OpenAI's clients wait


@dataclass(frozen=True)
class Limits:
    body_bytes: int = MAX_BODY_BYTES
    queued_tasks: int = MAX_QUEUED_TASKS
