"""Each kind of violation, planted in a sound run, is found by the check that is about it."""

from contextlib import nullcontext

import msgpack
import pytest
import sqlalchemy as sa

from rollbook_core.errors import StoreError
from rollbook_storage import trajectory_format
from rollbook_storage.db.schema import metadata, payloads
from rollbook_storage.queries.audit import audit
from rollbook_storage.runs import retention
from rollbook_storage.weights.versions import stored_version
from tests.support.long_run import long_run
from tests.support.records import trajectory

TRAINED = "(SELECT min(id) FROM rb_groups WHERE trained_step = 4)"
ITS_FIRST = f"(SELECT min(id) FROM rb_trajectories WHERE group_id = {TRAINED})"
LAST_STEP = "(SELECT max(id) FROM rb_steps)"
PLANTED = [
    ("history", "UPDATE rb_versions SET abandoned = TRUE WHERE version = 1"),
    ("history", "UPDATE rb_steps SET step = 9 WHERE version = 2"),
    ("committed", f"UPDATE rb_groups SET trained_count = 0 WHERE id = {TRAINED}"),
    ("committed", "UPDATE rb_groups SET trained_count = 1 WHERE status = 'ready'"),
    ("uses", f"INSERT INTO rb_uses VALUES ({LAST_STEP}, 1)"),
    ("uses", f"UPDATE rb_groups SET task_id = 1 WHERE id = {TRAINED}"),
    ("staleness", f"UPDATE rb_trajectories SET policy_version = 0 WHERE id = {ITS_FIRST}"),
    ("staleness", f"UPDATE rb_trajectories SET policy_version = 3 WHERE id = {ITS_FIRST}"),
    ("nothing_lost", "UPDATE rb_tasks SET epoch = 1 WHERE key = '49'"),
    ("nothing_lost", "UPDATE rb_groups SET reason = 'rolled_back' WHERE status = 'ready'"),
    ("nothing_lost", "UPDATE rb_trajectories SET group_id = 2 WHERE group_id = 1"),
    ("reasons", "UPDATE rb_groups SET status = 'dropped' WHERE status = 'ready'"),
    ("reasons", "UPDATE rb_runs SET status = 'finished'"),
    ("leases", "UPDATE rb_groups SET status = 'scoring' WHERE status = 'ready'"),
    ("leases", f"UPDATE rb_trajectories SET seed = 7 WHERE group_id = {TRAINED}"),
    (
        "failures",
        f"UPDATE rb_trajectories SET (reward, advantage) = (NULL, NULL) WHERE id = {ITS_FIRST}",
    ),
    ("failures", "UPDATE rb_scores SET error = 'timed out', value = NULL WHERE trajectory_id = 1"),
    ("failures", "UPDATE rb_scores SET error = 'timed out', value = 0 WHERE trajectory_id = 1"),
    ("agreement", "UPDATE rb_versions SET gap = 0.5 WHERE version = 2"),
    ("versions", "UPDATE rb_versions SET files = NULL WHERE version = 2"),
    ("tokens", "DELETE FROM rb_payloads WHERE trajectory_id = 1"),
    ("tokens", "UPDATE rb_trajectories SET completion_tokens = 3 WHERE id = 1"),
    ("tokens", payloads.update().values(data=b"\x85junk")),
    (
        "tokens",
        payloads.update().values(data=trajectory_format.encode(trajectory(logprobs=[0.5, -1]))),
    ),
]


def failed(run):
    return {finding.check for finding in audit(run) if finding.violations}


@pytest.fixture
def sound(play):
    """Four steps, of which the third was lost once, and more groups that are ready."""
    played = play(2, 1)
    played.lifecycle.record_config({"learner": {"max_logprob_gap": 1e-3}}, {})
    for step in (1, 2, 3):
        played.step(checkpoint=step == 2)
    played.restart_learner()
    for _ in (3, 4):
        played.step()
    played.fill()
    assert failed(played.run) == set()
    return played.run


def test_every_planted_violation_is_found(sound, monkeypatch):
    for check, change in PLANTED:
        with sound.write() as db, monkeypatch.context() as patch:
            undo = db.begin_nested()
            assert db.execute(sa.text(change) if isinstance(change, str) else change).rowcount
            patch.setattr(sound.store.database, "read", lambda db=db: nullcontext(db))
            assert check in failed(sound), change
            undo.rollback()
    assert {check for check, _ in PLANTED} | {"blobs"} == {each.check for each in audit(sound)}


