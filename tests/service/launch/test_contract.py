"""What every registered launcher must do. A new one is tested here by being registered."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from rollbook.config import load_config
from rollbook.launch.launcher import CrashError
from rollbook.launch.plan import Plan
from rollbook.launch.registry import LAUNCHERS
from rollbook_core.errors import RunError
from rollbook_storage.store import Store

ROLES = ["learner", "sampler", "rewarder"]


@dataclass(frozen=True)
class ToyPlan(Plan):
    """Its learner finishes, its sampler fails, its rewarder never ends and its teacher reports."""

    def worker(self, role, run, rendezvous=None):
        return ToyWorker(role)


@dataclass
class ToyWorker:
    role: str

    def run(self):
        if self.role == "sampler":
            raise RunError("no good")
        if self.role == "teacher":
            return os.environ.get("OLD_PROXY"), sys.modules["torch"].get_num_threads()
        time.sleep(600 if self.role == "rewarder" else 0)
        return os.getcwd()


def until(launcher, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        launcher.wait(0.1)


@pytest.mark.parametrize("name", list(LAUNCHERS))
def test_it_tells_a_result_an_error_a_frozen_process_and_a_dead_one_apart(
    name, on_ray, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    config = load_config("toy.yaml")
    with Store(config.store, config.run.folder, create=True) as store:
        store.ensure_run("toy")

    with LAUNCHERS[name].connect() as cluster:
        launcher = LAUNCHERS[name](ToyPlan(config, config.run.folder, config.model), ROLES, cluster)
        [done], [failed], [endless] = (launcher.launch(role, n) for n, role in enumerate(ROLES))
        try:
            until(launcher, lambda: done.has_ended() and failed.has_ended())
            assert done.outcome() == os.getcwd()
            assert (type(failed.outcome()), str(failed.outcome())) == (RunError, "no good")

            until(launcher, lambda: endless.silence() == 0 and endless.identity)
            assert not endless.has_ended()
            process = psutil.Process(endless.identity[1])
            process.send_signal(signal.SIGSTOP)
            until(launcher, lambda: endless.silence() > 0.5)
            process.kill()
            until(launcher, endless.has_ended)
            assert isinstance(endless.outcome(), CrashError)
        finally:
            for each in (done, failed, endless):
                each.kill()
            launcher.close()


def test_an_unknown_launcher_is_refused(project, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_LAUNCHER", "slurm")
    assert "Set it to ray or local" in project.refusal("train", "toy.yaml")
