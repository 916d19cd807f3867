"""Read-only routes over what runs have recorded."""

import re
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Path, Query, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollbook.analysis.trace import branch_command
from rollbook.api import presenting, records
from rollbook.api.paging import MAX_ID, Count, Id, ListQuery, Words, answer
from rollbook.api.records import Page
from rollbook.api.routes import CurrentRun, evaluations
from rollbook.config.schema import RunSettings
from rollbook.runs import with_own_blobs
from rollbook_core.types import Ending
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queries import curves, details, history, monitoring, reports, search
from rollbook_storage.queries.pace import recent_pace
from rollbook_storage.runs.retention import pruned_parts
from rollbook_storage.weights.versions import kept_steps

router = APIRouter(prefix="/v1/runs", tags=["records"])
router.include_router(evaluations.router)
PathId = Annotated[int, Path(ge=0, le=MAX_ID)]


class StepQuery(ListQuery):
    min_step: Count | None = None
    max_step: Count | None = None
    metrics: bool = Field(True, description="Whether each step comes with its metrics.")


class BranchQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    step: Count
    name: str | None = Field(None, max_length=100, description="Of the new run.")
    config: Words | None = Field(None, description="The file that the run was trained with.")
    set: list[Words] = Field([], max_length=100, description="Overrides, as key=value.")


class VersionQuery(ListQuery):
    status: Literal["checkpoint", "stored", "cleaned_up", "abandoned"] | None = None


class TrajectoryQuery(ListQuery):
    step: Count | None = Field(None, description="Its batch, and the flat groups that it replaced.")
    split: Literal["train", "eval", "all"] | None = Field(
        None, description="With `eval` or `all`, a step has the evaluations of its weights too."
    )
    eval_id: Id | None = None
    task_id: Id | None = None
    group_id: Id | None = None
    policy_version: Count | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    ending: Ending | None = None
    status: Words | None = None
    reason: Words | None = None
    text: Words | None = Field(None, description="In any message, reply or tool result.")

    def filter(self) -> search.Filter:
        return search.Filter(**self.model_dump(include=set(search.Filter.__annotations__)))


class ScoreQuery(TrajectoryQuery):
    function: Words | None = None
    failed: bool | None = None
    counted: bool | None = None


@router.get("/{run}", response_model=records.RunDetail)
def get_run(run: CurrentRun) -> JsonObject:
    progress = reports.progress(run)
    shown = presenting.run(history.one_run(run))
    return shown | {
        "pace": presenting.pace(recent_pace(run), shown),
        "workers": progress.workers,
        "queues": progress.queues,
        "restarts": monitoring.restart_counts(run),
        "pruned": pruned_parts(run),
        "kept_steps": kept_steps(run),
    }


@router.get("/{run}/branch-command", response_model=records.BranchCommand)
def get_branch_command(run: CurrentRun, query: Annotated[BranchQuery, Query()]) -> JsonObject:
    """The command that would start a branch. Nothing is started."""
    if query.step not in kept_steps(run):
        raise HTTPException(404, f"Run {run.name} has not kept step {query.step}.")
    if query.name == run.name:
        raise HTTPException(422, "Give the branch a name of its own.")
    try:
        RunSettings(name=query.name or run.name)
    except ValidationError:
        advice = "may have letters, digits, spaces and _ . + = -, and begins with a letter or digit"
        raise HTTPException(422, f"A run's name {advice}.") from None
    if bad := [each for each in query.set if not re.match(r"\w[\w.-]*=", each)]:
        raise HTTPException(422, f"Write {bad[0]!r} as key=value, as in learner.max_steps=10.")
    given = {"name": query.name, "config": query.config}
    command = branch_command(run, query.step, overrides=query.set, **given)
    return {"command": command, "needs_config": command.startswith("rollbook branch CONFIG ")}


@router.get("/{run}/steps", response_model=Page[records.Step])
def list_steps(run: CurrentRun, query: Annotated[StepQuery, Query()]) -> JsonObject:
    paging = query.paging(int)
    return answer(history.steps(run, paging, query.min_step, query.max_step, query.metrics))


@router.get("/{run}/evals", response_model=Page[records.Evaluation])
def list_evals(run: CurrentRun, query: Annotated[ListQuery, Query()]) -> JsonObject:
    return answer(history.evals(run, query.paging(int)))


@router.get("/{run}/held-out", response_model=records.HeldOut)
def get_held_out(run: CurrentRun) -> JsonObject:
    """The first held-out set's reward by step, over the same tasks and with the same settings."""
    by_set = curves.comparable_curves(run, reports.evals(run))
    curve = next(iter(by_set.values()), curves.Curve([], []))
    return {"tasks": curve.tasks, "points": list(map(vars, curve.points))}


@router.get("/{run}/versions", response_model=Page[records.PolicyVersion])
def list_versions(run: CurrentRun, query: Annotated[VersionQuery, Query()]) -> JsonObject:
    return answer(history.versions(run, query.paging(int), query.status))


@router.get("/{run}/trajectories", response_model=Page[records.TrajectorySummary])
def list_trajectories(run: CurrentRun, query: Annotated[TrajectoryQuery, Query()]) -> JsonObject:
    wanted = query.filter()
    page = search.find_trajectories(run, wanted, query.paging(int, int))
    return answer(page) | {"items": [presenting.summary(row, wanted.phrase) for row in page.rows]}


@router.get("/{run}/scores", response_model=Page[records.Score])
def list_scores(run: CurrentRun, query: Annotated[ScoreQuery, Query()]) -> JsonObject:
    which = query.model_dump(include={"function", "failed", "counted"})
    return answer(
        search.find_scores(run, query.filter(), query.paging(int, int, str, str), **which)
    )


@router.get("/{run}/trajectories/{trajectory_id}", response_model=records.TrajectoryDetail)
def get_trajectory(run: CurrentRun, trajectory_id: PathId) -> JsonObject:
    if (found := details.trajectory_details(run, trajectory_id)) is None:
        raise HTTPException(404, f"Run {run.name} has no trajectory {trajectory_id}.")
    return presenting.trajectory(run, found)


@router.get("/{run}/groups/{group_id}", response_model=records.Group)
def get_group(run: CurrentRun, group_id: PathId) -> JsonObject:
    if (found := details.group_details(run, group_id)) is None:
        raise HTTPException(404, f"Run {run.name} has no group {group_id}.")
    return presenting.group(found)


@router.get(
    "/{run}/pictures/{digest}",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
)
def get_picture(
    run: CurrentRun, digest: Annotated[str, Path(pattern="^[0-9a-f]{64}$")]
) -> Response:
    if (picture := details.picture(with_own_blobs(run), digest)) is not None:
        headers = {"Cache-Control": "private, max-age=86400", "X-Content-Type-Options": "nosniff"}
        return Response(picture, media_type="image/png", headers=headers)
    if "pictures" in pruned_parts(run):
        raise HTTPException(410, f"`rollbook prune` deleted the pictures of run {run.name}.")
    raise HTTPException(404, f"Run {run.name} has no such picture in the server's blob store.")
