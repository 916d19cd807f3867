"""Pausing, resuming and stopping runs, and the service's own health."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from rollbook.api.bodies import Body
from rollbook.api.routes import CurrentCatalog, CurrentRun
from rollbook_core.errors import StoreError
from rollbook_storage.runs import lifecycle

router = APIRouter(tags=["control"])


class Status(BaseModel):
    status: str


class Stop(Body):
    reason: str = Field("asked to stop over the API", min_length=1, max_length=1000)


@router.get("/health")
async def health() -> Status:
    """The process answers. It needs no token."""
    return Status(status="ok")


@router.get("/ready")
def ready(catalog: CurrentCatalog) -> Status:
    """The database answers too, if there is only one. It needs no token."""
    try:
        catalog.check()
    except StoreError:  # whose message is not for strangers
        raise StoreError("The database cannot be used.") from None
    return Status(status="ready")


@router.post("/v1/runs/{run}/pause")
def pause_run(run: CurrentRun) -> Status:
    """Start no further rollout or step. Those under way are finished."""
    return Status(status=lifecycle.pause(run))


@router.post("/v1/runs/{run}/resume")
def resume_run(run: CurrentRun) -> Status:
    return Status(status=lifecycle.resume(run))


@router.post("/v1/runs/{run}/stop")
def stop_run(run: CurrentRun, body: Stop | None = None) -> Status:
    """Ask the run to checkpoint and end. `rollbook train` takes it up again."""
    return Status(status=lifecycle.stop(run, (body or Stop()).reason))
