"""The arguments that `trace` and `compare` share."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollbook.cli.options import open_catalog
from rollbook.runs import main_run_names
from rollbook_core.errors import ConfigError, NotFoundError
from rollbook_storage.db.connection import EMBEDDED_FILE
from rollbook_storage.queries.behaviour import Behaviour
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store


def add_behaviour_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", help="text in any reply, whatever its case and its white space")
    add("--pattern", help="a regular expression (RE2) that is found in any reply")
    add("--where", help="an SQL condition on the `trajectories` view")
    add("--seconds", type=_seconds, default=600, help="the search's time limit (default: 600)")
    add("--json", action="store_true", help="print one JSON object")


def behaviour_in(arguments: argparse.Namespace) -> Behaviour | None:
    parts = arguments.text, arguments.pattern, arguments.where
    return None if parts == (None, None, None) else Behaviour(*parts)


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError("it must be a whole number, 0 or more")
    return int(text)


@contextmanager
def finding_runs(arguments: argparse.Namespace) -> Iterator[Callable[[str], Run]]:
    """Yield a function that opens a run by its name, or else by its folder's path."""
    with ExitStack() as stack:
        catalog = stack.enter_context(open_catalog(arguments))

        def find(key: str) -> Run:
            try:
                return catalog.run(key)
            except NotFoundError:
                if not os.path.isfile((folder := Path(key).expanduser()) / EMBEDDED_FILE):
                    raise
            store = stack.enter_context(Store(StoreSettings(), folder.absolute()))
            names = main_run_names(store)
            if len(names := [folder.name] if folder.name in names else names) != 1:
                raise ConfigError(f"{key} holds {len(names)} runs. Name them, with --dir {key}.")
            return store.run(names[0])

        yield find


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError("it must be a number above 0, up to 1000000")
    return seconds
