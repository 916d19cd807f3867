import pytest

from rollbook_storage.db.schema import metrics, steps, versions
from rollbook_storage.queries.pace import recent_pace


@pytest.mark.parametrize(
    ("seconds", "paused", "expected"),
    [
        ([2, 37, 2, 62], {2: 35, 4: 60}, 2),
        ([2, 2, 37, 2], {}, 2),  # a restart, or a pause that an earlier release did not record
        ([1, 1, 10, 1, 1, 10], {}, 4),  # bursts
    ],
)
def test_pauses_and_one_delay_do_not_set_the_pace(store, seconds, paused, expected):
    run = store.ensure_run("run")
    assert recent_pace(run) is None
    with run.write() as db:
        for step, took in enumerate(seconds, 1):
            key = {"run_id": run.id, "step": step, "version": step}
            db.execute(versions.insert().values(key))
            facts = {"id": step, "seconds": took, "trained_tokens": 8, "max_staleness": 0}
            db.execute(steps.insert().values(key | facts))
        for step, value in paused.items():
            db.execute(metrics.insert().values(step_id=step, name="seconds/paused", value=value))
    pace = recent_pace(run)
    assert (pace.seconds_left(90, 100), pace.tokens_per_second) == (10 * expected, 8 / expected)
