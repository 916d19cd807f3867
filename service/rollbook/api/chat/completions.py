"""OpenAI's chat completions, as requests and as replies. The other APIs are put in its terms."""

import json
import time
from abc import abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, JsonValue, field_validator, model_validator

from rollbook.api.bodies import MAX_MESSAGES, MAX_TOOLS, DataUrl
from rollbook.api.chat.stream import Json, ReplyStream, event
from rollbook_core.errors import DataError
from rollbook_core.models.settings import check_template_kwargs
from rollbook_core.parsing import MAX_DEPTH, is_too_deep_json
from rollbook_storage.queues.external import ExchangeKey

StopText = Annotated[str, Field(min_length=1, max_length=200)]
StopTexts = Annotated[list[StopText], Field(max_length=16)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
MODEL = "policy"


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
        return text or "{}"  # as some clients send for a tool without parameters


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


class ChosenFunction(BaseModel):
    name: str


class ChosenTool(BaseModel):
    type: Literal["function"]
    function: ChosenFunction


class NamedSchema(BaseModel):
    description: str | None = None
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def for_the_sampler(self) -> Json | None:
        """A grammar cannot tell a model what the fields mean, so it is also shown the schema."""
        if self.type == "text":
            return None
        if self.type == "json_object" or (named := self.json_schema) is None:
            return {"schema": {"type": "object"}, "strict": True, "instructions": None}
        lines = ["Give your final answer as JSON with this schema:", named.description]
        lines.append(json.dumps(named.schema_, ensure_ascii=False))
        instructions = "\n".join(filter(None, lines))
        return {"schema": named.schema_, "strict": bool(named.strict), "instructions": instructions}

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the type json_schema needs a `json_schema`")
        return self


class StreamOptions(BaseModel):
    include_usage: bool | None = None


@dataclass(frozen=True)
class Earlier:
    """An earlier request of the episode, as the sampler read it, and the reply."""

    request: Json
    reply: Json

    @property
    def messages(self) -> list[Json]:
        return [*self.request["messages"], ChatMessage(**self.reply["message"]).for_the_sampler()]


class ModelRequest(BaseModel):
    """Other fields, such as `temperature`, are ignored: the run's settings draw the tokens."""

    model: str = Field(MODEL, max_length=200, description="Any name. It is sent back.")
    stream: bool | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = Field(
        None, description="Variables for the chat template. They win over the run's and the task's."
    )

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_variables(cls, kwargs: dict[str, JsonValue] | None) -> dict[str, JsonValue] | None:
        check_template_kwargs(kwargs or {})
        return kwargs

    @property
    def previous_id(self) -> str | None:
        """The id of a reply to go on from, if the request has only the messages after that."""
        return None

    @abstractmethod
    def for_the_sampler(self, earlier: Earlier | None = None) -> Json:
        """`earlier` is what `previous_id` names."""

    @abstractmethod
    def answer(self, key: ExchangeKey, reply: Json) -> Json:
        """Return the sampler's reply in this API's form."""

    @abstractmethod
    def events(self, key: ExchangeKey, stream: ReplyStream) -> AsyncIterator[str]:
        """Yield the same as server-sent events."""

    def failure(self, error: Json) -> str:
        """Return the event that ends a stream with an error. Every client raises on this one."""
        return event({"type": "error", "error": error, "message": error["message"]}, "error")


class ChatRequest(ModelRequest):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: StopText | StopTexts | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    functions: None = Field(None, description="Send `tools` instead.")
    web_search_options: None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = Field(None, description="A variable for the chat template.")

    def for_the_sampler(self, earlier: Earlier | None = None) -> Json:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        answer = self.response_format and self.response_format.for_the_sampler()
        optional = {
            "template_kwargs": {**effort, **(self.chat_template_kwargs or {})},
            "must_call": self._must_call(),
            "one_call": self.parallel_tool_calls is False,
            "format": answer,
            "splits_reasoning": bool(answer),  # or the content would not be JSON
            "stream": self.stream,
        }
        return {
            **{name: value for name, value in optional.items() if value},
            **({"logprobs": self.top_logprobs or 0} if self.logprobs or self.top_logprobs else {}),
            "messages": [message.for_the_sampler() for message in self.messages],
            "tools": [tool.model_dump(exclude_none=True) for tool in self.tools or ()],
            "reads_calls": bool(self.tools) and self.tool_choice != "none",
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop": [self.stop] if isinstance(self.stop, str) else self.stop or [],
        }

    def _must_call(self) -> list[str]:
        """Return the tools of which the reply has to call one."""
        if self.tool_choice in (None, "auto", "none"):
            return []
        names = [tool.function.name for tool in self.tools or ()]
        if isinstance(self.tool_choice, ChosenTool):
            names = [name for name in names if name == self.tool_choice.function.name]
        if not names:
            raise DataError("tool_choice: it asks for a tool that is not in `tools`.")
        return names

    def answer(self, key: ExchangeKey, reply: Json) -> Json:
        choice = {"message": reply["message"], **_ending(reply)}
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        return self._head(key) | _version(reply) | body

    async def events(self, key: ExchangeKey, stream: ReplyStream) -> AsyncIterator[str]:
        head = self._head(key) | {"object": "chat.completion.chunk"}

        def chunk(delta: Json) -> str:
            return event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})

        yield chunk({"role": "assistant"})
        async for part, piece in stream.pieces():
            yield chunk({part: piece})
        reply = stream.latest
        head |= _version(reply)
        if reply["message"]["content"] == "":
            yield chunk({"content": ""})
        for index, call in enumerate(reply["message"].get("tool_calls", ())):
            yield chunk({"tool_calls": [call | {"index": index}]})
        yield event(head | {"choices": [{"delta": {}, **_ending(reply)}]})
        if self.stream_options and self.stream_options.include_usage:
            yield event(head | {"choices": [], "usage": _usage(reply)})
        yield event("[DONE]")

    def _head(self, key: ExchangeKey) -> Json:
        name = f"chatcmpl-{key[0]}-{key[1]}"
        return {"id": name, "created": int(time.time()), "model": self.model}


def text_part(text: str) -> TextPart:
    return TextPart(type="text", text=text)


def image_part(url: str) -> ImagePart:
    return ImagePart(type="image_url", image_url=ImageUrl(url=url))


def made_call(call_id: str, name: str, arguments: str) -> MadeCall:
    return MadeCall(id=call_id, function=CalledFunction(name=name, arguments=arguments))


def function_tool(name: str, description: str | None, parameters: Json | None) -> Tool:
    function = Function(name=name, description=description, parameters=parameters)
    return Tool(type="function", function=function)


def chosen_tool(name: str) -> ChosenTool:
    return ChosenTool(type="function", function=ChosenFunction(name=name))


def _version(reply: Json) -> Json:
    return {"system_fingerprint": f"policy-version-{reply['policy_version']}"}


def _ending(reply: Json) -> Json:
    logprobs = {"logprobs": {"content": reply["logprobs"]}} if "logprobs" in reply else {}
    return {"index": 0, "finish_reason": reply["finish_reason"], **logprobs}


def _usage(reply: Json) -> dict[str, int]:
    counts = {name: reply[name] for name in ("prompt_tokens", "completion_tokens")}
    return counts | {"total_tokens": sum(counts.values())}
