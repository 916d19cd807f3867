"""The app: its routers, its guard, and the status that each kind of error answers with."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rollbook.api import browse, metrics, viewer
from rollbook.api.limits import Limits
from rollbook_core.errors import DataError, StoreError
from rollbook_core.guard import Guard, Tokens, explain_invalid, problem
from rollbook_storage.store import Store


def create_app(
    store: Store,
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
    app.state.store, app.state.limits = store, limits
    for module in (browse, metrics, viewer):
        app.include_router(module.router)
    app.add_middleware(Guard, tokens, limits.body_bytes, _is_public)
    app.exception_handler(RequestValidationError)(explain_invalid)
    app.exception_handler(HTTPException)(_refused)
    app.exception_handler(DataError)(_unusable)
    app.exception_handler(StoreError)(_unavailable)
    return app


def _is_public(path: str) -> bool:
    """Whatever tells of a run is under one of these. The rest is the viewer and the probes."""
    return not path.startswith(("/v1", "/metrics"))


def _refused(_: Request, error: HTTPException) -> Response:
    return problem(error.status_code, error.detail, dict(error.headers or {}))


def _unusable(_: Request, error: DataError) -> Response:
    return problem(422, str(error))


def _unavailable(_: Request, error: StoreError) -> Response:
    return problem(503, str(error), {"Retry-After": "1"})
