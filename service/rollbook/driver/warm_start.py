"""A warm start: a supervised run of its own, whose result the run proper begins from."""

import shutil
from contextlib import suppress

from rollbook.config import Config
from rollbook.config.extension import RunObjectiveSettings
from rollbook.config.schema import RUN_PREFIX
from rollbook.preflight.refusals import RefusedResumeError, afresh
from rollbook.preflight.start_model import start_model_folder, weights_fingerprint
from rollbook.runs import WARM_START_SUFFIX
from rollbook_core.errors import StoreError
from rollbook_core.models.hub import model_folder
from rollbook_storage.queries import reports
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
        "objective": RunObjectiveSettings(loss="CrossEntropy"),
        "learner": config.learner.model_copy(update=plain | steps),
    }
    return config.model_copy(update=changed)


def main_part(config: Config) -> Config:
    # A branch names its ancestor's result already.
    name = config.model.name if config.run.parent else RUN_PREFIX + _name(config)
    merged = {"name": name, "revision": None, "adapter": None}
    model = config.model.model_copy(update=merged)
    return config.model_copy(update={"model": model})


def is_over(config: Config) -> bool:
    """Whether the run proper has sampled, after which another starting model is refused."""
    if config.run.parent:
        return True
    with suppress(StoreError), Store(config.store, config.run.folder) as store:
        name = config.run.name
        if name in store.run_names() and reports.trajectory_counts(store.run(name)):
            _refuse_another_model(config, store)
            return True
    return False


def forget_result(config: Config) -> None:
    """Drop the copy of an earlier warm start's weights, as this one may end elsewhere."""
    copy = start_model_folder(config.run.folder, config.run.name, main_part(config).model.name)
    shutil.rmtree(copy, ignore_errors=True)


def _refuse_another_model(config: Config, store: Store) -> None:
    if _name(config) not in store.run_names():
        return  # it began without a warm start, which its own identity tells
    first, model = store.run(_name(config)).row(), config.model
    began_with = first.config["model"]["name"]
    if model.name.startswith(RUN_PREFIX):
        is_same = model.name == began_with
    else:
        is_same = weights_fingerprint(model_folder(model)) == first.identity["model.name"]
    if not is_same:
        raise RefusedResumeError(
            f"This config contradicts the stored run {config.run.name}: model.name has other "
            f"weights than its warm start began with, from {began_with}. Restore that to resume "
            "the run as it was.",
            [afresh(config, store.run(config.run.name))],
        )


def _name(config: Config) -> str:
    return config.run.name + WARM_START_SUFFIX
