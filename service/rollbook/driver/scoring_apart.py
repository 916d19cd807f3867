"""Scoring a model in a run of its own, which no training run ever sees.

The run is new each time, so nothing can contradict it. Another run's weights are exported for it
and deleted afterwards. That run is only read, and so it may be live.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from rollbook.config import Config
from rollbook.config.extension import RunModelSettings, RunObjectiveSettings, extension_of
from rollbook.config.schema import RUN_PREFIX, RunSettings
from rollbook.export.best import best_step
from rollbook.preflight.start_model import recorded_model, run_and_step
from rollbook.runs import find_other_run
from rollbook_core.errors import ConfigError, NoRunError, StoreError
from rollbook_core.models.settings import WINDOW_OPTIONS
from rollbook_learner.settings import LearnerSettings
from rollbook_storage.queues.held_out import TrainedTasks, trained_tasks
from rollbook_storage.store import Run, Store
from rollbook_storage.weights import versions

SAME_FOR_ANY_WEIGHTS = (
    *("trust_remote_code", "torch_dtype", "min_pixels", "max_pixels", "feature_cache_gib"),
    *WINDOW_OPTIONS,
)


@dataclass(frozen=True)
class Scored:
    """A model that is scored apart."""

    config: Config  # of the new run, which begins with it
    title: str
    step: int = 0  # in the run that it is from
    trained: TrainedTasks | None = None  # by that run


@contextmanager
def set_apart(config: Config, step: int | None, *, best: bool) -> Iterator[Scored]:
    model = config.model
    if not model.name.startswith(RUN_PREFIX):
        title = model.adapter or model.name
        if step is not None or best:
            raise ConfigError(f"--step and --best choose among a run's weights, not {title}.")
        with _new_run(config, Path(title).name) as new:
            yield Scored(new, title)
        return
    name, named_step = run_and_step(model.name)
    if model.adapter:
        raise ConfigError(
            f"An adapter cannot go on {model.name}. Export that run, and name the folder."
        )
    if named_step is not None and (step is not None or best):
        raise ConfigError(f"{model.name} names a step, so leave out --step and --best.")
    with ExitStack() as stack:
        with find_other_run("model.name", name, config.store, config.run.folder) as run:
            wanted = best_step(run) if best else step if named_step is None else named_step
            step = versions.stored_version(run, wanted).step
            new = stack.enter_context(_new_run(config, f"{run.name}-{step}"))
            stack.callback(shutil.rmtree, copy := new.run.folder / "weights", ignore_errors=True)
            kept = model.model_dump(exclude={"name"}, exclude_unset=True)
            weights = RunModelSettings(**_weights_of(run, step, copy) | kept)
            scored = Scored(
                new.model_copy(update={"model": weights}),
                f"step {step} of {run.name}",
                step,
                trained_tasks(run, step),
            )
        yield scored


def _weights_of(run: Run, step: int, folder: Path) -> dict[str, str | None]:
    """Return the keys of `model` that name a run's step. An adapter is left unmerged."""
    from rollbook.export.model import export_model

    row, base = run.row(), recorded_model(run)
    if extension := extension_of(row.config["model"]):
        raise ConfigError(
            f"Run {run.name} has a {extension.weights}, so it is scored within the run: give "
            "`rollbook eval` the run's config, and neither --model nor other rewards."
        )
    start = {"name": base.name, "revision": base.revision}
    if step == 0:
        adapter = row.identity.get("model.adapter")
        return start | {"adapter": adapter and str(run.store.run_dir / "start-model" / adapter)}
    export_model(run, folder, step=step)
    if (folder / "config.json").exists():
        return {"name": str(folder)}
    return start | {"adapter": str(folder)}


@contextmanager
def _new_run(config: Config, title: str) -> Iterator[Config]:
    """Yield the config of a run in a new folder, with nothing that is only for training."""
    parent = config.run.folder if config.run.dir else config.run.folder.parent
    stem = "eval-" + re.sub(r"[^\w.+-]", "-", title)[:80]
    taken: list[str] = []
    if config.store.database_url:
        with suppress(NoRunError), Store(config.store, parent) as store:
            taken = store.run_names()
    for name in (stem if number == 1 else f"{stem}-{number}" for number in count(1)):
        if name not in taken and _is_made(folder := parent / "evals" / name):
            break
    same = config.run.model_dump(include={"seed", "max_restarts", "frozen_seconds"})
    own = {
        "run": RunSettings(name=name, dir=str(folder), **same),
        "objective": RunObjectiveSettings(),
        "learner": LearnerSettings(),
        "warm_start": None,
    }
    try:
        yield config.model_copy(update=own)
    finally:
        with suppress(OSError):  # only if it is empty, as the run was refused before it began
            folder.rmdir()


def _is_made(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        if folder.exists():
            return False
        raise StoreError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    return True
