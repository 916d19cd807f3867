"""The servers of a fault run: Postgres with a standby, and MinIO behind a proxy that fails."""

import os
from contextlib import ExitStack
from unittest import mock
from urllib.parse import urlsplit

import boto3

from rollbook_storage.settings import StoreSettings
from tests.support import servers
from tests.support.failing_s3 import FailingS3

# Python runs this at its start, so that workers upload even a tiny model as a large one is.
_ALWAYS_IN_PARTS = """
import sys

if any("default_worker.py" in word or "forkserver" in word for word in sys.orig_argv):
    from rollbook_storage.blobs import bucket

    bucket._PART_BYTES = bucket._TRANSFERS.multipart_threshold = 1 << 14
"""


class FailingServers:
    """Enter it before starting Ray, whose nodes need the environment that it sets."""

    def __init__(self, folder):
        self._folder, self._key = folder / "servers", None

    def __enter__(self):
        with ExitStack() as stack:
            self.postgres = stack.enter_context(servers.replicated_postgres())
            new_bucket = stack.enter_context(servers.minio())
            self.minio, direct = new_bucket.server, new_bucket()
            self.s3, self._root = stack.enter_context(FailingS3(direct)), urlsplit(direct)
            # The run's settings, and those that go round the proxy.
            self.store = StoreSettings(
                database_url=self.postgres(), blob_url=f"s3:/{self._root.path}"
            )
            self.direct = self.store.model_copy(update={"blob_url": direct})
            self._folder.mkdir()
            (self._folder / "sitecustomize.py").write_text(_ALWAYS_IN_PARTS)
            stack.enter_context(mock.patch.dict(os.environ, self._environment(), clear=True))
            self.rotate_keys()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def rotate_keys(self, refusal="expired_token", meanwhile=lambda: None):
        """Revoke the keys, and then put new ones, which MinIO gives out, into their file."""
        self.s3.revoked[self._key] = refusal
        meanwhile()
        root = boto3.Session(self._root.username, self._root.password, region_name="us-east-1")
        sts = root.client("sts", endpoint_url=f"http://{self.s3.upstream}")
        role = {"RoleArn": "arn:aws:iam::123456789012:role/trainer", "RoleSessionName": "faults"}
        keys = sts.assume_role(**role, DurationSeconds=12 * 3600)["Credentials"]
        self._key = keys["AccessKeyId"]
        (self._folder / "credentials").write_text(
            f"[default]\naws_access_key_id = {self._key}\n"
            f"aws_secret_access_key = {keys['SecretAccessKey']}\n"
            f"aws_session_token = {keys['SessionToken']}\n"
        )

    def _environment(self):
        kept = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        paths = filter(None, [str(self._folder), os.environ.get("PYTHONPATH")])
        return kept | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.s3.endpoint,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": str(self._folder / "credentials"),
            "PYTHONPATH": os.pathsep.join(paths),
        }
