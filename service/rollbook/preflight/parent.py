"""The run that a branch starts from: finding it, and refusing what a branch cannot change."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollbook.config import Config
from rollbook.preflight.identity import START_MODEL, TRAINED_PART, clashes, differing
from rollbook.preflight.refusals import NO_PARENT, RefusedResumeError, Way, with_weights_of
from rollbook.preflight.start_model import start_model_folder
from rollbook.runs import find_other_run
from rollbook_core.errors import ConfigError
from rollbook_storage.blobs.folder import link_or_copy
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.runs import branches
from rollbook_storage.runs.lifecycle import PreviousState
from rollbook_storage.store import Run


@contextmanager
def open_parent(config: Config) -> Iterator[tuple[Run, int]]:
    """Yield the parent, and the step to branch from, which it has kept."""
    name, step = config.run.parent, config.run.parent_step
    assert name is not None
    assert step is not None
    with find_other_run("run.parent", name, config.store, config.run.folder) as parent:
        if not parent.row().config:
            raise ConfigError(f"run.parent: run {parent.name} has not started.")
        branches.require_kept(parent, step)
        yield parent, step


def parent_state(config: Config) -> PreviousState:
    """Return what the parent was at the step, masked as this config is."""
    with open_parent(config) as (parent, step):
        row, then = parent.row(), branches.config_at(parent, step)
    identity = config.identity_as_recorded(row.identity)
    return PreviousState(row.status, row.reason, config.as_recorded(then), identity, step, True)


def refuse_another_model(config: Config, identity: JsonObject, parent: PreviousState) -> None:
    """`identity` may be only a part of the branch's."""
    if found := clashes((*START_MODEL, *TRAINED_PART), identity, parent):
        is_same_start = not differing(START_MODEL, identity, parent)
        raise cannot_branch(config, found, offers_weights=is_same_start)


def cannot_branch(config: Config, found: list[str], *, offers_weights: bool) -> ConfigError:
    name, step = config.run.parent, config.run.parent_step
    ways = [Way("start afresh with this config", NO_PARENT)]
    if offers_weights and name and step:
        ways.insert(0, with_weights_of(config, name, step, NO_PARENT))
    return RefusedResumeError(
        f"A branch goes on with the model and the optimizer of run {name}, but {'; '.join(found)}. "
        "Give it the overrides that the parent had.",
        ways,
    )


def take_parents_copy(config: Config, source: str, folder: Path) -> None:
    """The run that `source` names may be gone by now, or have trained on."""
    with open_parent(config) as (parent, _):
        theirs = start_model_folder(parent.store.run_dir, parent.name, source)
    if theirs.is_dir():
        shutil.copytree(theirs, folder, copy_function=link_or_copy)
