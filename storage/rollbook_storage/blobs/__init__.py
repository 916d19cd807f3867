"""Files stored under the SHA-256 of their content: weights, checkpoints and pictures.

A `Backend` keeps objects by key, in a folder (`folder`) or an S3-compatible bucket (`bucket`).
`Blobs` is one run's share of a backend. It names each file by its hash, checks that hash whenever
the file is read, and retries while the backend is unreachable. A stored folder is a `Manifest`,
which the database holds.
"""

import hashlib
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar, TypeVarTuple

from rollbook_core.errors import BadBlobError, StoreError
from rollbook_storage.blobs.folder import FolderBackend
from rollbook_storage.retry import retry

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Manifest = dict[str, str]  # a folder's files: relative name to digest
_FILES_AT_ONCE = 4  # hashing and transfers both let other threads run


class Backend(Protocol):
    """Objects by key. An object is visible whole or not at all."""

    name: str

    def prepare(self) -> None:
        """Make sure that objects can be stored."""

    def check(self) -> None:
        """Raise StoreError if that looks impossible. It changes nothing."""

    def put(self, key: str, file: Path) -> None: ...

    def get(self, key: str, file: Path) -> None:
        """Raise FileNotFoundError if there is no such object."""

    def has(self, key: str) -> bool: ...

    def names(self, prefix: str) -> set[str]: ...

    def sizes(self, prefix: str) -> dict[str, int]:
        """Return the bytes of each of those."""

    def delete(self, key: str) -> None: ...


def open_backend(url: str) -> Backend:
    if "://" not in url or url.startswith("file://"):
        return FolderBackend(Path(url.removeprefix("file://")).expanduser().absolute())
    from rollbook_storage.blobs.bucket import BucketBackend

    return BucketBackend(url)


class Blobs:
    """One run's blobs. Runs share none, so that cleaning up after one cannot harm another."""

    def __init__(
        self, backend: Backend, prefix: str, retry_seconds: Callable[[], float] = lambda: 0
    ) -> None:
        """`retry_seconds` is asked at each call, as a driver starts and stops retrying."""
        self._backend, self._prefix, self._retry_seconds = backend, prefix, retry_seconds

    def put_folder(self, folder: Path) -> Manifest:
        """Store a folder's files, which must not be written to afterwards."""
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return self.put_files({file.relative_to(folder).as_posix(): file for file in files})

    def put_files(self, files: Mapping[str, Path]) -> Manifest:
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            manifest = dict(zip(files, threads.map(_digest, files.values()), strict=True))
            distinct = {digest: files[name] for name, digest in manifest.items()}
            # Even if it is there: that copy may be corrupt, or about to be cleaned up.
            list(threads.map(lambda its: self._call(self._backend.put, *its), distinct.items()))
        return manifest

    def get_folder(self, manifest: Manifest, folder: Path) -> None:
        """Lay files out in `folder` for reading only: they may be links to the blobs."""
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            list(threads.map(partial(self._get_file, folder), manifest, manifest.values()))

    def put(self, data: bytes) -> str:
        """Store content unless it is there already, and return its digest."""
        digest = hashlib.sha256(data).hexdigest()
        if not self._call(self._backend.has, digest):
            with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
                Path(folder, digest).write_bytes(data)
                self._call(self._backend.put, digest, Path(folder, digest))
        return digest

    def get(self, digest: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
            self._get_file(Path(folder), "media", digest)
            return Path(folder, "media").read_bytes()

    def require(self, manifest: Manifest) -> None:
        present = self.digests()
        for name, digest in manifest.items():
            if digest not in present:
                raise self._missing(name, digest)

    def digests(self) -> set[str]:
        return retry(lambda: self._backend.names(self._prefix), self._retry_seconds())

    def sizes(self) -> dict[str, int]:
        return retry(lambda: self._backend.sizes(self._prefix), self._retry_seconds())

    def delete(self, digests: set[str]) -> None:
        for digest in digests:
            self._call(self._backend.delete, digest)

    def digest_in(self, error: BadBlobError) -> str | None:
        """Return the blob that an error is about, if it is one of these."""
        prefix, _, digest = error.key.rpartition("/")
        return digest if prefix == self._prefix else None

    def _get_file(self, folder: Path, name: str, digest: str) -> None:
        file = folder / name
        if not file.resolve().is_relative_to(folder.resolve()):
            raise StoreError(f"A stored file's name, {name!r}, leads outside its folder.")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._call(self._backend.get, digest, file)
        except FileNotFoundError:
            raise self._missing(name, digest) from None
        except OSError as error:
            raise StoreError(f"Cannot fetch {name} to {folder}: {error.strerror}.") from error
        if _digest(file) != digest:
            message = f"{self._describe(name, digest)} is corrupt: its hash differs."
            raise BadBlobError(message, f"{self._prefix}/{digest}")

    def _call(
        self, method: Callable[[str, *Arguments], T], digest: str, *arguments: *Arguments
    ) -> T:
        return retry(lambda: method(f"{self._prefix}/{digest}", *arguments), self._retry_seconds())

    def _missing(self, name: str, digest: str) -> StoreError:
        return BadBlobError(
            f"{self._describe(name, digest)} is missing. Is store.blob_url the one this run used?",
            f"{self._prefix}/{digest}",
        )

    def _describe(self, name: str, digest: str) -> str:
        return f"The blob {self._prefix}/{digest} ({name}) in {self._backend.name}"


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
