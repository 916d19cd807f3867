"""The settings that each step was trained with. A resumed run may change them."""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import Connection

from rollbook_storage.db.columns import JsonObject
from rollbook_storage.db.schema import configs, datasets, groups, steps, tasks, uses, versions
from rollbook_storage.queues.tasks import POSTED
from rollbook_storage.store import Run


@dataclass(frozen=True)
class ConfigSpan:
    """Consecutive steps with one config."""

    first_step: int
    last_step: int
    config: JsonObject
    reward_versions: dict[str, str] | None  # None for steps from before they were recorded


def add_config(
    db: Connection, run: Run, config: JsonObject, reward_versions: dict[str, str]
) -> None:
    """Record the settings of the steps to come."""
    db.execute(
        configs.insert().values(run_id=run.id, config=config, reward_versions=reward_versions)
    )


def newest_config(run: Run) -> sa.ScalarSelect[int]:
    return sa.select(sa.func.max(configs.c.id)).filter_by(run_id=run.id).scalar_subquery()


def has_changed_precision(run: Run) -> bool:
    with run.read() as db:
        recorded = db.scalars(sa.select(configs.c.config).filter_by(run_id=run.id)).all()
    return len({config.get("model", {}).get("torch_dtype") for config in recorded}) > 1


def config_spans(run: Run, last_step: int) -> list[ConfigSpan]:
    """Return what trained the weights of a step, leaving out steps that were skipped or undone."""
    query = (
        _trained_steps(run, last_step)
        .join(configs, configs.c.id == steps.c.config_id)
        .with_only_columns(sa.func.min(steps.c.step), sa.func.max(steps.c.step))
        .add_columns(configs.c.config, configs.c.reward_versions)
        .group_by(configs.c.id)
        .order_by(configs.c.id)  # a step always takes the newest, so this is their order too
    )
    with run.read() as db:
        return [ConfigSpan(*row) for row in db.execute(query)]


def count_posted(run: Run, last_step: int) -> int:
    """Count the tasks posted to this run, and not to its parent, that trained a step's weights."""
    query = (
        sa.select(sa.func.count(groups.c.task_id.distinct()))
        .select_from(uses.join(groups).join(tasks).join(datasets))
        .where(uses.c.step_id.in_(_trained_steps(run, last_step)))
        .where(tasks.c.inherited_trained.is_not(True))
        .where(datasets.c.split == POSTED, groups.c.trained_count > 0)
    )
    with run.read() as db:
        return db.execute(query).scalar_one()


def count_added(run: Run, last_step: int) -> dict[int, int]:
    """Count the tasks that trained those weights, by the step after which they were added."""
    query = (
        sa.select(tasks.c.added_step, sa.func.count(groups.c.task_id.distinct()))
        .select_from(uses.join(groups).join(tasks))
        .where(uses.c.step_id.in_(_trained_steps(run, last_step)))
        .where(tasks.c.added_step.is_not(None), groups.c.trained_count > 0)
        .group_by(tasks.c.added_step)
        .order_by(tasks.c.added_step)
    )
    with run.read() as db:
        return dict(db.execute(query).all())


def _trained_steps(run: Run, last_step: int) -> sa.Select[int]:
    its_version = sa.and_(versions.c.run_id == run.id, versions.c.version == steps.c.version)
    return (
        sa.select(steps.c.id)
        .join_from(steps, versions, its_version)
        .where(steps.c.run_id == run.id, steps.c.step <= last_step)
        .where(~versions.c.abandoned, steps.c.skip_reason.is_(None))
    )
