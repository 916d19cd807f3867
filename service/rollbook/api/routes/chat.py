"""An episode's `base_url`, at which the policy answers like a hosted model and is recorded."""

import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from rollbook.api.bodies import GONE, MAX_REPLY_SECONDS
from rollbook.api.chat.completions import MODEL, ChatRequest, Earlier, ModelRequest
from rollbook.api.chat.messages import MessagesRequest
from rollbook.api.chat.responses import ResponsesRequest
from rollbook.api.chat.stream import Json, ReplyStream
from rollbook.api.long_polling import long_polls
from rollbook.api.routes import CurrentRun, PathId
from rollbook_core.errors import DataError, GoneError, RollbookError
from rollbook_core.net.guard import json_response
from rollbook_storage.queues.external import ExchangeKey, agent_side
from rollbook_storage.store import Run

_routes = APIRouter(tags=["episodes"])
_EVENTS = "text/event-stream"
_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"description": "As its makers' API answers.", "content": {_EVENTS: {}}}
}


@_routes.post("/chat/completions", responses=_ANSWERS)
async def chat(
    run: CurrentRun, episode_id: PathId, body: ChatRequest, request: Request
) -> Response:
    """OpenAI's chat completions, answered by the current policy and recorded token for token."""
    return await _answer(run, episode_id, body, request)


@_routes.post("/responses", responses=_ANSWERS)
async def responses(
    run: CurrentRun, episode_id: PathId, body: ResponsesRequest, request: Request
) -> Response:
    """Likewise, as OpenAI's Responses API."""
    return await _answer(run, episode_id, body, request)


@_routes.post("/messages", responses=_ANSWERS)
async def messages(
    run: CurrentRun, episode_id: PathId, body: MessagesRequest, request: Request
) -> Response:
    """Likewise, as Anthropic's Messages API."""
    return await _answer(run, episode_id, body, request)


@_routes.get("/models")
def models(run: CurrentRun, episode_id: PathId) -> Json:
    """The one model, with the fields of both OpenAI's list and Anthropic's."""
    return {"object": "list", "data": [model(run, episode_id, MODEL)], "has_more": False}


@_routes.get("/models/{name:path}")
def model(run: CurrentRun, episode_id: PathId, name: str) -> Json:
    """Any name stands for the policy."""
    agent_side.find_episode(run, episode_id)
    now = time.time()
    facts = {"id": name, "object": "model", "created": int(now), "owned_by": "rollbook"}
    date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
    return facts | {"type": "model", "display_name": run.name, "created_at": date}


router = APIRouter(prefix="/v1/runs/{run}/episodes/{episode_id}")
router.include_router(_routes)
# Anthropic's clients add this to a base URL, and so do some of OpenAI's.
router.include_router(_routes, prefix="/v1", include_in_schema=False)


def _submit(run: Run, episode_id: int, body: ModelRequest) -> ExchangeKey:
    earlier = None
    if body.previous_id is not None:
        named = re.fullmatch(rf"[a-z]+_{episode_id}_([0-9]{{1,9}})", body.previous_id)
        if not (seen := named and agent_side.seen_exchange(run, (episode_id, int(named[1])))):
            raise DataError(
                f"This episode has had no reply {body.previous_id[:50]!r} to go on from."
            )
        earlier = Earlier(*seen)
    try:
        asked = body.for_the_sampler(earlier)
    except ValidationError as error:  # such as too many messages, once results are counted
        fault = error.errors()[0]
        raise DataError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    return agent_side.submit_request(run, episode_id, asked)


async def _answer(run: Run, episode_id: int, body: ModelRequest, request: Request) -> Response:
    key = await run_in_threadpool(_submit, run, episode_id, body)
    stream = ReplyStream()
    updates = _updates(run, key, request, stream, has_drafts=bool(body.stream))
    await stream.start(updates)
    if body.stream and "error" not in stream.latest:
        events = _events(body, key, stream, updates)
        # A proxy such as nginx would otherwise hold the events back.
        return StreamingResponse(events, media_type=_EVENTS, headers={"X-Accel-Buffering": "no"})
    await updates.aclose()
    if "error" in stream.latest:
        return json_response(400, stream.latest | {"detail": stream.latest["error"]["message"]})
    return json_response(200, body.answer(key, stream.latest))


async def _updates(
    run: Run, key: ExchangeKey, request: Request, stream: ReplyStream, *, has_drafts: bool
) -> AsyncGenerator[Json]:
    """Yield any drafts, and then the reply or the sampler's refusal."""
    poll = partial(agent_side.take_reply, run, key, stream.check)
    following = long_polls(request).follow(poll, run, request, MAX_REPLY_SECONDS, key, has_drafts)
    async with aclosing(following):
        async for update in following:
            if "error" in update and stream.latest:
                raise DataError(update["error"]["message"])
            yield update
            if "finish_reason" in update:
                return
    raise HTTPException(504, "No sampler has replied yet. The same request may be sent again.")


async def _events(
    body: ModelRequest, key: ExchangeKey, stream: ReplyStream, updates: AsyncGenerator[Json]
) -> AsyncIterator[str]:
    """Once a stream has begun, an error can only be its last event."""
    async with aclosing(updates):
        try:
            async for each in body.events(key, stream):
                yield each
        except (RollbookError, HTTPException) as error:
            code = GONE if isinstance(error, GoneError) else "interrupted"
            yield body.failure({"type": "api_error", "code": code, "message": str(error)})
