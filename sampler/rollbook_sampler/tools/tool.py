"""The types that all tools share: a tool's description, its output, and how a call fails."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from rollbook_core.errors import RollbookError
from rollbook_core.types import Message

if TYPE_CHECKING:
    from rollbook_sampler.tools.interpreter import PythonTool
    from rollbook_sampler.tools.mcp import Server
    from rollbook_sampler.tools.mcp.manager import Manager
    from rollbook_sampler.tools.python.functions import Function

START_SECONDS = 60.0  # for a server to start or accept a connection, and again to list its tools
MAX_REPLY_BYTES = 64 * 2**20  # of a manager's reply, or of one event from an HTTP server

Arguments = dict[str, object]
JsonSchema = dict[str, Any]
FailureKind = Literal["formaterror", "toolfailed"]


@dataclass(frozen=True)
class Tool:
    server: str  # the prefix of its name, should that clash
    name: str  # as its server knows it
    description: str
    parameters: JsonSchema
    source: "Server | Manager | Function | PythonTool" = field(compare=False)  # what runs it


@dataclass(frozen=True)
class ToolImage:
    mime_type: str
    data: bytes


@dataclass(frozen=True)
class ToolOutput:
    """What a tool returned, before it is bounded and its secrets are hidden."""

    text: str
    images: tuple[ToolImage, ...] = ()
    structured: object = None  # what an MCP server sent beside the text


@dataclass(frozen=True)
class ToolResult:
    """What a call gives back to the episode."""

    content: str  # what the model is shown
    images: tuple[ToolImage, ...] = ()
    failure: FailureKind | None = None
    messages: list[Message] | None = None  # a history tool's replacement for the history
    chosen_tools: list[str] | None = None  # and for the tool list, by the names that are shown


class ToolServerError(RollbookError):
    """A tool server cannot be reached, or does not list its tools."""


class CallError(Exception):
    """A call failed. The model is shown `error` and `detail`."""

    def __init__(self, error: str, detail: str, kind: FailureKind = "toolfailed") -> None:
        super().__init__(detail)
        self.error, self.detail, self.kind = error, detail, kind


def timed_out(seconds: float) -> CallError:
    return CallError("timeout", f"The tool gave no answer in {seconds:g} s.")


def failed(kind: FailureKind, error: str, detail: str) -> ToolResult:
    return ToolResult(json_text({"error": error, "detail": detail}), failure=kind)


def json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_text(value: object) -> str:
    """Return text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json_text(value)
