"""OpenAI's Responses API, as requests and as replies."""

import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag

from rollbook.api.bodies import MAX_MESSAGES, MAX_TOOLS, DataUrl
from rollbook.api.chat import completions as chat
from rollbook.api.chat.stream import Json, Part, ReplyStream, event
from rollbook_storage.queues.external import ExchangeKey


class Text(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Image(BaseModel):
    type: Literal["input_image"]
    image_url: DataUrl


Content = str | list[Annotated[Text | Image, Field(discriminator="type")]]


class MessageItem(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(chat.CalledFunction):
    call_id: str


class CallOutputItem(BaseModel):
    call_id: str
    output: Content


class ReasoningItem(BaseModel):
    content: list[Text] | None = None
    summary: list[Text] = []


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message="an item must be a message, a function_call, a "
        "function_call_output or reasoning",
    ),
]


class FunctionTool(chat.Function):
    type: Literal["function"]


class ChosenFunction(chat.ChosenFunction):
    type: Literal["function"]


class TextFormat(chat.NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(BaseModel):
    format: TextFormat | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponsesRequest(chat.ModelRequest):
    input: str | Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    previous_response_id: str | None = Field(None, description="Of a reply in this episode.")
    tools: list[FunctionTool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ChosenFunction | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    top_logprobs: chat.TopLogprobs | None = None
    # These stand for text that only OpenAI has, or for a reply that would be fetched later.
    conversation: None = None
    prompt: None = None
    background: Literal[False] | None = None

    @property
    def previous_id(self) -> str | None:
        return self.previous_response_id

    def for_the_sampler(self, earlier: chat.Earlier | None = None) -> Json:
        request = self._as_chat().for_the_sampler()
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if earlier:  # whose instructions do not carry over
            messages += earlier.messages[1 if earlier.request.get("has_instructions") else 0 :]
        own = {"splits_reasoning": True, "has_instructions": bool(self.instructions)}
        return request | own | {"messages": messages + request["messages"]}

    def _as_chat(self) -> chat.ChatRequest:
        choice, answer = self.tool_choice, self.text and self.text.format
        return chat.ChatRequest(
            stream=self.stream,
            chat_template_kwargs=self.chat_template_kwargs,
            messages=self._messages(),
            tools=[
                chat.function_tool(tool.name, tool.description, tool.parameters)
                for tool in self.tools or ()
            ],
            tool_choice=chat.chosen_tool(choice.name)
            if isinstance(choice, ChosenFunction)
            else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            max_tokens=self.max_output_tokens,
            logprobs="message.output_text.logprobs" in (self.include or ()),
            top_logprobs=self.top_logprobs,
            response_format=answer and chat.ResponseFormat(type=answer.type, json_schema=answer),
            reasoning_effort=self.reasoning and self.reasoning.effort,
        )

    def _messages(self) -> list[chat.ChatMessage]:
        """A reply's reasoning, words and calls are items of their own, and become one message."""
        if isinstance(self.input, str):
            return [chat.ChatMessage(role="user", content=self.input)]
        messages: list[chat.ChatMessage] = []
        for item in self.input:
            last = messages[-1] if messages and messages[-1].role == "assistant" else None
            if isinstance(item, CallOutputItem):
                result = _content(item.output)
                messages.append(
                    chat.ChatMessage(role="tool", tool_call_id=item.call_id, content=result)
                )
            elif isinstance(item, ReasoningItem):
                thought = "".join(part.text for part in item.content or item.summary)
                messages.append(chat.ChatMessage(role="assistant", reasoning_content=thought))
            elif isinstance(item, CallItem):
                if last is None:
                    messages.append(last := chat.ChatMessage(role="assistant"))
                call = chat.made_call(item.call_id, item.name, item.arguments)
                last.tool_calls = [*(last.tool_calls or ()), call]
            elif item.role == "assistant" and last and last.content is None:
                last.content = _content(item.content)
            else:
                messages.append(chat.ChatMessage(role=item.role, content=_content(item.content)))
        return messages

    def answer(self, key: ExchangeKey, reply: Json) -> Json:
        is_cut = reply["finish_reason"] == "length"
        given, drawn = reply["prompt_tokens"], reply["completion_tokens"]
        return self._begun(key) | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(_items(key, reply)),
            "metadata": {"policy_version": str(reply["policy_version"])},
            "usage": {
                "input_tokens": given,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": drawn,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": given + drawn,
            },
        }

    async def events(self, key: ExchangeKey, stream: ReplyStream) -> AsyncIterator[str]:
        numbers = count()
        async for kind, fields in self._events(key, stream):
            name = f"response.{kind}"
            yield event({"type": name, "sequence_number": next(numbers), **fields}, name)

    async def _events(
        self, key: ExchangeKey, stream: ReplyStream
    ) -> AsyncIterator[tuple[str, Json]]:
        yield "created", {"response": self._begun(key)}
        yield "in_progress", {"response": self._begun(key)}
        begun: list[Part] = []
        async for part, piece in stream.pieces():
            if part not in begun:
                if begun:  # the reasoning is over
                    for each in _closing(_text_item(key, begun[0], stream.sent[begun[0]]), 0):
                        yield each
                for each in _opening(_text_item(key, part, ""), len(begun)):
                    yield each
                begun.append(part)
            yield _delta(_text_item(key, part, piece), len(begun) - 1)
        response = self.answer(key, stream.latest)
        for index, item in enumerate(response["output"]):
            start = [*_opening(item, index), _delta(item, index)] if index >= len(begun) else []
            for each in [*start, *_closing(item, index)] if index >= len(begun) - 1 else []:
                yield each
        yield response["status"], {"response": response}

    def _begun(self, key: ExchangeKey) -> Json:
        choice = self.model_dump(include={"tool_choice"})["tool_choice"]
        return {
            "id": f"resp_{key[0]}_{key[1]}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "output": [],
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "tool_choice": choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }


def _content(content: Content) -> str | list[chat.TextPart | chat.ImagePart]:
    if isinstance(content, str):
        return content
    return [
        chat.text_part(each.text) if isinstance(each, Text) else chat.image_part(each.image_url)
        for each in content
    ]


def _items(key: ExchangeKey, reply: Json) -> Iterator[Json]:
    message = reply["message"]
    if message.get("reasoning_content"):
        yield _text_item(key, "reasoning_content", message["reasoning_content"])
    if message["content"] is not None:
        yield _text_item(key, "content", message["content"], reply.get("logprobs"))
    for place, call in enumerate(message.get("tool_calls", ())):
        names = {"id": f"fc_{key[0]}_{key[1]}_{place}", "call_id": call["id"]}
        yield {"type": "function_call", "status": "completed", **names, **call["function"]}


def _text_item(key: ExchangeKey, part: Part, text: str, logprobs: list[Json] | None = None) -> Json:
    item: dict[str, Any] = {"status": "completed"}
    if part == "reasoning_content":
        item |= {"type": "reasoning", "id": f"rs_{key[0]}_{key[1]}", "summary": []}
        return item | {"content": [{"type": "reasoning_text", "text": text}]}
    item |= {"type": "message", "id": f"msg_{key[0]}_{key[1]}", "role": "assistant"}
    content = {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs or []}
    return item | {"content": [content]}


def _opening(item: Json, index: int) -> Iterator[tuple[str, Json]]:
    nothing: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
    empty = item | nothing | {"status": "in_progress"}
    yield "output_item.added", {"output_index": index, "item": empty}
    for part in item.get("content", ()):
        yield "content_part.added", _place(item, index) | {"part": part | {"text": ""}}


def _delta(item: Json, index: int) -> tuple[str, Json]:
    if item["type"] == "function_call":
        return "function_call_arguments.delta", _place(item, index) | {"delta": item["arguments"]}
    [part] = item["content"]
    return f"{part['type']}.delta", _place(item, index) | {"delta": part["text"], "logprobs": []}


def _closing(item: Json, index: int) -> Iterator[tuple[str, Json]]:
    place = _place(item, index)
    if item["type"] == "function_call":
        call = {"name": item["name"], "arguments": item["arguments"]}
        yield "function_call_arguments.done", place | call
    for part in item.get("content", ()):
        whole = {"text": part["text"], "logprobs": part.get("logprobs", [])}
        yield f"{part['type']}.done", place | whole
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"output_index": index, "item": item}


def _place(item: Json, index: int) -> Json:
    part = {"content_index": 0} if "content" in item else {}
    return {"item_id": item["id"], "output_index": index, **part}
