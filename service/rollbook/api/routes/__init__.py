"""The routes, a module for each resource, and here what they ask for by annotation."""

from typing import Annotated

from fastapi import Depends, HTTPException, Path, Request

from rollbook.api.bodies import Limits
from rollbook_core.errors import did_you_mean
from rollbook_storage.store import Run, Store


async def _store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


async def _limits(request: Request) -> Limits:
    limits: Limits = request.app.state.limits
    return limits


CurrentStore = Annotated[Store, Depends(_store)]
PathId = Annotated[int, Path(ge=0, lt=2**63)]
CurrentLimits = Annotated[Limits, Depends(_limits)]


def _run(store: CurrentStore, run: Annotated[str, Path(description="The run's name.")]) -> Run:
    if run not in (names := store.run_names()):
        hint = did_you_mean(run[:200], names)
        raise HTTPException(404, f"There is no run named {run[:200]!r}.{hint}")
    return store.run(run)


CurrentRun = Annotated[Run, Depends(_run)]
