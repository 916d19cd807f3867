"""Add samplers, rewarders or teachers to a live run, until it ends or this job is stopped."""

import argparse

from rollbook.cli import INTERRUPTED
from rollbook.cli.options import add_config_arguments
from rollbook.config import load_config
from rollbook.driver.joining import join
from rollbook.output.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--role",
        choices=["sampler", "rewarder", "teacher"],
        default="sampler",
        help="default: sampler. Its section's `replicas` says how many",
    )


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config, arguments.overrides)
    ended = join(config, arguments.role, lambda line: print(printable(line), flush=True))
    return 0 if ended else INTERRUPTED
