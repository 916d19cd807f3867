"""The metrics that a step's commit computes from rows: rewards, lengths and tool use."""

from collections import Counter, defaultdict
from typing import get_args

import numpy as np
import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_core.types import CUT_BY_A_LIMIT, Stop
from rollbook_storage.db.schema import groups, scores, tool_calls, trajectories
from rollbook_storage.store import Run


def replaced_in(run: Run, step: int) -> sa.ColumnElement[bool]:
    """Match the groups that gave up their batch slots while this step was being gathered."""
    return sa.and_(groups.c.run_id == run.id, groups.c.settled_step == step)


def describe_rollouts(db: Connection, run: Run, step: int, batch: list[int]) -> dict[str, float]:
    """Describe a step's groups and those they replaced: without the flat ones it would mislead."""
    replaced = db.scalars(sa.select(groups.c.id).where(replaced_in(run, step))).all()
    sampled = trajectories.c.group_id.in_([*batch, *replaced]), trajectories.c.origin != "reference"
    columns = trajectories.c["reward", "completion_tokens", "ending", "turns"]
    rows = db.execute(sa.select(*columns).where(*sampled)).all()
    samples: dict[str, list[float]] = defaultdict(list)
    samples["reward"] = [row.reward for row in rows if row.reward is not None]
    samples["completion_tokens"] = [row.completion_tokens for row in rows]
    by_function = (
        sa.select(scores.c.function, scores.c.value)
        .join_from(scores, trajectories)
        .where(*sampled, scores.c.counted, scores.c.value.is_not(None))
    )
    for function, value in db.execute(by_function):
        samples[f"reward/{function}"].append(value)

    truncated = [row for row in rows if row.ending in CUT_BY_A_LIMIT]
    found = {
        "replaced_groups": float(len(replaced)),
        "truncated_ratio": len(truncated) / max(1, len(rows)),
    }
    if endings := Counter(row.ending for row in rows if row.ending not in get_args(Stop)):
        samples["turns"] = [row.turns for row in rows]
        calls = sa.select(sa.func.count(), sa.func.count(tool_calls.c.failure))
        made, failed = db.execute(calls.join_from(tool_calls, trajectories).where(*sampled)).one()
        found |= {"tool_calls": made / len(rows), "tool_failure_ratio": failed / max(1, made)}
        found |= {f"ending/{ending}": count / len(rows) for ending, count in endings.items()}
    for name, values in samples.items():
        if values:
            found |= {name: float(np.mean(values)), f"{name}/std": float(np.std(values))}
    return found | _logged_means(db, *sampled)


def _logged_means(db: Connection, *sampled: sa.ColumnElement[bool]) -> dict[str, float]:
    """Average what reward functions logged, under each name that has nothing but numbers."""
    query = sa.select(scores.c.logged).join_from(scores, trajectories)
    values = defaultdict(list)
    for logged in db.scalars(query.where(*sampled, scores.c.counted, scores.c.logged.is_not(None))):
        for name, value in logged.items():
            if value is not None:
                values[name].append(value)
    return {
        f"logged/{name}": float(np.mean(each))
        for name, each in values.items()
        if all(isinstance(value, int | float) for value in each)
    }
