from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollbook_learner.settings import LearnerSettings
from rollbook_storage.weights import keeping, versions
from rollbook_storage.weights.keeping import Retention, thin

GB = 10**9


@settings(max_examples=25, deadline=None)
@given(
    room=st.integers(1, 20),
    intervals=st.lists(st.integers(1, 10), min_size=1, max_size=5),
    saves=st.integers(1, 400),
)
@example(room=1, intervals=[10], saves=3000)
@example(room=8, intervals=[10], saves=3000)
def test_the_history_is_spread_over_the_run_however_long_it_gets(room, intervals, saves):
    kept, step = [], 0
    for count in range(saves):
        step += intervals[count % len(intervals)]
        newest = [*kept[-1:], step]
        history = thin([*kept, step], newest, lambda steps: len(steps) <= room)
        kept = history + newest
        assert len(history) == min(room, max(0, count - 1))
        widest = max(after - before for before, after in pairwise([0, *kept]))
        assert widest <= max(*intervals, 2 * step / (room + 0.5))
    assert saves < 100 or history[-1] > step / 3


def train(played, steps, retention):
    for _ in range(steps):
        played.step(checkpoint=True)
        played.learner.clean_up(retention)
    return played.query("SELECT step, reason, bytes FROM kept_steps ORDER BY step")


def test_the_history_stays_within_its_bytes_and_a_shared_file_counts_once(play, monkeypatch):
    played = play()
    upload, chain = played.upload, {}

    def chained(content):
        """Each version is a patch to one large file, and each checkpoint holds that file too."""
        chain.update(chain or {"whole": upload("w" * 10_000)["file"]})
        return chain | {content.split()[0]: upload(content.ljust(100))["file"]}

    monkeypatch.setattr(played, "upload", chained)
    kept = train(played, 12, Retention(2, history_bytes=3 * 200 + 199))

    assert [reason for _, reason, _ in kept] == ["start", *["history"] * 3, *["newest"] * 2]
    assert [size for _, _, size in kept] == [0, 200, 200, 200, 200, 10_200]
    assert sum(played.run.blobs.sizes().values()) == 11_000
    assert versions.kept_steps(played.run) == [step for step, _, _ in kept]
    for step, _, _ in kept[1:]:
        version = versions.stored_version(played.run, step)
        played.run.blobs.require(version.files | version.checkpoint)


@pytest.mark.parametrize("store", ["embedded"], indirect=True)
@pytest.mark.parametrize(("budget", "older"), [(10 * GB, []), (100 * GB, [2])])
def test_large_checkpoints_get_only_the_history_that_the_budget_holds(
    play, monkeypatch, budget, older
):
    played = play()
    blobs = played.run.blobs
    monkeypatch.setattr(blobs, "sizes", lambda: dict.fromkeys(blobs.digests(), 50 * GB))
    monkeypatch.setattr(keeping, "best_versions", lambda db, run: {2})

    kept = train(played, 6, Retention(2, budget))

    assert kept[1:-2] == [(step, "best", 100 * GB) for step in older]
    assert kept[-2:] == [(5, "newest", 100 * GB), (6, "newest", 100 * GB)]
    blobs.require(versions.stored_version(played.run, 2).files)
    assert len(blobs.digests()) == 5 + len(older)


def test_a_limit_that_the_config_sets_is_still_a_cap_on_the_disk():
    assert LearnerSettings().history_bytes == 10 << 30
    assert LearnerSettings(save_total_limit=2).history_bytes == 0
    assert LearnerSettings(save_total_limit=2, save_history_gib=1).history_bytes == 1 << 30


def test_only_small_weights_get_extra_checkpoints():
    def extra(weight_bytes, history_bytes=10 << 30):
        wants = Retention(2, history_bytes).wants_extra_checkpoint
        return [s for s in range(1, 100) if wants(s, weight_bytes, is_evaluated=s == 77)]

    assert extra(20 << 20) == [2, 4, 6, 8, *range(10, 51, 5), 77]
    assert extra(16 * GB) == extra(20 << 20, history_bytes=0) == []
