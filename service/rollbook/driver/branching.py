"""Starting a run as a branch of another. From then on it is resumed like any run."""

from contextlib import suppress
from pathlib import Path

from rollbook.config import Config
from rollbook.config.effects import flatten
from rollbook.config.schema import RUN_PREFIX
from rollbook.driver.opening import OpenedRun
from rollbook.launch.plan import Plan
from rollbook.preflight import parent as parents
from rollbook.preflight.datasets import Say, task_order
from rollbook.preflight.identity import (
    changes_since,
    differing,
    training_changes,
    with_other_versions,
)
from rollbook.preflight.start_model import trained_start_model, weights_fingerprint
from rollbook.runs import WARM_START_SUFFIX
from rollbook_core.errors import ConfigError, NoRunError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import LORA_OPTIONS
from rollbook_storage.db.columns import DbRow
from rollbook_storage.runs import branches
from rollbook_storage.runs.configs import config_spans
from rollbook_storage.runs.data_position import Changes
from rollbook_storage.runs.lifecycle import PreviousState
from rollbook_storage.store import Run, Store

_REWARDS = ("rewards", "reward_versions", "sampler.environment")
_BEFORE_WARM_START = "warm_start.model"  # in a branch's identity, as it has no such run to ask


def with_parent(config: Config, *, may_start: bool = True) -> Config:
    """Return the config as a branch's, if it or its stored run is one.

    A new branch is checked here, so that a refusal leaves nothing behind.
    """
    row = _own_row(config)
    if row is not None and row.config:
        _refuse_another_origin(config, row)
        if row.parent is None:
            return config
        recorded = row.config["run"].get("parent") or row.parent
        run = config.run.model_copy(update={"parent": recorded, "parent_step": row.parent_step})
        config = config.model_copy(update={"run": run})
        return _after_warm_start(config, row, row.identity.get(_BEFORE_WARM_START))
    if config.run.parent is None:
        return config
    if not may_start:
        raise ConfigError(
            f"The branch {config.run.name} has not started. Train it, or evaluate its parent."
        )
    with parents.open_parent(config) as (parent, step):
        if config.learner.max_steps <= step:
            raise ConfigError(
                f"learner.max_steps is {config.learner.max_steps}, and a branch counts on from "
                f"step {step}, so it would train nothing. Raise learner.max_steps."
            )
        config = _after_warm_start(config, parent.row(), _before_warm_start(parent))
    known = flatten(config.for_the_record())
    identity = {f"model.{key}": known[f"model.{key}"] for key in ("use_peft", *LORA_OPTIONS)}
    if not config.model.name.startswith(RUN_PREFIX):
        identity["model.name"] = _model_of(config)
    parents.refuse_another_model(config, identity, parents.parent_state(config))
    return config


def start(plan: Plan, opened: OpenedRun, say: Say) -> None:
    """Give a new branch, whose tasks are stored, its parent's weights and place in the data."""
    config, before = plan.config, opened.parent
    assert before is not None
    has_same_rewards = not differing(_REWARDS, opened.identity, before)
    reuses = config.objective.max_trained_count if _samples_alike(config, opened, before) else 1
    changes = Changes(task_order(config), reuses, has_same_rewards, plan.offline_dataset_id)
    with parents.open_parent(config) as (parent, step):
        say(f"Branching from step {step} of run {parent.name}.")
        if began_with := _before_warm_start(parent):
            opened.identity[_BEFORE_WARM_START] = began_with
        stored = {"config": config.for_the_record(), "identity": opened.identity}
        trained = trained_start_model(parent.row().config["model"]["name"], parent.store)
        branches.start_branch(opened.run, parent, step, changes, stored, trained)
        spans = config_spans(parent, step)  # the parent may have been rescored since
    for change in changes_since(config, before):
        if not change.startswith(("run.name ", "run.parent")):
            say(f"  changed: {change}")
    then = (spans[-1].reward_versions if spans else None) or before.identity.get("reward_versions")
    for name in with_other_versions(then or {}, opened.identity["reward_versions"]):
        say(f"  changed: the reward {name} has another version")


def _samples_alike(config: Config, opened: OpenedRun, parent: PreviousState) -> bool:
    """Whether the branch would have sampled and scored a task as its parent did."""
    keys = opened.identity.keys() - {"data.train", "model.source", "model.revision", "arguments"}
    changed = {change.split()[0] for change in training_changes(config, parent)}
    sampling = {key for key in changed if key.startswith("sampler.")} - {"sampler.max_staleness"}
    return not sampling and not differing(keys, opened.identity, parent)


def _own_row(config: Config) -> DbRow | None:
    with suppress(NoRunError), Store(config.store, config.run.folder) as store:
        return store.run(config.run.name).row()
    return None


def _refuse_another_origin(config: Config, row: DbRow) -> None:
    if (named := config.run.parent) is None:
        return
    is_same_run = named == row.config["run"].get("parent") or Path(named).name == row.parent
    if row.parent is None or not is_same_run or config.run.parent_step != row.parent_step:
        kind = (
            f"the branch of {row.parent} at step {row.parent_step}" if row.parent else "no branch"
        )
        raise ConfigError(
            f"There is a run named {row.name} already, which is {kind}. Give the branch another "
            "name: --name for `rollbook branch`, or else run.name."
        )


def _after_warm_start(config: Config, row: DbRow, began_with: str | None) -> Config:
    """A branch does not repeat a warm start. It names the result that the stored run names."""
    if not config.warm_start:
        return config
    if not row.identity.get("warm_start"):
        found = ["warm_start is set, and the run began without one"]
        raise parents.cannot_branch(config, found, offers_weights=False)
    if began_with not in (None, _model_of(config)):
        found = ["model.name has other weights than the run's warm start began with"]
        raise parents.cannot_branch(config, found, offers_weights=False)
    result = {"name": row.config["model"]["name"], "revision": None, "adapter": None}
    return config.model_copy(update={"model": config.model.model_copy(update=result)})


def _before_warm_start(run: Run) -> str | None:
    """Return what `_model_of` gave for the model that the run's warm start began with."""
    if (name := run.name + WARM_START_SUFFIX) not in run.store.run_names():
        return run.row().identity.get(_BEFORE_WARM_START)
    first = run.store.run(name).row()
    named = first.config["model"]["name"]
    return str(named if named.startswith(RUN_PREFIX) else first.identity["model.name"])


def _model_of(config: Config) -> str:
    name = config.model.name
    return name if name.startswith(RUN_PREFIX) else weights_fingerprint(model_folder(config.model))
