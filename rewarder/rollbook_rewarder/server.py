"""Scoring over HTTP. A request picks among the configured rewards, and can name no other."""

import asyncio
import hmac
import json
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, FastAPI, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollbook_core.chat_api.addresses import is_loopback
from rollbook_core.errors import ConfigError, DataError
from rollbook_core.records import Task
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer

MAX_BODY_BYTES = 8 << 20
_MOST_COMPLETIONS = 256


class ScoreRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    completions: list[str] = Field(min_length=1, max_length=_MOST_COMPLETIONS)
    prompt: str | list[dict[str, Any]] = ""
    answer: Any = None
    columns: dict[str, Any] = {}
    rewards: list[str] | None = Field(None, min_length=1, description="Unset: all of them.")
    completion_ids: list[list[int]] | None = None
    seed: int = Field(0, description="Decides the order in which a judge sees a pair.")


def reward_router(scorer: Scorer) -> APIRouter:
    """Return a started scorer's routes. They check no caller: the app must, as with `Guard`."""
    router = APIRouter()
    slots = asyncio.Semaphore(scorer.settings.max_groups)

    @router.get("/rewards")
    def list_rewards() -> list[dict[str, Any]]:
        return [
            {"function": reward.label, "version": reward.version, "weight": reward.settings.weight}
            for reward in scorer.rewards
        ]

    @router.post("/score")
    async def score(body: ScoreRequest) -> Response:
        if body.completion_ids and len(body.completion_ids) != len(body.completions):
            raise HTTPException(422, "completion_ids needs one list for each completion.")
        columns = body.columns | ({"score_funcs": body.rewards} if body.rewards else {})
        task = Task("request", body.prompt, body.answer, columns)
        request = Request(task, body.completions, token_ids=body.completion_ids, seed=body.seed)
        async with slots:
            try:
                await run_in_threadpool(scorer.check, task)
            except DataError as error:
                return _json(422, {"detail": str(error)})
            verdicts = await asyncio.wrap_future(await run_in_threadpool(scorer.submit, request))
        return _json(200, {"results": [asdict(verdict) for verdict in verdicts]})

    return router


def reward_app(
    scorer: Scorer,
    *,
    host: str = "127.0.0.1",
    token: SecretStr | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """Return a guarded app that is fit to listen on `host`."""
    if not token and not is_loopback(host):
        raise ConfigError(
            f"Other machines can reach {host}, so callers need a token: set ROLLBOOK_API_TOKEN."
        )
    # The stock documentation pages load scripts from a CDN.
    app = FastAPI(title="Rollbook rewards", docs_url=None, redoc_url=None)
    app.include_router(reward_router(scorer))
    app.add_middleware(Guard, token=token, max_body_bytes=max_body_bytes)

    @app.get("/health")
    def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.exception_handler(RequestValidationError)
    def explain(_: Any, error: RequestValidationError) -> Response:
        if isinstance(error.body, bytes):
            return _json(422, {"detail": "Send JSON, with `Content-Type: application/json`."})
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        return _json(422, {"detail": "; ".join(problems)})

    return app


class Guard:
    """Refuses strangers, web pages of other origins and oversized bodies."""

    def __init__(self, app: ASGIApp, token: SecretStr | None, max_body_bytes: int) -> None:
        self._app, self._token, self._most = app, token, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refusal := self._refusal(Headers(scope=scope), scope["path"]):
            return await refusal(scope, receive, send)
        size = 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > self._most:
                raise HTTPException(413, f"The body is over {self._most} bytes.")
            return message

        await self._app(scope, receive_within_limit, send)

    def _refusal(self, headers: Headers, path: str) -> Response | None:
        host = headers.get("host", "")
        # A page can point its own domain at 127.0.0.1, but cannot then hide that domain's name.
        if not self._token and not is_loopback(_hostname(host)):
            return _json(403, {"detail": "Without a token, Host must be a loopback address."})
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            return _json(403, {"detail": "Pages of another origin may not call this service."})
        if self._token and path != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            expected = self._token.get_secret_value().encode()
            if not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), expected)):
                detail = {"detail": "Send the header `Authorization: Bearer TOKEN`."}
                return _json(401, detail, {"WWW-Authenticate": "Bearer"})
        return None


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def _json(status: int, content: Any, headers: dict[str, str] | None = None) -> Response:
    # As ASCII, since an error may quote half a surrogate pair, which UTF-8 cannot hold.
    return Response(json.dumps(content), status, headers, media_type="application/json")
