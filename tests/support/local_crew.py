"""The driver's workers as forked processes instead of Ray actors, which start in no time.

Everything else is real. tests/service/test_on_ray.py covers what Ray adds.
"""

import multiprocessing
import traceback
from contextlib import contextmanager
from multiprocessing.connection import wait

from rollbook.driver import supervision
from rollbook.driver.actor import Placement, WorkerActor
from rollbook.driver.cluster import Cluster
from rollbook.driver.crew import Crew, fit_to_cluster
from rollbook_core.errors import RollbookError, RunError

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "rollbook_learner.worker",
        "rollbook_rewarder.worker",
        "rollbook_sampler.worker",
        "rollbook_sampler.engines.transformers",
        "transformers.models.llama.modeling_llama",
        "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl",
        "transformers.models.auto.image_processing_auto",
        "transformers.models.auto.video_processing_auto",
        __name__,
    ]
)


class LocalCrew(Crew):
    sabotage = None  # a function of this module's, called in each worker before it starts

    def __init__(self, plan, cluster):
        self.plan, self.ending, self.error = fit_to_cluster(plan, cluster), None, None
        self._actors, self._running = [], {}
        for role in self.plan.roles:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_work, args=(theirs, role, self.plan, LocalCrew.sabotage)
            )
            process.start()
            theirs.close()
            self._actors.append(process)
            self._running[ours] = role

    def watch(self, seconds):
        for pipe in wait(list(self._running), min(seconds, 0.1)):
            role = self._running.pop(pipe)
            try:
                outcome = pipe.recv()
            except EOFError:
                outcome = RunError(f"The {role}'s process died")
            if isinstance(outcome, RollbookError):
                self.error = self.error or outcome
            elif role == "learner":
                self.ending = outcome

    def dismiss(self):
        for process in self._actors:
            process.kill()
            process.join()


def install(monkeypatch, sabotage=None):
    @contextmanager
    def no_cluster():
        yield Cluster(nodes=1, gpus=0, environment={})

    monkeypatch.setattr(supervision, "ray_cluster", no_cluster)
    monkeypatch.setattr(supervision, "Crew", LocalCrew)
    monkeypatch.setattr(LocalCrew, "sabotage", sabotage)


def _work(pipe, role, plan, sabotage):
    if sabotage:
        sabotage()
    try:
        pipe.send(WorkerActor().run(role, plan, Placement({}, None, None, 0, 1)))
    except Exception:  # noqa: BLE001
        pipe.send(RunError(traceback.format_exc()))


def load_no_weights():
    from rollbook_sampler.engines.transformers.policy import Policy

    Policy.load = lambda self, version, weights: setattr(self, "version", version)


def ignore_temperature():
    from rollbook_sampler.engines.transformers import requests

    requests.shape_logits = lambda logits, *_: logits.float()


def kill_the_learner_after_step_five():
    import os

    from rollbook_storage.training import TrainingQueue

    commit = TrainingQueue.commit

    def last_words(self, *arguments):
        if (version := commit(self, *arguments)).step == 5:
            os._exit(9)
        return version

    TrainingQueue.commit = last_words
