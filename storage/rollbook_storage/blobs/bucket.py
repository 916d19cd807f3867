"""Blobs in S3, MinIO or any store that speaks their protocol.

boto3 finds and renews keys, and retries a request that fails. A transient error that outlasts its
attempts becomes an UnreachableError, which a live run goes on retrying.
"""

import os
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

import boto3
import botocore.session
from boto3.s3.transfer import TransferConfig, create_transfer_manager
from botocore import exceptions
from botocore.client import BaseClient
from botocore.config import Config
from botocore.credentials import Credentials
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

from rollbook_core.errors import ConfigError, StoreError, UnreachableError, first_line
from rollbook_storage.settings import redact

T = TypeVar("T")
_FORMS = "minio://KEY:SECRET@HOST:PORT/BUCKET[/PREFIX][?secure=false], s3://BUCKET[/PREFIX]"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_DEFAULT_REGION = "us-east-1"
_PART_BYTES = 32 << 20
# The CRT client, which boto3 would choose on GPU instances, ignores our endpoint and retries.
_TRANSFERS = TransferConfig(_PART_BYTES, 8, _PART_BYTES, preferred_transfer_client="classic")
_WITHOUT_AWS_FILES = {
    "profile": (None, None, None, None),
    "config_file": (None, None, os.devnull, None),
    "credentials_file": (None, None, os.devnull, None),
}

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = (
    *("RequestTimeout", "SlowDown", "OperationAborted", "ConditionalRequestConflict"),
    *("IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"),  # damaged on the way
    "416",  # an empty object's answer to a range, cut off before it says so
    "NoSuchUpload",  # as when the answer to completing it was lost, and the request repeated
)
_STALE_KEY_CODES = (
    *("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"),
    *("InvalidAccessKeyId", "SignatureDoesNotMatch"),
    *("400", "403"),  # the answer to a HEAD has no body, so its status stands for its code
)
_CONNECTION_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    RetriesExceededError,
    S3DownloadFailedError,  # the object was written again between two of its ranges
)


@dataclass(frozen=True)
class _Location:
    bucket: str
    root: str  # empty, or a prefix with its slash
    endpoint: str | None  # None leaves it to the AWS settings
    region: str | None
    keys: tuple[str, str] | None = field(repr=False)


class BucketBackend:
    def __init__(self, url: str) -> None:
        self.name = redact(url)
        try:
            self._location = _parse_url(url)
        except ValueError:
            raise ConfigError(
                f"store.blob_url: {self.name} is not one of {_FORMS} or a folder. "
                "Percent-encode any / @ ? or # in the secret."
            ) from None
        self._connection: tuple[BaseClient, Credentials] | None = None

    def prepare(self) -> None:
        def create(client: BaseClient) -> None:
            region = client.meta.region_name
            where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
            try:
                client.create_bucket(
                    Bucket=self._location.bucket, **({} if region == _DEFAULT_REGION else where)
                )
            except exceptions.ClientError as error:
                if _code(error) != "BucketAlreadyOwnedByYou":
                    raise

        if not self._call(self._has_bucket):
            self._call(create)

    def check(self) -> None:
        self._call(self._has_bucket)

    def put(self, key: str, file: Path) -> None:
        def upload(client: BaseClient) -> None:
            with create_transfer_manager(client, _TRANSFERS) as transfers:
                transfers.upload(
                    str(file), self._location.bucket, self._location.root + key
                ).result()

        self._call(upload)
        # Joining the parts is answered with 200 before it is done, whatever comes of it.
        size = file.stat().st_size
        if size >= _PART_BYTES and self._size(key) != size:
            raise self._unusable(f"it accepted {key}, but does not hold it.", UnreachableError)

    def get(self, key: str, file: Path) -> None:
        def download(client: BaseClient) -> None:
            try:
                with create_transfer_manager(client, _TRANSFERS) as transfers:
                    transfers.download(
                        self._location.bucket, self._location.root + key, str(file)
                    ).result()
            except exceptions.ClientError as error:
                if _code(error) in ("NoSuchKey", "404"):
                    raise FileNotFoundError(key) from None
                raise

        self._call(download)

    def has(self, key: str) -> bool:
        return self._size(key) is not None

    def names(self, prefix: str) -> set[str]:
        return set(self.sizes(prefix))

    def sizes(self, prefix: str) -> dict[str, int]:
        folder = f"{self._location.root}{prefix}/"

        def listing(client: BaseClient) -> dict[str, int]:
            lister = client.get_paginator("list_objects_v2")
            pages = lister.paginate(Bucket=self._location.bucket, Prefix=folder, Delimiter="/")
            entries = (entry for page in pages for entry in page.get("Contents", ()))
            return {entry["Key"].removeprefix(folder): entry["Size"] for entry in entries}

        return self._call(listing)

    def delete(self, key: str) -> None:
        path = self._location.root + key
        self._call(lambda client: client.delete_object(Bucket=self._location.bucket, Key=path))

    def _has_bucket(self, client: BaseClient) -> bool:
        """A listing says why it is refused, and is allowed to keys that reach only the prefix."""
        try:
            client.list_objects_v2(
                Bucket=self._location.bucket, Prefix=self._location.root, MaxKeys=1
            )
        except exceptions.ClientError as error:
            if _code(error) not in ("NoSuchBucket", "404"):
                raise
            return False
        return True

    def _size(self, key: str) -> int | None:
        def head(client: BaseClient) -> int | None:
            try:
                found = client.head_object(
                    Bucket=self._location.bucket, Key=self._location.root + key
                )
            except exceptions.ClientError as error:
                if _code(error) not in ("NoSuchKey", "404"):
                    raise
                return None
            return int(found["ContentLength"])

        return self._call(head)

    def _call(self, request: Callable[[BaseClient], T], *, again: bool = True) -> T:
        """Make a request. If its keys are refused, read them anew: they may have been rotated."""
        try:
            return request(self._client())
        except exceptions.ClientError as error:
            code, answer = _code(error), error.response
            keys_may_change = self._location.keys is None
            if keys_may_change and code in (*_STALE_KEY_CODES, "AccessDenied"):
                self._connection = None
                if again:
                    return self._call(request, again=False)
            is_transient = (
                answer["ResponseMetadata"].get("HTTPStatusCode") in _TRANSIENT_STATUSES
                or code in _TRANSIENT_CODES
                or (keys_may_change and code in _STALE_KEY_CODES)
            )
            cause = f"{code}: {answer.get('Error', {}).get('Message', '')}"
            raise self._unusable(cause, UnreachableError if is_transient else StoreError) from None
        except _CONNECTION_ERRORS as error:
            raise self._unusable(_cause(error), UnreachableError) from None
        except exceptions.BotoCoreError as error:
            raise self._unusable(_in_one_line(error)) from None

    def _client(self) -> BaseClient:
        try:
            client, keys = self._connection = self._connection or _connect(self._location)
            # Here, so that a missing token file is never taken for a missing blob.
            keys.get_frozen_credentials()
        except exceptions.NoCredentialsError:
            cause = (
                "there are no keys. Put them in the URL, in $AWS_ACCESS_KEY_ID and "
                "$AWS_SECRET_ACCESS_KEY or in ~/.aws/credentials, or give this machine a role."
            )
            raise self._unusable(cause, UnreachableError) from None
        except (
            exceptions.BotoCoreError,
            exceptions.ClientError,
            OSError,
            RuntimeError,  # keys that had expired when they were renewed
            ValueError,
        ) as error:
            self._connection = None  # and whatever gives out the keys may be back next time
            raise self._unusable(_in_one_line(error), UnreachableError) from None
        return client

    def _unusable(self, cause: str, kind: type[StoreError] = StoreError) -> StoreError:
        return kind(f"Cannot use the blob store {self.name}: {cause}")


