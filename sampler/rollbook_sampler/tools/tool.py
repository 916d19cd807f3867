"""What every source of tools provides: a description, and a reply or an error."""

from dataclasses import dataclass, field
from typing import Any

from rollbook_core.errors import RollbookError
from rollbook_sampler.tools.results import FailureKind, ToolImage

START_SECONDS = 60.0  # for a server to start or accept a connection, and again to list its tools
MAX_REPLY_BYTES = 64 * 2**20  # of a manager's reply, or of one event from an HTTP server


class ToolServerError(RollbookError):
    """A tool server cannot be reached, or does not list its tools."""


class CallError(Exception):
    """A call failed. The model is shown `error` and `detail`."""

    def __init__(self, error: str, detail: str, kind: FailureKind = "toolfailed") -> None:
        super().__init__(detail)
        self.error, self.detail, self.kind = error, detail, kind


def timed_out(seconds: float) -> CallError:
    return CallError("timeout", f"The tool gave no answer in {seconds:g} s.")


@dataclass(frozen=True)
class Tool:
    server: str  # the prefix of its name, should that clash
    name: str  # as its server knows it
    description: str
    parameters: dict[str, Any]
    source: Any = field(compare=False)  # what runs it: a server, the manager or a function


@dataclass(frozen=True)
class Reply:
    text: str
    images: tuple[ToolImage, ...] = ()
    structured: Any = None  # what an MCP server sent beside the text
