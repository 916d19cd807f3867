"""One driver at a time, pausing, and the end of a run."""

import pytest

from rollbook_core.errors import ConflictError, RunError
from rollbook_storage.runs import lifecycle
from rollbook_storage.runs.lifecycle import Lifecycle

STATES = "SELECT status, reason, count(*) FROM trajectories GROUP BY 1, 2 ORDER BY 1, 2"


def test_a_second_driver_is_refused_while_the_first_beats_and_admitted_after(play, store):
    store.settings = store.settings.model_copy(update={"lease_seconds": 4})
    played = play()
    second = Lifecycle(played.new_session("driver"))
    with pytest.raises(RunError, match="already running"):
        second.become_driver()

    played.expire(played.lifecycle.session)
    assert played.query("SELECT status FROM runs") == [("interrupted",)]
    second.become_driver()
    played.lifecycle.set_status("failed")
    assert played.query("SELECT status FROM runs") == [("running",)]


def test_a_paused_run_hands_out_nothing_and_is_interrupted_without_its_driver(play):
    played = play()
    assert lifecycle.pause(played.run) == lifecycle.pause(played.run) == "paused"
    assert played.claim() == []
    assert played.query("SELECT status FROM runs") == [("paused",)]
    played.expire(played.lifecycle.session)
    assert played.query("SELECT status FROM runs") == [("interrupted",)]
    lifecycle.resume(played.run)
    assert played.claim()
    assert lifecycle.stop(played.run, "enough") == "stopping"
    with pytest.raises(ConflictError, match="is stopping, not paused"):
        lifecycle.resume(played.run)


def test_when_a_run_finishes_everything_has_an_end_and_a_reason(play):
    played = play(1, 2, tasks=5)
    played.sampler.skip(played.claim(1)[0].lease, "prompt_too_long")
    played.step()
    played.lifecycle.close_unused_groups()
    played.lifecycle.set_status("finished")
    assert played.query(STATES) == [("abandoned", "run_finished", 4), ("trained", None, 2)]
    assert played.query("SELECT status, reason FROM tasks ORDER BY task_id") == [
        ("skipped", "prompt_too_long"),
        ("completed", None),
        *[("completed", "run_finished")] * 2,
        ("unused", "run_finished"),
    ]
