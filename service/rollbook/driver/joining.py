"""`rollbook join`: more samplers, rewarders or teachers for a run that another job drives."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rollbook.config import Config
from rollbook.config.effects import SAMPLER_HARDWARE
from rollbook.driver import warm_start
from rollbook.driver.supervision import stop_on_signal
from rollbook.driver.teachers import pinned_teachers
from rollbook.launch.plan import Plan
from rollbook.launch.precision import with_precision
from rollbook.launch.registry import chosen_launcher
from rollbook.launch.worker_group import WorkerGroup
from rollbook.output.terminal import counted
from rollbook.preflight.identity import changes_since, content_versions
from rollbook.preflight.start_adapter import adopted, with_start_adapter
from rollbook.preflight.start_model import pinned_frozen_models, recorded_model
from rollbook_core.errors import ConfigError, NoRunError, UnreachableError
from rollbook_storage.queries import reports
from rollbook_storage.runs.lifecycle import PreviousState
from rollbook_storage.runs.recovery import WorkerRegistry
from rollbook_storage.runs.workers import LIVE, Role
from rollbook_storage.store import Run, Store
from rollbook_storage.weights import versions

_TICK_SECONDS = 0.5
# These say where and how fast a job works. Every other key would change the run's rows.
_MAY_DIFFER = (
    *("run.", "store.database_url", "store.patience_seconds", "rewarder.replicas", "model.name"),
    *(f"sampler.{key}" for key in SAMPLER_HARDWARE),
    "teacher.",
)


def join(config: Config, role: Role, say: Callable[[str], None]) -> bool:
    """Work until the run ends. Return False if a signal came first."""
    config = with_start_adapter(config)
    config = warm_start.main_part(config) if config.warm_start else config
    _wait_until_live(config, say)
    with Store(config.store, config.run.folder, retries=True) as store:
        run = store.run(config.run.name)
        plan, registry = _plan(config, run), WorkerRegistry(run)
        _check_blobs(run)
        if role == "teacher":
            plan = _with_teachers(plan, run)
        if not (roles := [each for each in plan.roles if each == role]):
            raise ConfigError(f"Run {run.name} neither samples nor evaluates, so it has no {role}.")
        launcher = chosen_launcher()
        with launcher.connect() as cluster, stop_on_signal() as stop:
            workers = WorkerGroup(plan, roles, launcher, cluster, registry, say)
            try:
                say(f"Joining run {run.name} with {counted(len(roles), role)}.")
                _work(workers, run, stop)
            finally:
                ended = workers.shut_down()
            registry.deregister(ended, to_blame=False)
    if workers.error:
        raise workers.error
    return not stop.is_set()


def _work(workers: WorkerGroup, run: Run, stop: threading.Event) -> None:
    while not (workers.is_done or workers.error or stop.is_set()):
        with suppress(UnreachableError):
            workers.watch(_TICK_SECONDS)
            if run.row().status not in (*LIVE, "stopping"):
                return


def _wait_until_live(config: Config, say: Callable[[str], None]) -> None:
    """Jobs are submitted in any order, so the driver may not have made even the tables yet."""
    if _status(config) not in LIVE:
        say(f"Waiting for `rollbook train` to start run {config.run.name}.")
    deadline = time.monotonic() + config.store.patience_seconds
    while (status := _status(config)) not in LIVE:
        if time.monotonic() > deadline:
            raise ConfigError(
                f"Run {config.run.name} is {status}, and did not start within "
                f"store.patience_seconds = {config.store.patience_seconds:g}."
            )
        time.sleep(_TICK_SECONDS)


def _status(config: Config) -> str:
    with suppress(NoRunError), Store(config.store, config.run.folder, retries=True) as store:
        return reports.progress(store.run(config.run.name)).status
    return "not in the store"


def _check_blobs(run: Run) -> None:
    """With another blob store than the run's, good weights would be given up as missing."""
    with versions.held_version(run) as version:
        run.blobs.require(version.files or {})
    theirs, ours = run.row().config, run.store.settings.blob_url
    if not ours and (theirs["store"]["blob_url"] or theirs["run"]["dir"] != str(run.store.run_dir)):
        raise ConfigError(
            f"Run {run.name} keeps its weights elsewhere. Set store.blob_url as it does."
        )


def _with_teachers(plan: Plan, run: Run) -> Plan:
    config, key = plan.config, "objective.teacher_model"
    if not (teachers := pinned_teachers(config, plan.model, run.store)):
        raise ConfigError(f"Run {run.name} has no teacher: its objective.loss is not OPD.")
    found = content_versions(config, plan.frozen_models, teachers)
    if found[key] != run.row().identity["versions"][key]:
        raise ConfigError(f"{key} has other weights here than where run {run.name} was started.")
    return replace(plan, teachers=teachers)


def _plan(config: Config, run: Run) -> Plan:
    row = run.row()
    past = PreviousState(
        row.status, row.reason, config.as_recorded(row.config), row.identity, 0, True
    )
    changes = changes_since(config, past)
    if clashes := [change for change in changes if not change.startswith(_MAY_DIFFER)]:
        raise ConfigError(
            f"Run {run.name} is running with another config: {'; '.join(clashes)}. "
            "Give this job the same file and overrides."
        )
    recorded = recorded_model(run)
    source = recorded.model_dump(include={"name", "revision"})
    if row.identity.get("vision_is_frozen"):
        source |= {"freeze_vision_modules": True, "fix_vit": False}
    model = config.model.model_copy(update=source).with_text_part(recorded.text_part)
    start = adopted(with_precision(model, row.identity), config.run.folder)
    plan = Plan(config, config.run.folder, start)
    return replace(plan, frozen_models=pinned_frozen_models(config, plan.model))
