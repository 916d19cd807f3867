"""What a tool call gives back to the rollout."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from rollbook_core.types import Message

FailureKind = Literal["formaterror", "toolfailed"]


@dataclass(frozen=True)
class ToolImage:
    mime_type: str
    data: bytes


@dataclass(frozen=True)
class ToolResult:
    content: str  # what the model is shown
    images: tuple[ToolImage, ...] = ()
    failure: FailureKind | None = None
    messages: list[Message] | None = None  # a history tool's replacement for the history
    chosen_tools: list[str] | None = None  # and for the tool list, by the names that are shown


def failed(kind: FailureKind, error: str, detail: str) -> ToolResult:
    return ToolResult(json_text({"error": error, "detail": detail}), failure=kind)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
