"""A run's row, and pages of its steps, evaluations and policy versions."""

import sqlalchemy as sa

from rollbook_storage.db import schema
from rollbook_storage.db.columns import Id, Number, Query, Text
from rollbook_storage.queries.pages import (
    Page,
    Paging,
    RowDict,
    everything,
    fetch_dicts,
    matching,
    page_by,
    view,
    within,
)
from rollbook_storage.store import Run

_RUNS = view("runs", status=Text, reason=Text, step=Id, created_at=Number)
_STEPS = view("steps", step=Id, policy_version=Id)
_EVALS = view("evals", eval_id=Id)
_VERSIONS = view("policy_versions", policy_version=Id, status=Text)


def one_run(run: Run) -> RowDict:
    with run.read() as db:
        return fetch_dicts(db, _runs().where(schema.runs.c.id == run.id))[0]


def steps(
    run: Run, paging: Paging, min_step: int | None, max_step: int | None, metrics: bool
) -> Page:
    query = everything(_STEPS).where(
        _STEPS.c.run == run.name, *within(_STEPS.c.step, min_step, max_step)
    )
    with run.read() as db:
        page = page_by(db, query, _STEPS.c.step, paging)
        if metrics:
            _add_metrics(db, run, page.rows)
    return page


def evals(run: Run, paging: Paging) -> Page:
    """A page is short by the evaluations that are unfinished or abandoned."""
    mine = sa.select(schema.evals.c.id).filter_by(run_id=run.id)
    with run.read() as db:
        # The view averages every rollout that it is not told to leave out.
        page = page_by(db, mine, schema.evals.c.id, paging)
        query = everything(_EVALS).where(_EVALS.c.eval_id.in_([each["id"] for each in page.rows]))
        return Page(fetch_dicts(db, paging.in_order(query, _EVALS.c.eval_id)), page.next)


def versions(run: Run, paging: Paging, status: str | None) -> Page:
    wanted = matching((_VERSIONS.c.run, run.name), (_VERSIONS.c.status, status))
    with run.read() as db:
        return page_by(db, everything(_VERSIONS).where(*wanted), _VERSIONS.c.policy_version, paging)


def _runs() -> Query:
    query = sa.select(*schema.runs.c["id", "config", "parent", "parent_step"], *_RUNS.c)
    return query.join_from(schema.runs, _RUNS, _RUNS.c.run == schema.runs.c.name)


def _add_metrics(db: sa.Connection, run: Run, rows: list[RowDict]) -> None:
    by_version = {row["policy_version"]: row.setdefault("metrics", {}) for row in rows}
    query = (
        sa.select(schema.steps.c.version, *schema.metrics.c["name", "value"])
        .join_from(schema.steps, schema.metrics)
        .where(schema.steps.c.run_id == run.id, schema.steps.c.version.in_(by_version))
    )
    for version, name, value in db.execute(query).all():
        by_version[version][name] = value
