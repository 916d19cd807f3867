"""Arguments that several commands share."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollbook.catalog import Catalog, run_folders
from rollbook.runs import main_run_names
from rollbook_core.errors import ConfigError
from rollbook_storage.db.connection import EMBEDDED_FILE
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store

_RUNS = Path("runs")


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or a bundled config's name")
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="as in learner.max_steps=10"
    )


def add_store_arguments(parser: argparse.ArgumentParser, *, one_run: bool = True) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--dir", type=Path, help="a run's folder, or one of runs (default: ./runs)")
    where.add_argument("--url", help="a database URL (default: $ROLLBOOK_DATABASE_URL)")
    if one_run:
        parser.add_argument("--run", help="the run's name, if there are several")


def store_place(arguments: argparse.Namespace) -> tuple[str | None, Path]:
    """Return the database's URL, if it is not the embedded one, and the run's folder."""
    url, folder = _named_place(arguments)
    if url or not _holds_runs(arguments, folder):
        return url, folder
    folders = run_folders(folder)
    if folders and (key := getattr(arguments, "run", None)):
        with Catalog(folder) as catalog:
            run = catalog.run(key)
        arguments.dir, arguments.run = run.store.run_dir, run.name  # `FOLDER:NAME` said both
        return None, run.store.run_dir
    if len(folders) == 1:
        return None, folders[0]
    if not folders and arguments.dir:
        return None, folder  # opening it says what is missing
    shown = [os.path.relpath(each) for each in folders]
    found = f" There are {', '.join(shown)}." if folders else ""
    by_name = "--run NAME, " if folders and hasattr(arguments, "run") else ""
    raise ConfigError(f"Say which store to open, with {by_name}--dir DIR or --url URL.{found}")


def open_store(arguments: argparse.Namespace) -> Store:
    url, folder = store_place(arguments)
    return Store(StoreSettings(database_url=url), folder)


@contextmanager
def open_run(arguments: argparse.Namespace) -> Iterator[Run]:
    with open_store(arguments) as store:
        yield store.run(arguments.run) if arguments.run else only_run(store)


def only_run(store: Store) -> Run:
    if len(names := main_run_names(store)) != 1:
        raise ConfigError(f"Choose a run with --run. The store holds: {', '.join(names)}.")
    return store.run(names[0])


@contextmanager
def open_catalog(
    arguments: argparse.Namespace, blob_url: str | None = None, *, create: bool = False
) -> Iterator[Catalog]:
    """Open all the runs at the place that is named. `create` allows an empty database at a URL."""
    url, folder = _named_place(arguments)
    settings = StoreSettings(database_url=url, blob_url=blob_url)
    if not url and _holds_runs(arguments, folder):
        with Catalog(folder, settings) as catalog:
            yield catalog
    else:
        with Store(settings, folder, create=create and url is not None) as store:
            yield Catalog(store)


def _named_place(arguments: argparse.Namespace) -> tuple[str | None, Path]:
    url = arguments.url or (None if arguments.dir else os.environ.get("ROLLBOOK_DATABASE_URL"))
    folder = arguments.dir or (Path() if url else _RUNS)
    return url or None, folder.expanduser().absolute()


def _holds_runs(arguments: argparse.Namespace, folder: Path) -> bool:
    """Whether it is a folder of runs' folders, which may still be empty, and no run's own."""
    is_own = os.path.exists(folder / EMBEDDED_FILE)
    is_empty = os.path.isdir(folder) and not any(folder.glob("*"))
    return not arguments.dir or is_empty or (not is_own and bool(run_folders(folder)))
