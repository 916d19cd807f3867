"""Runs on the local launcher, whose forked workers start in no time, and faults to plant in them.

tests/service/test_on_ray.py covers what Ray adds.
"""

import multiprocessing
import os
from multiprocessing import forkserver
from pathlib import Path

from rollbook.launch.actor import WorkerActor
from rollbook.launch.environment import with_variables
from rollbook.launch.fork_server import PRELOADED
from rollbook.launch.local_launcher import LocalLauncher
from rollbook.launch.registry import LAUNCHERS

ROOT = Path(__file__).parents[2]
PRELOADED += ["tests.support.preloaded", __name__]
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(PRELOADED)


class SabotagedActor(WorkerActor):
    def __init__(self, sabotage):
        self._sabotage = sabotage

    def _build(self, *arguments):
        self._sabotage()
        return super()._build(*arguments)


def install(monkeypatch, sabotage=None):
    """`sabotage` is a function of a module here, which each worker calls before it starts."""

    class SabotagingLauncher(LocalLauncher):
        def new_actor(self):
            return SabotagedActor(sabotage)

    # Started here, so that it finds this package whatever the test's directory.
    with with_variables({"PYTHONPATH": str(ROOT)}):
        forkserver.ensure_running()
    monkeypatch.setenv("ROLLBOOK_LAUNCHER", "sabotaging" if sabotage else "local")
    if sabotage:
        monkeypatch.setitem(LAUNCHERS, "sabotaging", SabotagingLauncher)


def load_no_weights():
    from rollbook_sampler.engines.transformers.policy import Policy

    Policy.load = lambda self, version, weights: setattr(self, "version", version)


def ignore_temperature():
    from rollbook_sampler.engines.transformers import requests

    requests.shape_logits = lambda logits, *_: logits.float()


def add_noise_to_logits(deviation):
    """The sampler then stores the log-probs of the noisy distribution that it draws from."""
    import torch

    from rollbook_sampler.engines.transformers import requests

    shape, random = requests.shape_logits, torch.Generator().manual_seed(0)

    def noisy(logits, *settings):
        return shape(logits + deviation * torch.randn(logits.shape, generator=random), *settings)

    requests.shape_logits = noisy


def kill_the_learner_after_step_five():
    from rollbook_storage.queues.training import TrainingQueue

    commit = TrainingQueue.commit

    def last_words(self, *arguments):
        if (version := commit(self, *arguments)).step == 5:
            os._exit(9)
        return version

    TrainingQueue.commit = last_words
