"""OpenAI's chat completions, as requests and as replies."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, JsonValue, field_validator

from rollbook.api.bodies import MAX_MESSAGES, MAX_TOOLS, DataUrl
from rollbook_core.models.settings import check_template_kwargs
from rollbook_core.parsing import MAX_DEPTH, is_too_deep_json
from rollbook_storage.queues.external import ExchangeKey

StopText = Annotated[str, Field(min_length=1, max_length=200)]


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: DataUrl


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(BaseModel):
    name: str
    arguments: str

    @field_validator("arguments")
    @classmethod
    def _is_shallow(cls, text: str) -> str:
        """To the guard it is only text, but a sampler parses it."""
        if is_too_deep_json(text):
            raise ValueError(f"they are nested more than {MAX_DEPTH} deep")
        return text


class MadeCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    tool_calls: list[MadeCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    def for_the_sampler(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        rest = self.model_dump(exclude={"role", "content"}, exclude_none=True)
        return {"role": role, "content": self._content(), **{k: v for k, v in rest.items() if v}}

    def _content(self) -> str | list[dict[str, str]]:
        if not isinstance(self.content, list):
            return self.content or ""
        parts = [
            {"text": part.text} if part.type == "text" else {"image": part.image_url.url}
            for part in self.content
        ]
        return parts if any("image" in p for p in parts) else "".join(p["text"] for p in parts)


class Function(BaseModel):
    name: str = Field(min_length=1, max_length=200)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Other fields, such as `temperature`, are ignored: the run's settings draw the tokens."""

    model: str = Field("policy", max_length=200, description="Any name. It is sent back.")
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none"] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = Field(
        None, description="Variables for the chat template. They win over the run's and the task's."
    )
    reasoning_effort: str | None = Field(None, description="One such variable.")

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_variables(cls, kwargs: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        check_template_kwargs(kwargs or {})
        return kwargs

    @field_validator("response_format")
    @classmethod
    def _is_free_text(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        if value and value.get("type") != "text":
            raise ValueError("replies cannot be held to a format. Ask for it in the prompt")
        return value

    def for_the_sampler(self) -> dict[str, Any]:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        kwargs = {**effort, **(self.chat_template_kwargs or {})}
        return {
            **({"template_kwargs": kwargs} if kwargs else {}),
            "messages": [message.for_the_sampler() for message in self.messages],
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools or ()],
            "reads_calls": bool(self.tools) and self.tool_choice != "none",
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop or [],
        }


def completion(asked: ChatRequest, key: ExchangeKey, reply: dict[str, Any]) -> dict[str, Any]:
    choice = {"index": 0, "message": reply["message"], "finish_reason": reply["finish_reason"]}
    body = {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
    return _head(asked, key, reply) | body


def events(asked: ChatRequest, key: ExchangeKey, reply: dict[str, Any]) -> Iterator[str]:
    """Yield the same reply as server-sent events."""
    head = _head(asked, key, reply) | {"object": "chat.completion.chunk"}
    message = reply["message"]
    deltas = [{"role": "assistant", "content": message["content"]}]
    deltas += [
        {"tool_calls": [c | {"index": i}]} for i, c in enumerate(message.get("tool_calls", ()))
    ]
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": reply["finish_reason"]})
    chunks = [head | {"choices": [choice]} for choice in choices]
    if asked.stream_options and asked.stream_options.include_usage:
        chunks.append(head | {"choices": [], "usage": _usage(reply)})
    for data in (*map(json.dumps, chunks), "[DONE]"):
        yield f"data: {data}\n\n"


def _head(asked: ChatRequest, key: ExchangeKey, reply: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{key[0]}-{key[1]}",
        "created": int(time.time()),
        "model": asked.model,
        "system_fingerprint": f"policy-version-{reply['policy_version']}",
    }


def _usage(reply: dict[str, Any]) -> dict[str, int]:
    counts = {name: reply[name] for name in ("prompt_tokens", "completion_tokens")}
    return counts | {"total_tokens": sum(counts.values())}