def test_what_was_pruned_on_purpose_is_not_missed(sound):
    for part in retention.PARTS:
        retention.delete(sound, part)
    assert not sound.blobs.digests()
    assert failed(sound) == set()


def test_a_missing_or_corrupt_blob_is_found(sound, tmp_path):
    kept = stored_version(sound, 2)
    sound.blobs.delete({kept.files["file"]})
    (tmp_path / "junk").write_text("junk")
    key = f"{sound.row().blob_prefix}/weights/{kept.checkpoint['file']}"
    sound.store.backend.put(key, tmp_path / "junk")
    [finding] = [each for each in audit(sound) if each.violations]
    assert finding.check == "blobs"
    assert ["is missing" in finding.examples[0], "is corrupt" in finding.examples[1]] == [True] * 2


def test_a_trajectory_of_a_newer_format_is_a_finding_and_is_not_handed_to_workers(play):
    played = play(1, 0)
    played.submit(played.claim())
    newer = msgpack.unpackb(trajectory_format.encode(trajectory())) | {"format": 2}
    with played.run.write() as db:
        db.execute(payloads.update().filter_by(trajectory_id=2).values(data=msgpack.packb(newer)))

    [finding] = [each for each in audit(played.run) if each.violations]

    assert (finding.check, finding.violations) == ("tokens", 1)
    assert finding.examples[0].startswith("trajectory 2: ")
    assert "newer Rollbook (format 2" in finding.examples[0]
    with pytest.raises(StoreError, match="newer Rollbook"):
        played.rewarder.claim(1)


def work_of_each_check(run):
    """Count SQLite's instructions, or the rows that Postgres's plans handle."""
    counts, work = {}, [0]

    def handled(node):
        rows = node["Actual Rows"] + sum(n for key, n in node.items() if "Rows Removed" in key)
        return (rows + 1) * node["Actual Loops"] + sum(map(handled, node.get("Plans", ())))

    def count(connection, cursor, statement, values, *_):
        if run.store.database.is_embedded:
            cursor.connection.set_progress_handler(lambda: work.append(1), 20)
        elif not statement.startswith(("BEGIN", "SET", "ANALYZE")):
            [([plan],)] = cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", values)
            work.append(handled(plan["Plan"]))

    sa.event.listen(run.store.database._engine, "before_cursor_execute", count)
    for finding in audit(run):
        assert not finding.violations
        counts[finding.check], work[:] = sum(work), []
    sa.event.remove(run.store.database._engine, "before_cursor_execute", count)
    return counts


def run_with_statistics(store, steps, name, gathered):
    """Store a run as if autovacuum had come by before it, or while its rows were not committed."""

    def analyze():
        with store.database.write() as db:
            db.exec_driver_sql("ANALYZE")

    def before_the_commit(connection, cursor, statement, *_):
        if gathered == "meanwhile" and statement.startswith("UPDATE rb_tasks SET epoch"):
            analyze()

    if gathered == "before":
        analyze()
    sa.event.listen(store.database._engine, "before_cursor_execute", before_the_commit)
    run = long_run(store, steps, name)
    sa.event.remove(store.database._engine, "before_cursor_execute", before_the_commit)
    return run


@pytest.mark.parametrize("gathered", ["never", "before", "meanwhile"])
def test_the_work_of_an_audit_grows_no_faster_than_the_run(fresh_store, monkeypatch, gathered):
    store = fresh_store
    if not store.database.is_embedded:
        with store.database.write() as db:
            for name in metadata.tables:
                db.exec_driver_sql(f"ALTER TABLE {name} SET (autovacuum_enabled = false)")
    elif gathered != "never":
        pytest.skip("SQLite gathers no statistics by itself")
    monkeypatch.setattr("rollbook_storage.queries.audit._GROUPS_PER_PAGE", 50)

    short = work_of_each_check(run_with_statistics(store, 40, "short", gathered))
    for name in ("long", "newer"):
        long = work_of_each_check(run_with_statistics(store, 200, name, gathered))
        assert {check: long[check] / n for check, n in short.items() if long[check] > 10 * n} == {}
        if store.database.is_embedded:
            break
