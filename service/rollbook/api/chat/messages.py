"""Anthropic's Messages API, as requests and as replies."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, JsonValue

from rollbook.api.bodies import MAX_MESSAGES, MAX_TOOLS
from rollbook.api.chat import completions as chat
from rollbook.api.chat.stream import Json, Part, ReplyStream, event
from rollbook_core.errors import DataError
from rollbook_storage.queues.external import ExchangeKey

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_BLOCK_TYPES: dict[Part, str] = {"reasoning_content": "thinking", "content": "text"}


class ImageSource(BaseModel):
    type: Literal["base64"]
    media_type: str = Field(pattern=r"^image/[a-z]+$")
    data: str


class Image(BaseModel):
    type: Literal["image"]
    source: ImageSource


class Thinking(BaseModel):
    type: Literal["thinking"]
    thinking: str


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[chat.TextPart | Image, Field(discriminator="type")]] = ""
    is_error: bool | None = None


Block = Annotated[
    chat.TextPart | Image | Thinking | ToolUse | ToolResult, Field(discriminator="type")
]


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]

    def as_chat(self) -> Iterator[chat.ChatMessage]:
        """Each result is a message of its own, before anything else that the user says."""
        blocks = [chat.text_part(self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, ToolResult)]
        for result in results:
            content = [chat.text_part("Error: ")] * bool(result.is_error) + _parts(result.content)
            yield chat.ChatMessage(role="tool", tool_call_id=result.tool_use_id, content=content)
        if results and len(results) == len(blocks):
            return
        calls = [block for block in blocks if isinstance(block, ToolUse)]
        yield chat.ChatMessage(
            role=self.role,
            content=_parts(blocks),
            reasoning_content="".join(b.thinking for b in blocks if isinstance(b, Thinking)),
            tool_calls=[chat.made_call(c.id, c.name, json.dumps(c.input)) for c in calls],
        )


class Tool(BaseModel):
    type: Literal["custom"] | None = None
    name: str = Field(min_length=1, max_length=200)
    description: str | None = None
    input_schema: dict[str, Any]


class ToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def as_chat(self) -> Literal["auto", "none", "required"] | chat.ChosenTool:
        if self.type == "tool":
            return chat.chosen_tool(self.name)
        return "required" if self.type == "any" else self.type


class OutputFormat(chat.NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(BaseModel):
    format: OutputFormat | None = None
    effort: str | None = None


class ThinkingOptions(BaseModel):
    type: str


class NewThread(BaseModel):
    type: Literal["create"]


class ContinuedThread(BaseModel):
    """It inherits the system prompt and the tools. The SDK's tool runner uses it by default."""

    type: Literal["continue"]
    previous_message_id: str


