"""The settings that each step was trained with. A resumed run may change them."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_storage.db.schema import configs, datasets, groups, steps, tasks, uses, versions
from rollbook_storage.queues.tasks import POSTED
from rollbook_storage.store import Run


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps with one config."""

    first_step: int
    last_step: int
    config: dict[str, Any]
    reward_versions: dict[str, str] | None  # None if the store predates settings by step


def add_config(
    db: Connection, run: Run, config: dict[str, Any], reward_versions: dict[str, str]
) -> None:
    """Record the settings of the steps to come."""
    db.execute(
        configs.insert().values(run_id=run.id, config=config, reward_versions=reward_versions)
    )


def newest_config(run: Run) -> sa.ScalarSelect[int]:
    return sa.select(sa.func.max(configs.c.id)).filter_by(run_id=run.id).scalar_subquery()


def stretches(run: Run, last_step: int) -> list[Stretch]:
    """Return what trained the weights of a step, leaving out steps that were skipped or undone."""
    trained = _trained_steps(run, last_step).with_only_columns(steps.c.step, steps.c.config_id)
    with run.read() as db:
        stored = {row.id: row for row in db.execute(sa.select(configs).filter_by(run_id=run.id))}
        rows = db.execute(trained.where(steps.c.config_id.is_not(None)).order_by(steps.c.step))
        numbers = [(i, [row.step for row in some]) for i, some in groupby(rows, lambda r: r[1])]
    return [Stretch(n[0], n[-1], stored[i].config, stored[i].reward_versions) for i, n in numbers]


def count_posted(run: Run, last_step: int) -> int:
    """Count the tasks from the API that trained the weights of a step."""
    query = (
        sa.select(sa.func.count(groups.c.task_id.distinct()))
        .select_from(uses.join(groups).join(tasks).join(datasets))
        .where(uses.c.step_id.in_(_trained_steps(run, last_step)))
        .where(datasets.c.split == POSTED, groups.c.trained_count > 0)
    )
    with run.read() as db:
        return db.execute(query).scalar_one()


def _trained_steps(run: Run, last_step: int) -> sa.Select[int]:
    its_version = sa.and_(versions.c.run_id == run.id, versions.c.version == steps.c.version)
    return (
        sa.select(steps.c.id)
        .join(versions, its_version)
        .where(steps.c.run_id == run.id, steps.c.step <= last_step)
        .where(~versions.c.abandoned, steps.c.skip_reason.is_(None))
    )
