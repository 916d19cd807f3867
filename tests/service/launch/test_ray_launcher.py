"""What workers get on a node with GPUs. Ray only counts these, so none need be there."""

import os
import time
from pathlib import Path

import pytest

from rollbook.config import load_config
from rollbook.launch.plan import Plan
from rollbook.launch.ray_launcher import RayActor, RayLauncher
from rollbook_storage.store import Store

ROLES = ["learner", "sampler", "rewarder"]


class ReportingPlan(Plan):
    def worker(self, role, run, rendezvous=None):
        return self

    def run(self):
        return os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ["OMP_NUM_THREADS"]


@pytest.mark.cluster
def test_a_worker_sees_its_own_gpus_and_has_their_share_of_the_cores(on_ray, monkeypatch):
    class OnLargeNode(RayActor):
        def _cores(self):
            return 24

    monkeypatch.setattr("rollbook.launch.ray_launcher.RayActor", OnLargeNode)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    config = load_config("toy.yaml")
    with Store(config.store, config.run.folder, create=True) as store:
        store.ensure_run("toy")

    with RayLauncher.connect() as cluster:
        plan = ReportingPlan(config, config.run.folder, config.model)
        launcher = RayLauncher(plan, ROLES, cluster)
        processes = [launcher.launch(role, number)[0] for number, role in enumerate(ROLES)]
        deadline = time.monotonic() + 120
        while not all(process.has_ended() for process in processes):
            assert time.monotonic() < deadline
            launcher.wait(0.1)
        learner, sampler, rewarder = (process.outcome() for process in processes)
    assert {learner, sampler} == {("0", "12"), ("1", "12")}
    assert rewarder == ("", "6")
