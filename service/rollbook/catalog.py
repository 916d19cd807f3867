"""All the runs that a command or a server sees: those of one store, or of many folders.

By default each run has a folder of its own under `runs`, with its own database. A catalog looks
into the folders at every call, so it finds runs that start later, and it keeps a store that cannot
be read from hiding the others.

A run's *key* is its name, unless another folder has a run of that name too. Then the key is
`FOLDER:NAME`, which is accepted at all times. A run in the folder that is named after it always
keeps its name, so that a namesake cannot take requests that are meant for it.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rollbook.runs import WARM_START_SUFFIX
from rollbook_core.errors import NotFoundError, StoreError, did_you_mean, first_line
from rollbook_storage.db.connection import EMBEDDED_FILE
from rollbook_storage.queries import monitoring
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store

_CONNECTED_STORES = 32  # each holds several files open


@dataclass(frozen=True)
class Entry:
    key: str
    run: Run
    folder: str | None  # its folder's name, if the catalog is of folders
    created_at: float


@dataclass(frozen=True)
class Unreadable:
    folder: str
    detail: str


class Catalog:
    def __init__(self, source: Store | Path, settings: StoreSettings | None = None) -> None:
        """`source` is a store, or a folder of runs' folders that are opened with `settings`."""
        self._source, self._settings = source, settings or StoreSettings()
        self._lock = threading.Lock()
        self._opened: dict[str, tuple[int, Store]] = {}  # by folder, with its file's inode
        self._connected: OrderedDict[Store, None] = OrderedDict()  # the latest used is last

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _inode, store in self._opened.values():
            store.database.close()

    def entries(self) -> tuple[list[Entry], list[Unreadable]]:
        """Return the runs, oldest first, and the folders that could not be read."""
        found: list[tuple[str | None, Run, float]] = []
        unreadable: list[Unreadable] = []
        for folder in self._folders():
            with self.reading(folder, unreadable):
                found += [(folder, *each) for each in monitoring.dated_runs(self._store(folder))]
        names = Counter(run.name for _, run, _ in found)
        entries = []
        for folder, run, created_at in found:
            keeps_name = names[run.name] == 1 or folder == _own_folder(run.name)
            key = run.name if keeps_name else f"{folder}:{run.name}"
            entries.append(Entry(key, run, folder, created_at))
        return sorted(entries, key=lambda each: each.created_at), unreadable

    def run(self, key: str) -> Run:
        named, _, name = key.rpartition(":")
        folder = (
            None if isinstance(self._source, Store) and not named else named or _own_folder(name)
        )
        # An error in this folder is the answer: a namesake must not stand in for its run.
        if folder in self._folders() and name in (store := self._store(folder)).run_names():
            return store.run(name)
        entries, unreadable = self.entries()
        namesakes = [each for each in entries if each.run.name == key]
        if len(namesakes) == 1:
            return namesakes[0].run
        if namesakes:
            keys = " or ".join(each.key for each in namesakes)
            raise NotFoundError(f"Several folders hold a run named {key!r}. Say {keys}.")
        hint = did_you_mean(key[:200], [each.key for each in entries])
        if unreadable and not hint:
            hint = f" These folders cannot be read: {', '.join(e.folder for e in unreadable)}."
        raise NotFoundError(f"There is no run named {key[:200]!r}.{hint}")

    def check(self) -> None:
        """Raise if the only store does not answer."""
        if isinstance(self._source, Store):
            self._source.run_names()

    @contextmanager
    def reading(self, folder: str | None, unreadable: list[Unreadable]) -> Iterator[None]:
        """Note a folder's failure and go on. That of the only store is raised."""
        try:
            if folder is not None and folder in self._opened:
                self._note_use(self._opened[folder][1])
            yield
        except (StoreError, OSError, ValueError) as error:  # the last, if stored JSON is damaged
            if folder is None:
                raise
            if folder not in (each.folder for each in unreadable):
                unreadable.append(Unreadable(folder, first_line(error)))

    def _folders(self) -> list[str | None]:
        if isinstance(self._source, Store):
            return [None]
        return [each.name for each in run_folders(self._source)]

    def _store(self, folder: str | None) -> Store:
        if isinstance(self._source, Store):
            return self._source
        assert folder is not None
        inode, path = 0, self._source / folder
        with suppress(OSError):  # opening it will say what is wrong
            inode = (path / EMBEDDED_FILE).stat().st_ino
        known, store = self._opened.get(folder, (None, None))
        # A folder may have been deleted and made anew, while we hold the old file open.
        if store is None or known != inode:
            store = Store(self._settings, path)
            self._opened[folder] = inode, store
        self._note_use(store)
        return store

    def _note_use(self, store: Store) -> None:
        """A store that is closed connects again when it is next used."""
        with self._lock:
            self._connected[store] = None
            self._connected.move_to_end(store)
            if len(self._connected) > _CONNECTED_STORES:
                self._connected.popitem(last=False)[0].database.close()


def run_folders(parent: Path) -> list[Path]:
    return sorted(path.parent for path in parent.glob(f"*/{EMBEDDED_FILE}"))


def _own_folder(name: str) -> str:
    return name.removesuffix(WARM_START_SUFFIX)
