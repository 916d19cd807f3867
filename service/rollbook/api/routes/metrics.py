"""Prometheus metrics, read from the store at each scrape. See docs/reference/monitoring.md."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import get_args

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from rollbook.api.routes import CurrentCatalog
from rollbook_core.types import Ending
from rollbook_storage.db.schema import OPEN
from rollbook_storage.queries import curves, history, monitoring, reports
from rollbook_storage.queries.pages import Paging
from rollbook_storage.store import Run
from rollbook_storage.weights import versions

router = APIRouter()

# Name: type, the label that it has beside `run`, and help.
METRICS = {
    "run_status": ("gauge", "status", "1 for the run's status."),
    "step": ("gauge", None, "The newest surviving step."),
    "last_step_timestamp_seconds": ("gauge", None, "When it committed, or the run first started."),
    "step_seconds": ("gauge", None, "How long it took."),
    "reward": ("gauge", None, "Its mean reward."),
    "loss": ("gauge", None, "Its loss."),
    "staleness_steps": ("gauge", None, "The age of its oldest trained token."),
    "step_metric": ("gauge", "name", "Each of its other metrics."),
    "eval_reward": ("gauge", "eval_set", "The mean reward of a set's newest evaluation."),
    "logprob_gap": ("gauge", None, "The latest gap between sampler's and learner's log-probs."),
    "logprob_gap_limit": ("gauge", None, "The gap that stops the run."),
    "tasks_waiting": ("gauge", None, "Training tasks that have not been sampled yet."),
    "groups": ("gauge", "status", "Open groups."),
    "workers": ("gauge", "role", "Live workers."),
    "workers_waiting": ("gauge", "role", "Live workers that have nothing to do."),
    "sampled_tokens": ("counter", None, "Tokens of stored rollouts, held-out ones included."),
    "trained_tokens": ("counter", None, "Tokens trained on."),
    "skipped_steps": ("counter", None, "Steps that changed no weight."),
    "trajectories": ("counter", "ending", "Stored rollouts."),
    "scores": ("counter", "function", "Scores by reward functions and judges, failed or not."),
    "score_errors": ("counter", "function", "Scores that could not be computed."),
    "tool_calls": ("counter", None, "Tool calls, failed or not."),
    "tool_errors": ("counter", "failure", "Tool calls that were malformed or failed."),
    "restarts": ("counter", "role", "Workers that were replaced."),
}
_ROLES = ("sampler", "rewarder", "teacher", "learner")
# Prometheus sees no increase in a counter that first appears at 1.
_ZEROS = [
    ("sampled_tokens",),
    ("tool_calls",),
    *(("trajectories", ending) for ending in get_args(Ending)),
    *(("tool_errors", failure) for failure in ("formaterror", "toolfailed")),
    *((name, role) for name in ("restarts", "workers", "workers_waiting") for role in _ROLES),
    *(("groups", status) for status in OPEN),
]
_RECENT = Paging(4)  # the newest step may not have been checked
_one_at_a_time = threading.Lock()

Readings = dict[tuple[str, ...], float | None]  # by name, then the label's value


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(request: Request, catalog: CurrentCatalog) -> Response:
    """Prometheus metrics of the runs that are live or took a step in the last day."""
    with _one_at_a_time:
        known, tallies, found = getattr(request.app.state, "tallies", {}), {}, {}
        entries, unreadable = catalog.entries()
        watched = cache(monitoring.watched_runs)
        for entry in entries:
            with catalog.reading(entry.folder, unreadable):
                if entry.run.name in watched(entry.run.store):
                    key = entry.key, entry.created_at  # a folder may be made anew
                    tallies[key] = known.get(key) or monitoring.RunTotals()
                    found[entry.key] = _read(entry.run, tallies[key])
        request.app.state.tallies = tallies
    return Response(generate_latest(_Collected(found)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Collected:
    def __init__(self, by_run: dict[str, Readings]) -> None:
        self._by_run = by_run

    def collect(self) -> Iterable[Metric]:
        families = {
            n: Metric(f"rollbook_{n}", text, kind) for n, (kind, _, text) in METRICS.items()
        }
        for run, readings in self._by_run.items():
            for (name, *label_value), value in readings.items():
                kind, label, _ = METRICS[name]
                labels = {"run": run} | ({label: label_value[0]} if label else {})
                if value is not None:
                    sample = f"rollbook_{name}{'_total' if kind == 'counter' else ''}"
                    families[name].add_sample(sample, labels, value)
        return families.values()


def _read(run: Run, tally: monitoring.RunTotals) -> Readings:
    progress = reports.progress(run)
    trained_tokens, skipped_steps = monitoring.step_totals(run)
    return {
        **dict.fromkeys(_ZEROS, 0),
        ("run_status", progress.status): 1,
        ("step",): progress.step,
        ("tasks_waiting",): monitoring.undrawn_tasks(run),
        ("trained_tokens",): trained_tokens,
        ("skipped_steps",): skipped_steps,
        **{("groups", status): count for status, count in progress.queues.items()},
        **{("restarts", role): count for role, count in monitoring.restart_counts(run).items()},
        **Counter(("workers", each["role"]) for each in progress.workers),
        **Counter(("workers_waiting", w["role"]) for w in progress.workers if w["waiting_for"]),
        **tally.totals(run),
        **dict(_latest(run, progress.step)),
    }


def _latest(run: Run, step: int) -> Iterator[tuple[tuple[str, ...], float | None]]:
    yield from ((("eval_reward", x["eval_set"]), x["reward"]) for x in curves.newest_evals(run))
    if not (steps := history.steps(run, _RECENT, step - _RECENT.limit, None, True).rows):
        yield ("last_step_timestamp_seconds",), run.row().created_at
        return
    newest, probe = steps[0], versions.stored_version(run).probe
    gaps = (each["logprob_gap"] for each in steps if each["logprob_gap"] is not None)
    yield ("last_step_timestamp_seconds",), newest["created_at"]
    yield ("step_seconds",), newest["seconds"]
    yield ("reward",), newest["reward"]
    yield ("loss",), newest["loss"]
    yield ("staleness_steps",), newest["max_staleness"]
    yield ("logprob_gap",), next(gaps, None)
    yield ("logprob_gap_limit",), probe.tolerance if probe else None
    yield from ((("step_metric", name), value) for name, value in newest["metrics"].items())
