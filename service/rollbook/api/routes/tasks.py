"""Adding tasks to a run, reading them and cancelling them."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from rollbook.api.bodies import NewTask, NewTasks, Receipt, Receipts, StoredTask, TaskStatus
from rollbook.api.paging import ListQuery, Words, answer
from rollbook.api.records import Page
from rollbook.api.routes import CurrentLimits, CurrentRun, PathId
from rollbook.api.task_validation import TaskValidator
from rollbook_core.net.guard import json_response
from rollbook_storage.queues import posted_tasks

router = APIRouter(prefix="/v1/runs/{run}/tasks", tags=["tasks"])


class TaskQuery(ListQuery):
    status: TaskStatus | None = None
    split: Literal["train", "eval"] | None = None
    source: Words | None = Field(None, description="`api` for the posted ones.")


@router.post(
    "",
    status_code=201,
    response_model=Receipt,
    responses={200: {"model": Receipt, "description": "Its idempotency key was known."}},
)
def add_task(run: CurrentRun, limits: CurrentLimits, task: NewTask) -> Response:
    postings = TaskValidator(run).postings([task], in_bulk=False)
    [receipt] = posted_tasks.post_tasks(run, postings, limits.queued_tasks)
    return json_response(201 if receipt.created else 200, vars(receipt))


@router.post("/bulk", response_model=Receipts)
def add_tasks(run: CurrentRun, limits: CurrentLimits, body: NewTasks) -> Response:
    """Add all of the tasks, or none."""
    postings = TaskValidator(run).postings(body.tasks, in_bulk=True)
    receipts = posted_tasks.post_tasks(run, postings, limits.queued_tasks)
    return json_response(200, {"tasks": [vars(receipt) for receipt in receipts]})


@router.get("", response_model=Page[StoredTask])
def list_tasks(run: CurrentRun, query: Annotated[TaskQuery, Query()]) -> Response:
    equal = query.model_dump(include={"status", "split", "source"}, exclude_none=True)
    return json_response(200, answer(posted_tasks.page_of_tasks(run, query.paging(int), equal)))


@router.get("/{task_id}", response_model=StoredTask)
def get_task(run: CurrentRun, task_id: PathId) -> Response:
    return json_response(200, posted_tasks.find_task(run, task_id))


@router.post("/{task_id}/cancel", response_model=StoredTask)
def cancel_task(run: CurrentRun, task_id: PathId) -> Response:
    """Sample the task no more. What is sampled already is still trained on."""
    posted_tasks.cancel_task(run, task_id)
    return get_task(run, task_id)
