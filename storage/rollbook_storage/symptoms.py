"""The rows that tell how a run is doing."""

from collections import defaultdict

import sqlalchemy as sa

from rollbook_storage.reports import Line
from rollbook_storage.store import Run

_RECENT_SCORES = 2000


def metric_series(run: Run) -> dict[str, list[float]]:
    """Return each metric's values, in the order of the steps that have one."""
    query = "SELECT name, value FROM metrics WHERE run = :run AND value IS NOT NULL ORDER BY step"
    series = defaultdict(list)
    with run.read() as db:
        for name, value in db.execute(sa.text(query), {"run": run.name}):
            series[name].append(value)
    return series


def recent_scores(run: Run) -> list[Line]:
    query = """SELECT function, error FROM scores WHERE run = :run AND counted = 1
               ORDER BY trajectory_id DESC LIMIT :most"""
    with run.read() as db:
        found = db.execute(sa.text(query), {"run": run.name, "most": _RECENT_SCORES})
        return [dict(line) for line in found.mappings()]


def restarts(run: Run) -> list[Line]:
    query = sa.text("SELECT role, reason FROM restarts WHERE run = :run ORDER BY at")
    with run.read() as db:
        return [dict(line) for line in db.execute(query, {"run": run.name}).mappings()]
