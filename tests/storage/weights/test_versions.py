import pytest

from rollbook_core.errors import LeaseLostError, StoreError
from rollbook_storage.runs.lifecycle import Lifecycle
from rollbook_storage.weights import versions
from rollbook_storage.weights.keeping import Retention


def stored(played):
    rows = played.query("SELECT policy_version, status FROM policy_versions WHERE step > 0")
    return {number: status for number, status in rows if status != "cleaned_up"}


def test_clean_up_keeps_the_newest_version_and_the_last_checkpoints(play):
    played = play()
    for step in range(1, 8):
        played.step(checkpoint=step % 2 == 0)
        played.learner.clean_up(Retention(2))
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
        played.learner.clean_up(Retention(1))

    weights = versions.fetch_weights(played.run, pinned, tmp_path / "weights")

    assert (weights.folder / "file").read_text().startswith("weights")
    played.expire(slow)
    played.learner.clean_up(Retention(1))
    assert stored(played) == {4: "stored"}


def test_only_the_present_driver_cleans_up_and_no_learner_commits_after_it(play):
    played = play()
    for _ in range(3):
        played.step(checkpoint=True)
    played.expire(played.lifecycle.session)
    successor = Lifecycle(played.new_session("driver"))
    successor.become_driver()
    played.restart_learner()

    played.lifecycle.clean_up(Retention(1))
    assert list(stored(played)) == [1, 2, 3]
    successor.clean_up(Retention(1))
    assert stored(played) == {3: "checkpoint"}
    assert len(played.run.blobs.digests()) == 2
    with pytest.raises(LeaseLostError):
        played.learner.add_checkpoint(3, None, 1)


def test_every_version_waits_for_a_sampler_to_check_it(play):
    played = play(1, 2)
    played.fill()
    for _ in range(3):
        played.commit(checked=False)
        played.learner.clean_up(Retention(1))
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
    played.upload("one rank's part")
    with pytest.raises(StoreError, match="went away"):
        played.commit()

    assert versions.wanted_version(played.run) == 0
    assert len(played.run.blobs.digests()) == 1
    played.learner.clean_up(Retention(1))
    assert played.run.blobs.digests() == set()


def test_clean_up_spares_a_checkpoint_that_is_being_exported(play):
    played = play()
    played.step(checkpoint=True)
    with versions.held_version(played.run) as held:
        played.step(checkpoint=True)
        played.learner.clean_up(Retention(1))
        played.run.blobs.require(held.checkpoint)
    played.learner.clean_up(Retention(1))
    assert stored(played) == {2: "checkpoint"}
