"""The driver's workers as forked processes instead of Ray actors, which start in no time.

Everything else is real. tests/service/test_on_ray.py covers what Ray adds.
"""

import multiprocessing
import os
import socket
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait

import psutil

from rollbook.launch import supervision, worker_group
from rollbook.launch.actor import Placement, WorkerActor
from rollbook.launch.ray_cluster import Cluster
from rollbook.launch.ray_launcher import CrashError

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


class LocalProcess:
    def __init__(self, actor, *arguments):
        self.running, theirs = context.Pipe()
        work = (theirs, LocalLauncher.sabotage, os.getcwd(), actor, *arguments)
        self._process = context.Process(target=_work, args=work)
        self._process.start()
        theirs.close()
        self._killing = threading.Lock()
        self.identity, self._awake = (socket.gethostname(), self._process.pid), time.monotonic()

    def has_ended(self):
        return self.running.poll() or hasattr(self, "_outcome")

    def outcome(self):
        if not hasattr(self, "_outcome"):
            try:
                self._outcome = self.running.recv()
            except EOFError:
                self._outcome = CrashError("its process died")
        return self._outcome

    def silence(self):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED:
                return time.monotonic() - self._awake
        self._awake = time.monotonic()
        return 0

    def kill(self):
        with self._killing:  # the watchdog's thread kills too, and only one may reap
            self._process.kill()
            self._process.join()


class LocalLauncher:
    sabotage = None  # a function of a module here, called in each worker before it starts

    def __init__(self, plan, roles, cluster):
        self._plan = plan

    def launch(self, role, number):
        layout, placement = self._plan.config.learner, Placement({}, None, None, 0, 1)
        if role != "learner" or not layout.is_distributed:
            return [LocalProcess(WorkerActor(), role, self._plan, placement)]
        actors = [WorkerActor() for _ in range(layout.world_size)]
        leader = actors[0].listen("127.0.0.1")
        with actors[0]._listener:
            return [
                LocalProcess(actor, role, self._plan, placement, rank, leader)
                for rank, actor in enumerate(actors)
            ]

    def wait(self, processes, seconds):
        wait([process.running for process in processes], min(seconds, 0.1))

    def close(self):
        pass


def install(monkeypatch, sabotage=None):
    @contextmanager
    def no_cluster():
        yield Cluster(nodes=1, gpus=0, environment={})

    monkeypatch.setattr(supervision, "ray_cluster", no_cluster)
    monkeypatch.setattr(worker_group, "Launcher", LocalLauncher)
    monkeypatch.setattr(LocalLauncher, "sabotage", sabotage)


def _work(pipe, sabotage, folder, actor, *arguments):
    os.chdir(folder)
    if sabotage:
        sabotage()
    try:
        pipe.send(actor.run(*arguments))
    except Exception as error:  # noqa: BLE001
        pipe.send(CrashError(f"it crashed with {error!r}\n{traceback.format_exc()}"))
    if arguments[0] == "learner":
        time.sleep(600)  # as an actor does, so that the other ranks lose no connection


def load_no_weights():
    from rollbook_sampler.engines.transformers.policy import Policy

    Policy.load = lambda self, version, weights: setattr(self, "version", version)


def ignore_temperature():
    from rollbook_sampler.engines.transformers import requests

    requests.shape_logits = lambda logits, *_: logits.float()


def kill_the_learner_after_step_five():
    from rollbook_storage.queues.training import TrainingQueue

    commit = TrainingQueue.commit

    def last_words(self, *arguments):
        if (version := commit(self, *arguments)).step == 5:
            os._exit(9)
        return version

    TrainingQueue.commit = last_words
