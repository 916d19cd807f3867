"""Rolling back to a checkpoint loses no task and trains none twice."""

TRAINED_KEYS = """SELECT t.key FROM trajectories j JOIN tasks t USING (task_id)
                  WHERE j.trained_count > 0 GROUP BY j.group_id, t.key"""


def test_after_a_rollback_each_task_is_trained_once_and_no_version_number_is_reused(play):
    played = play(2, 1, 10)
    for step in range(1, 9):
        played.step(checkpoint=step == 5)
    in_flight = played.claim()

    played.restart_learner()

    assert (played.version.number, played.version.step) == (5, 5)
    assert played.query("SELECT max(step) FROM steps") == [(5,)]
    assert played.query("SELECT max(trained_step) FROM trajectories") == [(5,)]
    assert played.submit(in_flight, version=8) == set()
    assert played.sampler.claim(8, 100, 2) == []
    for _ in range(5):
        played.step()
    assert played.query("SELECT step, policy_version FROM steps WHERE step > 4 ORDER BY 1") == [
        (5, 5), (6, 9), (7, 10), (8, 11), (9, 12), (10, 13),
    ]  # fmt: skip
    assert sorted(int(key) for (key,) in played.query(TRAINED_KEYS)) == list(range(20))
    assert played.query("SELECT max(max_staleness) FROM steps") == [(1,)]
    assert played.query(
        "SELECT DISTINCT status, reason FROM trajectories WHERE policy_version IN (6, 7, 8)"
    ) == [("abandoned", "rolled_back")]


def test_a_rollback_restores_replay_counts_and_undoes_skipped_steps(play):
    played = play(1, 2, 100, 2, 1)
    played.step(checkpoint=True)
    played.step()
    played.step(skip_reason="non_finite_gradient")
    played.restart_learner()
    assert played.query(
        "SELECT DISTINCT status, trained_count, trained_step FROM trajectories "
        "WHERE policy_version <= 1 ORDER BY 1"
    ) == [("scored", 0, None), ("trained", 1, 1)]
    assert [[group.position for group in played.step()] for _ in range(3)] == [[0], [1], [1]]
