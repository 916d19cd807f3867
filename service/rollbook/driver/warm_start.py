"""A warm start: a supervised run of its own, whose result the run proper begins from."""

import shutil
from contextlib import suppress

from rollbook.config import Config
from rollbook.config.schema import RUN_PREFIX
from rollbook.other_runs import WARM_START_SUFFIX
from rollbook.start_model import own_copy
from rollbook_core.errors import StoreError
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_storage import reports
from rollbook_storage.store import Store


def supervised_part(config: Config) -> Config:
    assert config.warm_start is not None
    steps = config.warm_start.model_dump(exclude={"train"}, exclude_none=True)
    plain = {"mini_batches": 1, "num_iterations": 1, "warmup_steps": 0, "eval_steps": None}
    run = {"name": _name(config), "dir": str(config.run.folder)}
    changed = {
        "run": config.run.model_copy(update=run),
        "data": config.data.model_copy(update={"epochs": None, "shuffle": True}),
        "sampler": config.sampler.model_copy(update={"enable_sampling": False}),
        "objective": ObjectiveSettings(loss="CrossEntropy"),
        "learner": config.learner.model_copy(update=plain | steps),
    }
    return config.model_copy(update=changed)


def main_part(config: Config) -> Config:
    model = config.model.model_copy(update={"name": RUN_PREFIX + _name(config), "revision": None})
    return config.model_copy(update={"model": model})


def is_over(config: Config) -> bool:
    """Whether the run proper has sampled, after which its starting weights may not change."""
    with suppress(StoreError), Store(config.store, config.run.folder) as store:
        name = config.run.name
        return name in store.run_names() and bool(reports.trajectory_counts(store.run(name)))
    return False


def forget_result(config: Config) -> None:
    """Drop the copy of an earlier warm start's weights, as this one may end elsewhere."""
    copy = own_copy(config.run.folder, config.run.name, main_part(config).model.name)
    shutil.rmtree(copy, ignore_errors=True)


def _name(config: Config) -> str:
    return config.run.name + WARM_START_SUFFIX
