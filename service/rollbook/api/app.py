"""The app: its routers, its guard, and the status that each kind of error answers with."""

from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from rollbook.api.bodies import Limits
from rollbook.api.long_polling import LongPolls
from rollbook.api.routes import (
    analysis,
    browse,
    chat,
    control,
    episodes,
    metrics,
    runs,
    tasks,
    viewer,
)
from rollbook.catalog import Catalog
from rollbook_core import errors
from rollbook_core.net.guard import Guard, Tokens, explain_invalid, problem
from rollbook_storage.store import Store

_STATUSES = {
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.GoneError: 410,
    errors.DataError: 422,
    errors.QueueFullError: 429,
    errors.StoreError: 503,
}


class Problem(BaseModel):
    detail: str


def create_app(
    source: Store | Catalog,
    *,
    host: str = "127.0.0.1",
    tokens: Tokens | None = None,
    limits: Limits | None = None,
) -> FastAPI:
    """Return a guarded app that is fit to listen on `host`."""
    tokens, limits = tokens or Tokens(), limits or Limits()
    tokens.check_fit_for(host)
    # The stock documentation pages load scripts from a CDN.
    app = FastAPI(title="Rollbook", version=version("rollbook"), docs_url=None, redoc_url=None)
    app.state.catalog = source if isinstance(source, Catalog) else Catalog(source)
    app.state.limits, app.state.long_polls = limits, LongPolls()
    for module in (control, tasks, episodes, chat, runs, browse, analysis, metrics, viewer):
        app.include_router(module.router, responses={"4XX": {"model": Problem}})
    _describe_tokens(app)
    app.add_middleware(Guard, tokens, limits.body_bytes, _is_public)
    app.exception_handler(RequestValidationError)(explain_invalid)
    app.exception_handler(HTTPException)(_refused)
    for kind, status in _STATUSES.items():
        app.add_exception_handler(kind, partial(_explained, status))
    return app


def _is_public(path: str) -> bool:
    """Whatever tells of a run is under one of these. The rest is the viewer and the probes."""
    return not path.startswith(("/v1", "/metrics"))


def _refused(_: Request, error: HTTPException) -> Response:
    return problem(error.status_code, error.detail, dict(error.headers or {}))


def _explained(status: int, _: Request, error: Exception) -> Response:
    return problem(status, str(error), {"Retry-After": "1"} if status in (429, 503) else None)


def _describe_tokens(app: FastAPI) -> None:
    """The guard stands outside the routes, so FastAPI does not know of it."""
    schema = app.openapi()
    schemes = {"bearer": {"type": "http", "scheme": "bearer"}}
    schema.setdefault("components", {})["securitySchemes"] = schemes
    for path, operations in schema["paths"].items():
        for operation in () if _is_public(path) else operations.values():
            operation["security"] = [{"bearer": []}, {}]
