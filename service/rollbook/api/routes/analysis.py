"""Tracing a behaviour through a run, and comparing runs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from rollbook.analysis.comparison import MOST_SIDES, Comparison, compare_runs
from rollbook.analysis.trace import Trace, trace_run
from rollbook.api.paging import Words
from rollbook.api.routes import CurrentCatalog, CurrentRun
from rollbook_core.errors import QueueFullError
from rollbook_core.net.guard import json_response
from rollbook_storage.queries.behaviour import Behaviour

router = APIRouter(prefix="/v1", tags=["analysis"])
SECONDS = 60
# A search reads a whole run. More at once would take the threads and connections of other routes.
_SEARCHES = threading.BoundedSemaphore(2)


class BehaviourQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: Words | None = Field(None, description="In any reply, whatever its case and spacing.")
    pattern: Words | None = Field(None, description="A regular expression, in RE2's syntax.")
    where: Words | None = Field(None, description="An SQL condition on the `trajectories` view.")

    def behaviour(self) -> Behaviour:
        return Behaviour(self.text, self.pattern, self.where)


class TraceQuery(BehaviourQuery):
    examples: int = Field(5, ge=0, le=100)


class CompareQuery(BehaviourQuery):
    run: list[Words] = Field(
        [], description=f"2 to {MOST_SIDES} of `RUN` or `RUN@STEP`. The first is the baseline."
    )
    flips: int = Field(20, ge=0, le=1000, description="The most tasks that are shown for a set.")


@router.get("/runs/{run}/trace", response_model=Trace)
def trace(run: CurrentRun, request: Request, query: Annotated[TraceQuery, Query()]) -> Response:
    """How often rollouts show a behaviour, when it began to rise, and which reward paid it."""
    behaviour = query.behaviour()
    with _searching():
        found = trace_run(run, behaviour, examples=query.examples, seconds=SECONDS)
    return json_response(200, asdict(replace(found, run=request.path_params["run"])))


@router.get("/compare", response_model=Comparison)
def compare(catalog: CurrentCatalog, query: Annotated[CompareQuery, Query()]) -> Response:
    """Curves, the settings that differ, and held-out tasks in pairs. A behaviour adds its rate."""
    is_given = (query.text, query.pattern, query.where) != (None, None, None)
    behaviour = query.behaviour() if is_given else None
    with _searching() if is_given else nullcontext():
        found = compare_runs(query.run, catalog.run, behaviour, flips=query.flips, seconds=SECONDS)
    return json_response(200, asdict(found))


@contextmanager
def _searching() -> Iterator[None]:
    if not _SEARCHES.acquire(timeout=1):
        raise QueueFullError("Two other traces are under way. Try again shortly.")
    try:
        yield
    finally:
        _SEARCHES.release()
