"""Start a new run from a kept step of the run named in a config, which is left as it is.

The branch goes on with that step's weights, optimizer and place in the data. Give the overrides
that the parent had, and then what is to change. The same command resumes the branch.
"""

import argparse

from rollbook.cli.commands import train
from rollbook.cli.options import add_config_arguments
from rollbook.config import load_config
from rollbook.preflight.refusals import as_typed
from rollbook.runs import holds_run
from rollbook_core.errors import ConfigError

_OF_THE_BRANCH = ("run.name", "run.parent", "run.parent_step")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add = parser.add_argument
    add("--step", type=int, required=True, help="a step that `rollbook status` lists as kept")
    add("--name", required=True, help="the branch's name; run.name is the parent's")


def run(arguments: argparse.Namespace) -> int:
    if arguments.step < 0:
        raise ConfigError("--step must be 0 or more.")
    values = arguments.name, _parent(arguments), arguments.step
    own = [f"{key}={as_typed(value)}" for key, value in zip(_OF_THE_BRANCH, values, strict=True)]
    arguments.overrides = [*_without(arguments.overrides, *_OF_THE_BRANCH), *own]
    return train.run(arguments)


def _parent(arguments: argparse.Namespace) -> str:
    """Return the config's own run as `run.parent` names it."""
    if _without(arguments.overrides, "run.parent") != arguments.overrides:
        raise ConfigError("run.parent: name the parent with run.name, or use `rollbook train`.")
    config = load_config(arguments.config, arguments.overrides)
    name = config.run.name
    if name == arguments.name:
        raise ConfigError(f"--name: {name} is the parent. Give the branch a name of its own.")
    its_folder = config.run.model_copy(update={"name": arguments.name}).folder
    # A branch that has started is resumed, whatever has become of its parent.
    if holds_run(config.store, config.run.folder, name) or (
        holds_run(config.store, its_folder, arguments.name)
    ):
        return name
    # Then the overrides say where the branch goes, and the parent is where the file has it.
    as_written = _without(arguments.overrides, "run.dir", "store.database_url")
    there = load_config(arguments.config, as_written)
    if there.store.database_url or not holds_run(there.store, there.run.folder, name):
        where = "its database" if config.store.database_url else config.run.folder
        raise ConfigError(
            f"{arguments.config} names the run {name}, which is not in {where}. If the parent was "
            "trained with overrides such as run.name or run.dir, give them here too."
        )
    return f"{there.run.folder}:{name}"


def _without(overrides: list[str], *keys: str) -> list[str]:
    return [each for each in overrides if each.partition("=")[0] not in keys]
