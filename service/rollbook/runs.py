"""Finding a stored run, and its blobs, without the config file that made it.

A config names another run as `run:NAME`, and commands such as `export` and `serve` know only a
database. A run's row says where its blobs are, but a bucket's URL is stored without its secret, so
the caller may have to supply that.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from rollbook_core.errors import ConfigError, NoRunError, StoreError
from rollbook_storage.db.connection import EMBEDDED_FILE
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store

WARM_START_SUFFIX = "-warm-start"  # of the run that does a run's supervised steps


def main_run_names(store: Store) -> list[str]:
    """Return the store's runs, less those that are only the warm start of another."""
    names = store.run_names()
    warm_starts = {name + WARM_START_SUFFIX for name in names}
    return [name for name in names if name not in warm_starts]


def locate_blobs(run: Run, blob_url: str | None, *, strict: bool = True) -> None:
    """Point a run's store at its blobs: at `blob_url`, else where its stored config says."""
    store, config = run.store, run.row().config
    url = blob_url or config.get("store", {}).get("blob_url")
    if strict and url and "***" in url:
        raise ConfigError(f"Run {run.name} keeps its weights in {url}. Give that with --blob-url.")
    if config and store.settings.database_url:
        store.run_dir = Path(config["run"]["dir"])
    store.settings = store.settings.model_copy(update={"blob_url": url})


def with_own_blobs(run: Run) -> Run:
    """Return the run as it is reached on a store of its own, which shares only the database.

    The store's `blob_url` stands in for a recorded bucket, which was stored without its secret.
    """
    row, store_url = run.row(), run.store.settings.blob_url
    recorded = row.config.get("store", {}).get("blob_url")
    if store_url and (not row.config or "://" in (recorded or "")):
        return run
    store = copy.copy(run.store)
    vars(store).pop("backend", None)  # the cached backend is for the old URL
    own = Run(store, run.id, run.name, row.blob_prefix)
    try:
        locate_blobs(own, store_url if recorded else None)
    except ConfigError as error:
        raise StoreError(str(error)) from None
    return own


def holds_run(settings: StoreSettings, run_dir: Path, name: str) -> bool:
    with suppress(NoRunError), Store(settings, run_dir) as store:
        return name in store.run_names()
    return False


def open_other_run(key: str, name: str, own: Store) -> AbstractContextManager[Run]:
    return find_other_run(key, name, own.settings, own.run_dir)


@contextmanager
def find_other_run(key: str, name: str, settings: StoreSettings, run_dir: Path) -> Iterator[Run]:
    """Open the run of this name in our database, else the one in folder NAME or beside ours.

    `FOLDER:NAME` chooses among the runs of a folder. Our own store need not exist yet.
    """
    if holds_run(settings, run_dir, name):
        with Store(settings, run_dir) as store:
            yield _with_blobs(store.run(name), settings.blob_url)
        return
    place, chosen = name, None
    if ":" in name and not Path(name).exists():
        place, _, chosen = name.rpartition(":")
    places = [Path(place).expanduser(), run_dir.parent / place, Path("runs", place)]
    folder = next((each for each in places if (each / EMBEDDED_FILE).is_file()), None)
    if folder is None:
        raise ConfigError(f"{key}: {name} is neither a run in this database nor a run's folder.")
    with Store(StoreSettings(), folder.absolute()) as store:
        names = [chosen] if chosen else main_run_names(store)
        if len(names := [folder.name] if folder.name in names else names) != 1:
            raise ConfigError(
                f"{key}: {folder} must hold one run, not {len(names)}. Name it as {folder}:NAME."
            )
        yield _with_blobs(store.run(names[0]), settings.blob_url)


def _with_blobs(run: Run, our_url: str | None) -> Run:
    """A stored URL has no secret, so a run in our bucket is reached with our URL."""
    recorded = run.row().config.get("store", {}).get("blob_url")
    is_usable = not recorded or ("***" not in recorded and _is_there(recorded))
    locate_blobs(run, None if is_usable else our_url, strict=False)
    return run


def _is_there(blob_url: str) -> bool:
    return "://" in blob_url or Path(blob_url).is_dir()
