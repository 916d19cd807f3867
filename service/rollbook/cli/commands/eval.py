"""Score a run's weights on data.eval; those of the model as named if it has not trained yet."""

import argparse

import rollbook
from rollbook.cli import INTERRUPTED
from rollbook.cli.options import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--step", type=int, help="0, or a checkpoint's step (default: the newest)")


def run(arguments: argparse.Namespace) -> int:
    result = rollbook.evaluate(arguments.config, arguments.overrides, step=arguments.step)
    return 0 if result.finished else INTERRUPTED
