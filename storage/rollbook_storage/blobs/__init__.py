"""Files stored under the SHA-256 of their content, in a folder or an S3-compatible bucket."""

import hashlib
import tempfile
from pathlib import Path
from typing import Protocol

from rollbook_core.errors import StoreError
from rollbook_storage.blobs.folder import FolderBackend

Manifest = dict[str, str]  # a folder's files: relative name to digest


class Backend(Protocol):
    """Objects by key. An object is visible whole or not at all."""

    name: str

    def prepare(self) -> None:
        """Make sure that objects can be stored."""

    def put(self, key: str, file: Path) -> None: ...

    def get(self, key: str, file: Path) -> None:
        """Raise FileNotFoundError if there is no such object."""

    def has(self, key: str) -> bool: ...

    def names(self, prefix: str) -> set[str]: ...

    def delete(self, key: str) -> None: ...


def open_backend(url: str) -> Backend:
    if "://" not in url or url.startswith("file://"):
        return FolderBackend(Path(url.removeprefix("file://")).expanduser().absolute())
    from rollbook_storage.blobs.bucket import BucketBackend

    return BucketBackend(url)


class Blobs:
    """One run's blobs. Runs share none, so that cleaning up after one cannot harm another."""

    def __init__(self, backend: Backend, prefix: str) -> None:
        self._backend, self._prefix = backend, prefix

    def put_folder(self, folder: Path) -> Manifest:
        """Store a folder's files, which must not be written to afterwards."""
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        manifest = {file.relative_to(folder).as_posix(): _digest(file) for file in files}
        present = self.digests()
        for name, digest in manifest.items():
            if digest not in present:
                self._backend.put(f"{self._prefix}/{digest}", folder / name)
        return manifest

    def get_folder(self, manifest: Manifest, folder: Path) -> None:
        """Lay files out in `folder` for reading only: they may be links to the blobs."""
        for name, digest in manifest.items():
            file = folder / name
            if not file.resolve().is_relative_to(folder.resolve()):
                raise StoreError(f"A stored file's name, {name!r}, leads outside its folder.")
            file.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._backend.get(f"{self._prefix}/{digest}", file)
            except FileNotFoundError:
                raise self._missing(name, digest) from None
            if _digest(file) != digest:
                raise StoreError(f"{self._describe(name, digest)} is corrupt: its hash differs.")

    def put(self, data: bytes) -> str:
        """Store content unless it is there already, and return its digest."""
        digest = hashlib.sha256(data).hexdigest()
        if not self._backend.has(f"{self._prefix}/{digest}"):
            with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
                Path(folder, digest).write_bytes(data)
                self._backend.put(f"{self._prefix}/{digest}", Path(folder, digest))
        return digest

    def get(self, digest: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
            self.get_folder({"media": digest}, Path(folder))
            return Path(folder, "media").read_bytes()

    def require(self, manifest: Manifest) -> None:
        present = self.digests()
        for name, digest in manifest.items():
            if digest not in present:
                raise self._missing(name, digest)

    def digests(self) -> set[str]:
        return self._backend.names(self._prefix)

    def delete(self, digests: set[str]) -> None:
        for digest in digests:
            self._backend.delete(f"{self._prefix}/{digest}")

    def _missing(self, name: str, digest: str) -> StoreError:
        return StoreError(
            f"{self._describe(name, digest)} is missing. Is store.blob_url the one this run used?"
        )

    def _describe(self, name: str, digest: str) -> str:
        return f"The blob {self._prefix}/{digest} ({name}) in {self._backend.name}"


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
