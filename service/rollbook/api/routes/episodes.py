"""Training any agent: it opens an episode, chats with the policy (chat.py) and posts a reward."""

import base64
from dataclasses import asdict
from functools import partial
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from rollbook.api.bodies import Ending, EpisodeState, OpenedEpisode, Opening
from rollbook.api.long_polling import long_polls
from rollbook.api.routes import CurrentRun, PathId
from rollbook.config.variables import stored_system_prompt
from rollbook.runs import with_own_blobs
from rollbook_core.errors import ConfigError, ConflictError, DataError
from rollbook_core.models.vision.media_tags import MEDIA_TAG, picture_at, prompt_of
from rollbook_core.net.guard import json_response
from rollbook_core.types import Message, Task, as_messages
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queues.external import agent_side
from rollbook_storage.store import Run

router = APIRouter(prefix="/v1/runs/{run}/episodes", tags=["episodes"])


@router.post(
    "",
    status_code=201,
    response_model=OpenedEpisode,
    responses={204: {"description": "None is on offer. Ask again."}},
)
async def open_episode(run: CurrentRun, request: Request, body: Opening | None = None) -> Response:
    """Take the next episode. The run offers a group of them for each task."""
    config = (await run_in_threadpool(run.row)).config
    if config and not config["sampler"].get("outside_agents"):
        raise ConflictError(
            f"Run {run.name} plays its own episodes: sampler.outside_agents is false."
        )
    if config:  # before an episode is taken, as this may be refused
        _system_prompt(config)
    poll, seconds = partial(agent_side.open_episode, run), body.wait if body else 0
    opened = await long_polls(request).wait_for(poll, run, request, seconds)
    if opened is None:
        return Response(status_code=204)
    state, task = opened
    config = config or (await run_in_threadpool(run.row)).config
    content = {name: getattr(task, name) for name in ("key", "prompt", "answer", "columns")}
    details = {
        "base_url": f"{request.base_url}v1/runs/{quote(run.name)}/episodes/{state.episode_id}",
        "task": content | {"task_id": state.task_id},
        "messages": await run_in_threadpool(_messages, run, task, _system_prompt(config)),
    }
    return json_response(201, asdict(state) | details)


@router.get("/{episode_id}", response_model=EpisodeState)
def get_episode(run: CurrentRun, episode_id: PathId) -> agent_side.EpisodeState:
    return agent_side.find_episode(run, episode_id)


@router.post("/{episode_id}/heartbeat", response_model=EpisodeState)
def keep_episode_alive(run: CurrentRun, episode_id: PathId) -> agent_side.EpisodeState:
    """Put off its expiry, as a chat request does. For tools that take long."""
    return agent_side.keep_alive(run, episode_id)


@router.post("/{episode_id}/end", response_model=EpisodeState)
def end_episode(run: CurrentRun, episode_id: PathId, body: Ending) -> agent_side.EpisodeState:
    agent_side.find_episode(run, episode_id)
    is_scored = any(reward["name"] == "environment" for reward in run.row().config["rewards"])
    if body.reward is not None and not is_scored:
        raise DataError("reward: nothing would read it. Add `environment` to the run's rewards.")
    if body.reward is None and is_scored and not body.error:
        raise DataError("reward is required, as the run's rewards have `environment`.")
    return agent_side.end_episode(run, episode_id, body.reward, body.error)


def _messages(run: Run, task: Task, system_prompt: str | None) -> list[Message]:
    def part(piece: str) -> JsonObject:
        if not MEDIA_TAG.fullmatch(piece):
            return {"type": "text", "text": piece}
        png = base64.b64encode(with_own_blobs(run).media.get(picture_at(piece).digest)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}

    return [
        each | {"content": [part(piece) for piece in MEDIA_TAG.split(each["content"]) if piece]}
        if MEDIA_TAG.search(each["content"])
        else each
        for each in as_messages(prompt_of(task), system_prompt)
    ]


def _system_prompt(config: JsonObject) -> str | None:
    try:
        return stored_system_prompt(config)
    except ConfigError as error:
        raise ConflictError(f"Start `rollbook serve` with the run's variables. {error}") from None
