"""`rollbook serve-rewards`: scoring over HTTP, with the configured rewards and no others."""

import asyncio
from dataclasses import asdict

from fastapi import APIRouter, FastAPI, HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from rollbook_core.errors import DataError
from rollbook_core.net.guard import Guard, Tokens, explain_invalid, json_response, problem
from rollbook_core.types import Message, Task, Verdict
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer

MAX_BODY_BYTES = 8 << 20
_MAX_COMPLETIONS = 256


class ScoreRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    completions: list[str] = Field(min_length=1, max_length=_MAX_COMPLETIONS)
    prompt: str | list[Message] = ""
    answer: object = None
    columns: dict[str, object] = {}
    rewards: list[str] | None = Field(None, min_length=1, description="Unset: all of them.")
    completion_ids: list[list[int]] | None = None
    seed: int = Field(0, description="Decides the order in which a judge sees a pair.")


def reward_router(scorer: Scorer) -> APIRouter:
    """Return a started scorer's routes. They check no caller: the app must, as with `Guard`."""
    router = APIRouter()
    slots = asyncio.Semaphore(scorer.settings.max_groups)

    @router.get("/rewards")
    def list_rewards() -> list[dict[str, object]]:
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
        request = Request(
            task,
            body.completions,
            token_ids=body.completion_ids,
            seed=body.seed,
            may_read_files=False,
        )
        async with slots:
            try:
                await run_in_threadpool(scorer.check, task)
            except DataError as error:
                return problem(422, str(error))
            verdicts = await asyncio.wrap_future(await run_in_threadpool(scorer.submit, request))
        return json_response(200, {"results": list(map(_as_json, verdicts))})

    return router


def _as_json(verdict: Verdict) -> dict[str, object]:
    """A caller is not shown tracebacks, which name the server's files."""
    scores = [asdict(score) | {"error": score.message} for score in verdict.scores]
    for score in scores:
        if score["logged"] is None:
            del score["logged"]
    return asdict(verdict) | {"scores": scores}


def _is_public(path: str) -> bool:
    return path == "/health"


def reward_app(
    scorer: Scorer,
    *,
    host: str = "127.0.0.1",
    token: SecretStr | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
) -> FastAPI:
    """Return a guarded app that is fit to listen on `host`."""
    tokens = Tokens(token)
    tokens.check_fit_for(host)
    # The stock documentation pages load scripts from a CDN.
    app = FastAPI(title="Rollbook rewards", docs_url=None, redoc_url=None)
    app.include_router(reward_router(scorer))
    # Callers' columns may be as deep as the parser allows.
    app.add_middleware(Guard, tokens, max_body_bytes, _is_public, limits_nesting=False)
    app.exception_handler(RequestValidationError)(explain_invalid)

    @app.get("/health")
    def health() -> dict[str, str]:
        return {"status": "ok"}

    return app
