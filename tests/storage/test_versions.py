import hashlib

import pytest

from rollbook_core.errors import ConfigError, StoreError
from rollbook_storage.blobs import Blobs, open_backend
from rollbook_storage.weights import versions
from tests.support.servers import free_port


def stored(played):
    rows = played.query("SELECT policy_version, status FROM policy_versions WHERE step > 0")
    return {number: status for number, status in rows if status != "cleaned_up"}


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


def test_clean_up_keeps_the_newest_version_and_the_last_checkpoints(play):
    played = play()
    for step in range(1, 8):
        played.step(checkpoint=step % 2 == 0)
        played.learner.clean_up(keep_checkpoints=2)
    assert stored(played) == {4: "checkpoint", 6: "checkpoint", 7: "stored"}
    assert len(played.run.blobs.digests()) == 5
    with pytest.raises(StoreError, match="It has steps 0, 4, 6, 7"):
        versions.stored_version(played.run, 5)


def test_clean_up_spares_a_version_that_a_slow_sampler_is_loading(play, tmp_path):
    played = play()
    played.step()
    slow = played.new_session("sampler")
    pinned = versions.pin_wanted_version(slow)
    for _ in range(3):
        played.step()
        played.learner.clean_up(1)

    weights = versions.fetch_weights(played.run, pinned, tmp_path / "weights")

    assert (weights.folder / "file").read_text().startswith("weights")
    played.expire(slow)
    played.learner.clean_up(1)
    assert stored(played) == {4: "stored"}


def test_every_version_waits_for_a_sampler_to_check_it(play):
    played = play(1, 2)
    played.fill()
    for _ in range(3):
        played.commit(checked=False)
        played.learner.clean_up(1)
    seen = []
    while played.lifecycle.has_sampling_left():
        seen.append(versions.wanted_version(played.run))
        played.run.blobs.require(versions.stored_version(played.run, seen[-1]).files)
        for gap in (2e-5, 1e-5):
            versions.record_gap(played.run, seen[-1], gap)
    assert seen == [1, 2, 3]
    assert played.query("SELECT logprob_gap FROM steps") == [(2e-5,)] * 3


def test_a_failed_upload_shows_no_version_and_its_remains_are_swept(play, store, monkeypatch):
    played = play()
    played.fill()
    put, calls = store.backend.put, []

    def failing(key, file):
        if calls:
            raise StoreError("the store went away")
        calls.append(put(key, file))

    monkeypatch.setattr(store.backend, "put", failing)
    with pytest.raises(StoreError, match="went away"):
        played.commit(checkpoint=True)

    assert versions.wanted_version(played.run) == 0
    assert len(played.run.blobs.digests()) == 1
    played.learner.clean_up(1)
    assert played.run.blobs.digests() == set()


def test_clean_up_spares_a_checkpoint_that_is_being_exported(play):
    played = play()
    played.step(checkpoint=True)
    with versions.held_version(played.run) as held:
        played.step(checkpoint=True)
        played.learner.clean_up(1)
        played.run.blobs.require(held.checkpoint)
    played.learner.clean_up(1)
    assert stored(played) == {2: "checkpoint"}
