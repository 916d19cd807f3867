"""The routes, a module for each resource, and here what they ask for by annotation."""

from typing import Annotated

from fastapi import Depends, Path, Request

from rollbook.api.bodies import Limits
from rollbook.catalog import Catalog
from rollbook_storage.store import Run


async def _catalog(request: Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


async def _limits(request: Request) -> Limits:
    limits: Limits = request.app.state.limits
    return limits


CurrentCatalog = Annotated[Catalog, Depends(_catalog)]
PathId = Annotated[int, Path(ge=0, lt=2**63)]
CurrentLimits = Annotated[Limits, Depends(_limits)]
_RUN = "The run's name, or `FOLDER:NAME` if several folders hold that name."


def _run(catalog: CurrentCatalog, run: Annotated[str, Path(description=_RUN)]) -> Run:
    return catalog.run(run)


CurrentRun = Annotated[Run, Depends(_run)]