def _code(error: exceptions.ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _in_one_line(error: Exception) -> str:
    return " ".join(str(error).splitlines()[:2])


def _cause(error: Exception) -> str:
    """boto3's own message says that a connection failed, but not why."""
    return first_line(getattr(error, "last_exception", None) or error.__context__ or error)


def _parse_url(url: str) -> _Location:
    parts = urlsplit(url)
    options = {key: values[-1] for key, values in parse_qs(parts.query).items()}
    secure = options.pop("secure", "false" if parts.hostname in _LOOPBACK else "true").lower()
    region = options.pop("region", None)
    if parts.scheme not in ("minio", "s3") or options or secure not in ("true", "false"):
        raise ValueError(url)
    host, path, endpoint = parts.netloc.rpartition("@")[2], parts.path, None
    if not parts.port and not parts.username and parts.scheme == "s3":
        path = f"{host}{path}"
    elif host:
        endpoint = f"{'https' if secure == 'true' else 'http'}://{host}"
    bucket, _, root = path.strip("/").partition("/")
    if not host or not bucket or "@" in path:
        raise ValueError(url)
    keys = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return _Location(bucket, f"{root}/" if root else "", endpoint, region, keys)


def _connect(location: _Location) -> tuple[BaseClient, Credentials]:
    """A URL with keys says everything, so this machine's AWS profile has no part in it."""
    settings = botocore.session.Session(_WITHOUT_AWS_FILES if location.keys else None)
    region = location.region
    if location.keys:
        settings.set_credentials(*location.keys)
    else:  # of the AWS libraries, boto3 alone does not read AWS_REGION
        region = region or os.environ.get("AWS_REGION") or settings.get_config_variable("region")
    session = boto3.Session(botocore_session=settings, region_name=region or _DEFAULT_REGION)
    is_aws = (
        location.endpoint == "https://s3.amazonaws.com"
    )  # which stands for every region's endpoint
    config = Config(
        connect_timeout=5,
        read_timeout=120,
        retries={"mode": "standard", "total_max_attempts": 6},
        proxies={},
        ignore_configured_endpoint_urls=is_aws or None,
        # Alibaba's OSS takes the bucket only as part of the host name.
        s3={"addressing_style": "virtual"} if "aliyuncs.com" in (location.endpoint or "") else None,
        # Many stores refuse S3's newer checksums. Each body's SHA-256 is signed instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    client = session.client(
        "s3",
        endpoint_url=None if is_aws else location.endpoint,
        config=config,
        verify=settings.get_config_variable("ca_bundle") or ssl.get_default_verify_paths().cafile,
    )
    if (keys := session.get_credentials()) is None:
        raise exceptions.NoCredentialsError
    return client, keys
