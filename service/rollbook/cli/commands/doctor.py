"""With a config, check that this machine can run it. Without, explain a live or finished run."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import asdict

from rollbook.cli.options import add_store_arguments, open_run
from rollbook.doctor import Note
from rollbook.doctor.run import RunStats, explain
from rollbook.output.terminal import printable
from rollbook_core.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", nargs="?", help="a YAML file, or a bundled name"
    )
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[])
    add_store_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each note")


def run(arguments: argparse.Namespace) -> int:
    if arguments.config is None:
        with open_run(arguments) as stored:
            return _show(explain(RunStats.of(stored)), arguments.json)
    if arguments.dir or arguments.url or arguments.run:
        raise ConfigError(
            "Give either a config to check, or --dir, --url or --run to explain a run."
        )
    from rollbook.config import load_config
    from rollbook.doctor.environment import EnvironmentCheck

    config = load_config(arguments.config, arguments.overrides)
    return _show(EnvironmentCheck(config).notes(), arguments.json)


def _show(notes: Iterable[Note], as_json: bool) -> int:
    """Return the exit status: 1 if there is a problem."""
    levels = set()
    for note in notes:
        levels.add(note.level)
        line = f"{note.level:7}  {note.topic}: {printable(note.text)}"
        print(json.dumps(asdict(note)) if as_json else line, flush=True)
    return 1 if "problem" in levels else 0
