"""Run, or resume, the run named in a config. Ctrl-C saves a checkpoint and stops."""

import argparse

import rollbook
from rollbook.cli import INTERRUPTED
from rollbook.cli.options import add_config_arguments
from rollbook.preflight.refusals import naming_commands


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        with naming_commands(arguments.config, arguments.overrides):
            result = rollbook.train(arguments.config, arguments.overrides)
    except KeyboardInterrupt as interrupt:
        if not interrupt.args:
            raise
        return INTERRUPTED  # the run has said where it stopped, and the terminal may be gone
    return 0 if result.finished else INTERRUPTED
