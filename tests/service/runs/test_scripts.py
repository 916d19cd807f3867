"""A user's script that calls `rollbook.train`, on a real, local Ray cluster."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

pytestmark = pytest.mark.cluster

SCRIPT = """
import rollbook

print("started", file=open("starts.txt", "a"), flush=True)
PAY = 1

def pay(completion):
    return PAY + len(completion) / 100

PAY = 5
rollbook.train("toy.yaml", ["rewards=[script.py:pay]", "learner.max_steps=1"])
"""
MOST_PROCESSES = 40


def test_a_script_with_no_main_guard_that_names_its_own_reward_runs_once(on_ray):
    (on_ray.folder / "script.py").write_text(SCRIPT)
    process = psutil.Popen([sys.executable, "script.py"], start_new_session=True)
    deadline = time.monotonic() + 300
    try:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                assert len(process.children(recursive=True)) <= MOST_PROCESSES
            assert time.monotonic() < deadline
            time.sleep(0.2)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert process.returncode == 0
    assert (on_ray.folder / "starts.txt").read_text() == "started\n"
    assert 5 <= on_ray.value("SELECT min(reward) FROM trajectories") < 6
