import hashlib

import pytest

from rollbook_core.errors import ConfigError, StoreError
from rollbook_storage.blobs import Blobs, open_backend
from tests.support.servers import free_port


def test_blobs_are_named_by_content_and_stored_once(store, tmp_path):
    blobs = store.ensure_run("run").blobs
    (tmp_path / "in" / "deep").mkdir(parents=True)
    for name, content in {"a": b"same", "deep/b": b"same", "c": b""}.items():
        (tmp_path / "in" / name).write_bytes(content)

    manifest = blobs.put_folder(tmp_path / "in")
    blobs.get_folder(manifest, tmp_path / "out")

    assert manifest["a"] == manifest["deep/b"] == hashlib.sha256(b"same").hexdigest()
    assert len(blobs.digests()) == 2
    assert (tmp_path / "out" / "deep" / "b").read_bytes() == b"same"


def test_a_missing_or_corrupt_blob_is_named(store, tmp_path):
    blobs, digest = Blobs(store.backend, "prefix"), hashlib.sha256(b"right").hexdigest()
    with pytest.raises(StoreError, match=r"\(model\.bin\).* is missing"):
        blobs.get_folder({"model.bin": digest}, tmp_path / "first")
    (tmp_path / "wrong").write_bytes(b"wrong")
    store.backend.put(f"prefix/{digest}", tmp_path / "wrong")
    with pytest.raises(StoreError, match="is corrupt"):
        blobs.get_folder({"model.bin": digest}, tmp_path / "second")
    with pytest.raises(StoreError, match="outside its folder"):
        blobs.get_folder({"../model.bin": digest}, tmp_path / "third")


def test_a_bucket_that_cannot_be_used_is_named_without_its_secret(new_server_store):
    address = new_server_store().blob_url.rpartition("@")[2]
    for place, cause in (
        (address, "Signature|AccessDenied"),
        (f"127.0.0.1:{free_port()}/bucket", "refused"),
    ):
        with pytest.raises(StoreError, match=cause) as caught:
            open_backend(f"minio://rollbook:hunter2@{place}").prepare()
        assert "hunter2" not in str(caught.value)


def test_an_s3_url_takes_its_endpoint_and_keys_from_the_environment(
    new_server_store, monkeypatch, tmp_path
):
    keys, _, place = new_server_store().blob_url.removeprefix("minio://").partition("@")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys.split(":")[0])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys.split(":")[1])
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{place.split('/')[0]}")
    backend = open_backend(f"s3://{place.split('/')[1]}/team/runs")
    backend.prepare()
    (tmp_path / "file").write_text("content")
    backend.put("a/b", tmp_path / "file")
    assert open_backend(f"minio://{keys}@{place}").names("team/runs/a") == {"b"}


@pytest.mark.parametrize(
    "url",
    ["ftp://localhost/b", "minio://k:s@localhost:9000", "minio://k:s@localhost/b?secur=false"],
)
def test_a_malformed_blob_url_is_refused(url):
    with pytest.raises(ConfigError, match=r"store\.blob_url"):
        open_backend(url)