class MessagesRequest(chat.ModelRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | list[chat.TextPart] | None = None
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: chat.StopTexts | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="As `output_config.format`.")
    thinking: ThinkingOptions | None = None
    thread: NewThread | ContinuedThread | None = None
    # These ask for work that only Anthropic's servers do.
    compaction: None = None
    container: None = None
    mcp_servers: tuple[()] | None = None

    @property
    def previous_id(self) -> str | None:
        return self.thread.previous_message_id if isinstance(self.thread, ContinuedThread) else None

    @property
    def _shows_thinking(self) -> bool:
        """A client that has not asked for it expects the first block to be text."""
        return self.thinking is not None and self.thinking.type != "disabled"

    def for_the_sampler(self, earlier: chat.Earlier | None = None) -> Json:
        if earlier and (self.system or self.tools):
            raise DataError("thread: one that goes on takes no new `system` or `tools`.")
        tools = [chat.Tool(**tool) for tool in earlier.request["tools"]] if earlier else []
        tools += [
            chat.function_tool(t.name, t.description, t.input_schema) for t in self.tools or ()
        ]
        system = (
            [chat.ChatMessage(role="system", content=_parts(self.system))] if self.system else []
        )
        output = self.output_config or OutputConfig()
        answer = output.format or self.output_format
        switch: dict[str, JsonValue] = {"enable_thinking": self._shows_thinking}
        request = chat.ChatRequest(
            stream=self.stream,
            chat_template_kwargs=(switch if self.thinking else {})
            | (self.chat_template_kwargs or {}),
            messages=system + [each for message in self.messages for each in message.as_chat()],
            tools=tools,
            tool_choice=self.tool_choice and self.tool_choice.as_chat(),
            parallel_tool_calls=not (
                self.tool_choice and self.tool_choice.disable_parallel_tool_use
            ),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            response_format=answer and chat.ResponseFormat(type=answer.type, json_schema=answer),
            reasoning_effort=output.effort,
        ).for_the_sampler()
        messages = [*(earlier.messages if earlier else ()), *request["messages"]]
        return request | {"messages": messages, "splits_reasoning": True}

    def answer(self, key: ExchangeKey, reply: Json) -> Json:
        message = reply["message"]
        parts: list[Part] = (
            ["reasoning_content", "content"] if self._shows_thinking else ["content"]
        )
        blocks = [_text_block(part, message[part]) for part in parts if message.get(part)]
        blocks += map(_call_block, message.get("tool_calls", ()))
        return (
            self._begun(key, reply) | _ending(reply) | {"content": blocks, "usage": _usage(reply)}
        )

    async def events(self, key: ExchangeKey, stream: ReplyStream) -> AsyncIterator[str]:
        def sent(kind: str, **fields: object) -> str:
            return event({"type": kind, **fields}, kind)

        yield sent("message_start", message=self._begun(key, stream.latest))
        index, current = -1, None
        async for part, piece in stream.pieces():
            if part == "reasoning_content" and not self._shows_thinking:
                yield sent("ping")
                continue
            if part != current:
                if current:
                    yield sent("content_block_stop", index=index)
                index, current = index + 1, part
                yield sent("content_block_start", index=index, content_block=_text_block(part, ""))
            kind = _BLOCK_TYPES[part]
            yield sent(
                "content_block_delta", index=index, delta={"type": f"{kind}_delta", kind: piece}
            )
        if current:
            yield sent("content_block_stop", index=index)
        reply = stream.latest
        for place, call in enumerate(reply["message"].get("tool_calls", ()), index + 1):
            delta = {"type": "input_json_delta", "partial_json": call["function"]["arguments"]}
            yield sent(
                "content_block_start", index=place, content_block=_call_block(call) | {"input": {}}
            )
            yield sent("content_block_delta", index=place, delta=delta)
            yield sent("content_block_stop", index=place)
        yield sent("message_delta", delta=_ending(reply), usage=_usage(reply))
        yield sent("message_stop")

    def _begun(self, key: ExchangeKey, draft: Json) -> Json:
        return {
            "id": f"msg_{key[0]}_{key[1]}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": draft["prompt_tokens"], "output_tokens": 0},
        }


def _parts(content: str | Sequence[Block]) -> list[chat.TextPart | chat.ImagePart]:
    """Return the text and the images. Blocks of text are paragraphs."""
    parts: list[chat.TextPart | chat.ImagePart] = []
    for block in [chat.text_part(content)] if isinstance(content, str) else content:
        if isinstance(block, Image):
            source = block.source
            parts.append(chat.image_part(f"data:{source.media_type};base64,{source.data}"))
        elif isinstance(block, chat.TextPart):
            follows_text = parts and isinstance(parts[-1], chat.TextPart)
            parts.append(chat.text_part(f"\n\n{block.text}") if follows_text else block)
    return parts


def _text_block(part: Part, text: str) -> Json:
    kind = _BLOCK_TYPES[part]
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _call_block(call: Json) -> Json:
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _ending(reply: Json) -> Json:
    if reply["finish_reason"] == "stop" and reply["stop"]:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply["stop"]}
    return {"stop_reason": _STOP_REASONS[reply["finish_reason"]], "stop_sequence": None}


def _usage(reply: Json) -> Json:
    return {"input_tokens": reply["prompt_tokens"], "output_tokens": reply["completion_tokens"]}
