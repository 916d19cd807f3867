"""A real MinIO behind a proxy that fails as S3 does, and keys from wherever AWS gives them out."""

import json
import os
import secrets
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
from boto3.s3.transfer import TransferConfig
from botocore.retries.standard import ExponentialBackoff

from rollbook_core.errors import BadBlobError, StoreError, UnreachableError
from rollbook_storage.blobs import Blobs, bucket, open_backend
from tests.support.failing_s3 import FailingS3

PART = 5 << 20  # the least that S3 allows
LONG = 8  # failures in a row: more than boto3 sits out
FAR_OFF = "2999-01-01T00:00:00Z"


@pytest.fixture(scope="module")
def bucket_url(new_server_store):
    url = new_server_store().blob_url
    open_backend(url).prepare()
    return url


@pytest.fixture
def s3(bucket_url, monkeypatch):
    monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda *_: 0)
    monkeypatch.setattr(bucket, "_PART_BYTES", PART)
    monkeypatch.setattr(bucket, "_TRANSFERS", TransferConfig(PART, 2, PART))
    url = f"{bucket_url}/{secrets.token_hex(6)}"
    with FailingS3(url) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        parts = urlsplit(url)
        proxy.key, proxy.secret, proxy.bare = parts.username, parts.password, f"s3:/{parts.path}"
        yield proxy


@pytest.fixture
def weights(tmp_path):
    (folder := tmp_path / "weights").mkdir()
    for name, size in {"empty": 0, "small": 100, "large": PART + 100}.items():
        (folder / name).write_bytes(os.urandom(size))
    return folder


def retrying(url):
    return Blobs(open_backend(url), "run", lambda: 60)


@pytest.mark.parametrize(
    ("fault", "operations"),
    [
        ("slow_down", "start list"),
        ("internal_error", "complete get"),
        ("too_many_requests", "part head"),
        ("request_timeout", "part put"),
        ("error_in_200", "complete"),
        ("lost_answer", "complete delete"),
        ("cut_short", "get list"),
    ],
)
def test_a_run_retries_transient_errors(s3, weights, tmp_path, fault, operations):
    blobs = retrying(s3.url)
    for operation in operations.split():
        s3.fail(fault, operation, times=LONG)
    manifest = blobs.put_folder(weights)
    blobs.get_folder(manifest, tmp_path / "out")
    blobs.delete({manifest["small"]})

    assert blobs.digests() == {manifest["large"], manifest["empty"]}
    assert (tmp_path / "out" / "large").read_bytes() == (weights / "large").read_bytes()
    assert s3.answered[fault] == LONG * len(operations.split())


@pytest.mark.parametrize("fault", ["error_in_200", "empty_200"])
def test_an_upload_that_is_answered_with_200_but_not_stored_fails(s3, weights, fault):
    backend = open_backend(s3.url)
    s3.fail(fault, "complete", times=LONG)
    with pytest.raises(UnreachableError):
        backend.put("run/large", weights / "large")
    assert not backend.has("run/large")


def test_a_refusal_that_retrying_cannot_mend_is_reported_at_once(s3):
    for fault in ("access_denied", "unknown_key"):
        s3.revoked[s3.key] = fault
        with pytest.raises(StoreError, match=r"AccessDenied|InvalidAccessKeyId"):
            retrying(s3.url).digests()
        assert s3.answered[fault] == 1


@pytest.mark.parametrize("fault", ["expired_token", "unknown_key", "access_denied"])
def test_keys_that_were_rotated_in_their_file_are_read_again(s3, tmp_path, monkeypatch, fault):
    def write(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={s3.secret}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    blobs, s3.revoked["old"] = Blobs(open_backend(s3.bare), "run"), fault
    write("old")
    blobs._backend._client()  # which reads them
    write(s3.key)
    assert blobs.digests() == set()
    assert [key for key, _ in s3.signers][-2:] == ["old", s3.key]


def test_a_run_waits_for_a_credential_process_to_give_new_keys(s3, tmp_path, monkeypatch):
    """It gives expired keys twice, then fails, and then gives good ones."""
    keys = {"Version": 1, "SecretAccessKey": s3.secret}
    old, new = (json.dumps(keys | {"AccessKeyId": key}) for key in ("old", s3.key))
    (tmp_path / "answers").write_text("\n".join([old, old, "not ready", new]))
    (tmp_path / "next.py").write_text(
        "import pathlib\n"
        "file = pathlib.Path(__file__).with_name('answers')\n"
        "first, _, rest = file.read_text().partition('\\n')\n"
        "print(first), file.write_text(rest)\n"
    )
    command = f"{sys.executable} -S {tmp_path / 'next.py'}"
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    s3.revoked["old"] = "expired_token"
    blobs = retrying(s3.bare)
    assert blobs.get(blobs.put(b"picture")) == b"picture"
    assert s3.answered["expired_token"] >= 2


@pytest.fixture
def issuer(s3):
    """The address of a stand-in for both the instance metadata service and STS."""
    keys = {"AccessKeyId": s3.key, "SecretAccessKey": s3.secret, "Expiration": FAR_OFF}

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.answer("session")

        def do_GET(self):
            wants_keys = self.path.endswith("/trainer")
            self.answer(json.dumps(keys | {"Token": ""}) if wants_keys else "trainer")

        def do_POST(self):
            form = self.rfile.read(int(self.headers["Content-Length"]))
            assert b"WebIdentityToken=the-pod" in form
            fields = "".join(f"<{k}>{v}</{k}>" for k, v in (keys | {"SessionToken": ""}).items())
            result = "AssumeRoleWithWebIdentityResult"
            self.answer(f"<R><{result}><Credentials>{fields}</Credentials></{result}></R>")

        def answer(self, text):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(text.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_instance_role_gives_the_keys(s3, issuer, monkeypatch):
    with pytest.raises(StoreError, match="there are no keys"):
        open_backend(s3.bare).check()
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", issuer)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    assert open_backend(s3.bare).names("run") == set()


def test_web_identity_gives_the_keys(s3, issuer, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", issuer)
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/trainer")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    blobs = Blobs(open_backend(s3.bare), "run")
    with pytest.raises(UnreachableError, match="token"):  # and not a missing blob
        blobs.get("0" * 64)
    (tmp_path / "token").write_text("the-pod")
    with pytest.raises(BadBlobError, match="is missing"):
        blobs.get("0" * 64)


def test_the_region_is_the_urls_or_else_the_environments(s3, monkeypatch):
    def region(url):
        open_backend(url).check()
        return s3.signers[-1][1]

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.secret)
    assert region(s3.bare) == "us-east-1"
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    assert region(s3.bare) == "eu-west-1"
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    assert region(s3.bare) == "eu-north-1"
    assert region(f"{s3.bare}?region=ap-south-1") == "ap-south-1"


def test_a_url_with_keys_ignores_the_machines_aws_settings(s3, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of another account")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    assert open_backend(s3.url).names("run") == set()
    assert s3.signers == [(s3.key, "us-east-1")]
