"""Blobs as files in a folder."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollbook_core.errors import StoreError


class FolderBackend:
    def __init__(self, root: Path) -> None:
        self._root, self.name = root, str(root)

    def prepare(self) -> None:
        with self._writing():
            self._root.mkdir(parents=True, exist_ok=True)

    def check(self) -> None:
        with self._writing():
            tempfile.TemporaryFile(dir=self._root).close()

    def put(self, key: str, file: Path) -> None:
        target = self._root / key
        partial = target.with_name(f"partial-{uuid.uuid4().hex}")
        with self._writing():
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                link_or_copy(file, partial)
                _sync(partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
            _sync(target.parent)

    def get(self, key: str, file: Path) -> None:
        link_or_copy(self._root / key, file)

    def has(self, key: str) -> bool:
        return (self._root / key).is_file()

    def names(self, prefix: str) -> set[str]:
        return {path.name for path in (self._root / prefix).glob("*")}

    def sizes(self, prefix: str) -> dict[str, int]:
        found = {}
        for name in self.names(prefix):
            with suppress(FileNotFoundError):  # it was deleted meanwhile
                found[name] = (self._root / prefix / name).stat().st_size
        return found

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot write blobs in {self.name}: {error.strerror}") from error


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
