"""The steps that `train` and `eval` share before any worker starts."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from rollbook.config import Config
from rollbook.config.schema import RUN_PREFIX
from rollbook.driver.going_on import refuse_contradictions
from rollbook.launch.precision import AUTO_IS_BFLOAT16, gains_from_bfloat16, with_precision
from rollbook.preflight.identity import identity_of
from rollbook.preflight.inputs import require_packages
from rollbook.preflight.layout import check_learner
from rollbook.preflight.model_options import check_against_model
from rollbook.preflight.parent import parent_state, refuse_another_model, take_parents_copy
from rollbook.preflight.refusals import RefusedResumeError, afresh
from rollbook.preflight.start_adapter import adopted
from rollbook.preflight.start_model import (
    pinned,
    start_model_folder,
    trains_text_part,
)
from rollbook_core.errors import RunError, StoreError
from rollbook_core.models.settings import ModelSettings
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.runs.lifecycle import Lifecycle, PreviousState
from rollbook_storage.runs.retention import PrunedError, refuse_if_pruned
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run, Store


@dataclass(frozen=True)
class OpenedRun:
    """A run whose driver this process now is."""

    run: Run
    lifecycle: Lifecycle
    past: PreviousState
    model: ModelSettings
    identity: JsonObject
    parent: PreviousState | None = None  # set if it is a branch that has yet to start


@contextmanager
def open_as_driver(
    config: Config, train_digest: str | None, reward_versions: dict[str, str]
) -> Iterator[OpenedRun]:
    """Take charge of the config's run, unless the config contradicts it."""
    require_packages(config)
    model = None
    # Before the store is made, so that a misspelt model leaves nothing behind.
    if not config.model.name.startswith(RUN_PREFIX):
        check_learner(config, config.model)
        model = pinned(config.model)
        check_against_model(config, model)
    with Store(config.store, config.run.folder, create=True) as store:
        store.backend.prepare()
        _renew_copies(config, store)
        if model is None:
            model = _result_of_other_run(config, store)
            check_against_model(config, model)
            check_learner(config, model)
        run = store.ensure_run(config.run.name)
        with WorkerSession(run, "driver") as session:
            lifecycle = Lifecycle(session)
            past = _take_charge(config, lifecycle, trains=train_digest is not None)
            past = replace(
                past,
                config=config.as_recorded(past.config),
                identity=config.identity_as_recorded(past.identity),
            )
            parent = parent_state(config) if config.run.parent and not past.config else None
            before = parent or past
            model = model.with_text_part(before.step > 0 and trains_text_part(before.identity))
            model = adopted(model, config.run.folder)
            identity = identity_of(config, model, train_digest)
            # Stored rollouts and probes are held to the precision that made them.
            identity[AUTO_IS_BFLOAT16] = (
                before.identity.get(AUTO_IS_BFLOAT16, False)
                if before.has_trajectories or before.step
                else gains_from_bfloat16(config, model)
            )
            model = with_precision(model, identity)
            identity["reward_versions"] = reward_versions
            if parent:
                refuse_another_model(config, identity, parent)
            refuse_contradictions(config, run, identity, past)
            if not past.has_trajectories:
                lifecycle.forget_tasks()
            elif "rewards" in past.identity:
                # They say how the stored rewards were summed, so only a rescoring changes them.
                identity["rewards"] = past.identity["rewards"]
            _empty_scratch(run)
            yield OpenedRun(run, lifecycle, past, model, past.identity | identity, parent)


def _take_charge(config: Config, lifecycle: Lifecycle, *, trains: bool) -> PreviousState:
    run = lifecycle.run
    try:
        past = lifecycle.become_driver()
        refuse_if_pruned(
            run, "weights", "pictures", consequence="it cannot be resumed or evaluated"
        )
    except (RunError, PrunedError) as error:
        if not trains:
            raise
        raise RefusedResumeError(str(error), [afresh(config, run)]) from None
    return past


def _renew_copies(config: Config, store: Store) -> None:
    """A new run takes other runs' results as they are now, or as its parent did."""
    name, teachers = config.run.name, config.teaching.models.values() if config.teaching else ()
    if name in store.run_names() and store.run(name).row().config:
        return
    for source in (config.model.name, *teachers):
        if source and source.startswith(RUN_PREFIX):
            folder = start_model_folder(config.run.folder, name, source)
            shutil.rmtree(folder, ignore_errors=True)  # left by an attempt that never started
            if config.run.parent:
                take_parents_copy(config, source, folder)


def _result_of_other_run(config: Config, store: Store) -> ModelSettings:
    from rollbook.export.model import exported_run

    folder = exported_run(config, store, "model.name", config.model.name)
    return pinned(config.model.model_copy(update={"name": str(folder)}))


def _empty_scratch(run: Run) -> None:
    """Remove what a killed worker left half written."""
    shutil.rmtree(run.scratch, ignore_errors=True)
    try:
        run.scratch.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"run.dir: cannot make {run.scratch}: {error.strerror}.") from error
