"""The metrics of a run's evaluations."""

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from rollbook.api.routes import CurrentRun, PathId
from rollbook_storage.queries import curves, reports
from rollbook_storage.weights.best import best_version

router = APIRouter()  # a part of browse.py's


class EvalMetric(BaseModel):
    value: float = Field(description="The mean of the tasks' figures.")
    stderr: float | None = Field(description="Its standard error. Null for a single task.")
    tasks: int


class EvalPoint(BaseModel):
    eval_id: int
    step: int
    reward: float = Field(description="Over the tasks that got a score at every point.")
    metrics: dict[str, EvalMetric] = Field(description="The evaluation's own, by name.")


class EvalCurve(BaseModel):
    eval_set: str
    tasks: int = Field(description="Those that got a score at every point.")
    points: list[EvalPoint]


class EvalCurves(BaseModel):
    sets: list[EvalCurve]
    best_step: int | None = Field(description="The kept step with the best held-out reward.")


@router.get("/{run}/eval-metrics")
def get_eval_curves(run: CurrentRun, metrics: bool = True) -> EvalCurves:
    """Each held-out set's curve. The `metrics` of its points take most of the time."""
    by_id, sets = curves.metrics_on_curves(run) if metrics else {}, []
    for name, curve in curves.comparable_curves(run, reports.evals(run)).items():
        points = [
            EvalPoint(**vars(point), metrics=_shown(by_id.get(point.eval_id, {})))
            for point in curve.points
        ]
        sets.append(EvalCurve(eval_set=name, tasks=curve.tasks, points=points))
    best = best_version(run)
    return EvalCurves(sets=sets, best_step=best.step if best else None)


@router.get("/{run}/evals/{eval_id}/metrics")
def get_eval_metrics(run: CurrentRun, eval_id: PathId) -> dict[str, EvalMetric]:
    """One evaluation's metrics by name, whether or not it is on a curve."""
    if not (metrics := curves.metrics_of(run, eval_id)):
        raise HTTPException(404, f"Run {run.name} has no finished evaluation {eval_id}.")
    return _shown(metrics)


def _shown(metrics: curves.Metrics) -> dict[str, EvalMetric]:
    return {name: EvalMetric(**vars(each)) for name, each in metrics.items()}
