"""Blobs in MinIO, S3 or any store that speaks their protocol."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import urllib3
from minio import Minio, credentials
from minio.error import MinioException, S3Error

from rollbook_core.errors import ConfigError, StoreError, UnreachableError, first_line
from rollbook_storage.settings import redact

_FORMS = "minio://KEY:SECRET@HOST:PORT/BUCKET[/PREFIX][?secure=false], s3://BUCKET[/PREFIX]"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PART_BYTES = 32 << 20


class BucketBackend:
    def __init__(self, url: str) -> None:
        self.name = redact(url)
        try:
            self._client, path = _connect(url)
        except ValueError:
            raise ConfigError(
                f"store.blob_url: {self.name} is not one of {_FORMS} or a folder. "
                "Percent-encode any / @ ? or # in the secret."
            ) from None
        self._bucket, _, root = path.strip("/").partition("/")
        self._root = f"{root}/" if root else ""

    def prepare(self) -> None:
        with self._explaining_errors():
            if not self._client.bucket_exists(bucket_name=self._bucket):
                try:
                    self._client.make_bucket(bucket_name=self._bucket)
                except S3Error as error:
                    if error.code != "BucketAlreadyOwnedByYou":
                        raise

    def check(self) -> None:
        with self._explaining_errors():
            self._client.bucket_exists(bucket_name=self._bucket)

    def put(self, key: str, file: Path) -> None:
        with self._explaining_errors():
            self._client.fput_object(
                bucket_name=self._bucket,
                object_name=self._root + key,
                file_path=str(file),
                part_size=max(_PART_BYTES, file.stat().st_size // 9000),
            )

    def get(self, key: str, file: Path) -> None:
        with self._explaining_errors():
            self._client.fget_object(
                bucket_name=self._bucket, object_name=self._root + key, file_path=str(file)
            )

    def has(self, key: str) -> bool:
        try:
            with self._explaining_errors():
                self._client.stat_object(bucket_name=self._bucket, object_name=self._root + key)
        except FileNotFoundError:
            return False
        return True

    def names(self, prefix: str) -> set[str]:
        folder = f"{self._root}{prefix}/"
        with self._explaining_errors():
            listing = self._client.list_objects(bucket_name=self._bucket, prefix=folder)
            return {str(entry.object_name).removeprefix(folder) for entry in listing}

    def delete(self, key: str) -> None:
        with self._explaining_errors():
            self._client.remove_object(bucket_name=self._bucket, object_name=self._root + key)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except S3Error as error:
            if error.code == "NoSuchKey":
                raise FileNotFoundError(error.object_name) from None
            raise self._unusable(f"{error.code}: {error.message}") from None
        except urllib3.exceptions.HTTPError as error:
            cause = first_line(getattr(error, "reason", None) or error)
            raise self._unusable(cause, UnreachableError) from None
        except (MinioException, ValueError) as error:
            raise self._unusable(first_line(error)) from None

    def _unusable(self, cause: str, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"Cannot use the blob store {self.name}: {cause}")


def _connect(url: str) -> tuple[Minio, str]:
    """Return a client, and the bucket and prefix as a path."""
    parts = urlsplit(url)
    options = {key: values[-1] for key, values in parse_qs(parts.query).items()}
    secure = options.pop("secure", "false" if parts.hostname in _LOOPBACK else "true").lower()
    region = options.pop("region", None)
    if parts.scheme not in ("minio", "s3") or options or secure not in ("true", "false"):
        raise ValueError(url)
    host, path = parts.netloc.rpartition("@")[2], parts.path
    if parts.scheme == "s3" and not parts.username and not parts.port:
        endpoint = urlsplit(os.environ.get("AWS_ENDPOINT_URL", "https://s3.amazonaws.com"))
        host, path, secure = endpoint.netloc, f"{host}{path}", str(endpoint.scheme == "https")
    if not path.strip("/") or "@" in path:
        raise ValueError(url)
    # No instance-role provider: it would ask a metadata address that the config does not name.
    from_environment = credentials.ChainedProvider(
        [
            credentials.EnvAWSProvider(),
            credentials.EnvMinioProvider(),
            credentials.AWSConfigProvider(),
        ]
    )
    client = Minio(
        endpoint=host,
        credentials=(
            credentials.StaticProvider(unquote(parts.username), unquote(parts.password or ""))
            if parts.username
            else from_environment
        ),
        secure=secure.lower() == "true",
        region=region,
        http_client=urllib3.PoolManager(
            timeout=urllib3.Timeout(connect=5, read=120),
            maxsize=8,
            retries=urllib3.Retry(3, backoff_factor=0.3, status_forcelist=(500, 502, 503, 504)),
        ),
    )
    return client, path
