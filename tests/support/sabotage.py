"""Faults at exact points, for `local_workers.install`. A file marks each as spent."""

import os
import resource
import signal
import threading
import time
from concurrent.futures import wait
from functools import partial, wraps
from pathlib import Path

import pytest

import rollbook
from rollbook_learner.rank import Rank
from rollbook_storage.queues import sampling
from rollbook_storage.queues.sampling import SamplingQueue
from rollbook_storage.queues.scoring import ScoringQueue
from rollbook_storage.queues.teaching import TeachingQueue
from tests.support import local_workers


def before(owner, name, fault):
    original = getattr(owner, name)

    @wraps(original)  # so that a call to the ranks can still be pickled
    def wrapped(*arguments, **options):
        fault(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, wrapped)


def once(name, number=signal.SIGKILL, *, on_call=1, when=lambda *_: True):
    calls = []

    def fault(*arguments):
        if when(*arguments):
            calls.append(name)
        if len(calls) == on_call and not Path(name).exists():
            Path(name).touch()
            os.kill(os.getpid(), number)

    return fault


def kill_each_role_once():
    """The sampler with finished rollouts, and the learner two steps after its checkpoint."""
    before(SamplingQueue, "submit", once("sampler", on_call=2))
    before(ScoringQueue, "submit", once("rewarder", on_call=3))
    before(TeachingQueue, "submit", once("teacher", on_call=2))
    before(Rank, "train_step", once("learner", when=lambda _, batch, done, ages: done == 5))


def train_until_all_are_killed(folder, config, overrides):
    """Be a driver that dies with its workers, two steps after a checkpoint."""
    os.setsid()  # so that the process group is this run's alone
    os.chdir(folder)
    local_workers.install(pytest.MonkeyPatch(), partial(_kill_after_step_five, os.getpid()))
    rollbook.train(config, list(overrides))


def _kill_after_step_five(group):
    def fault(_, batch, done, ages):
        if done == 5:
            os.killpg(group, signal.SIGKILL)

    before(Rank, "train_step", fault)


def kill_the_second_rank_once():
    def when(rank, batch, done, ages):
        return done == 3 and rank._ranks.index == 1

    before(Rank, "train_step", once("rank", when=when))


def freeze_the_sampler_in_a_transaction():
    before(sampling, "insert_trajectories", once("frozen", signal.SIGSTOP, on_call=2))


def freeze_the_sampler_in_a_transaction_and_kill_the_rewarder():
    def die_once_it_is_frozen():
        while not Path("frozen").exists():
            time.sleep(0.02)
        once("rewarder")()

    def start_waiting(*_):
        threading.Thread(target=die_once_it_is_frozen, daemon=True).start()

    freeze_the_sampler_in_a_transaction()
    before(ScoringQueue, "__init__", start_waiting)


def crash_the_learner_at_step_three():
    def fault(_, batch, done, ages):
        if done == 2:
            raise MemoryError("out of memory")

    before(Rank, "train_step", fault)


def die_on_the_second_task():
    from rollbook_sampler.rollouts.single import SingleTurnRollouts

    before(
        SingleTurnRollouts,
        "sample",
        lambda _, work, *__: work.task.prompt == "Task 1" and os._exit(9),
    )


def fill_the_disk_at_step_three():
    send = Rank.send_version

    @wraps(send)
    def cramped(rank):
        if rank.policy.updates == 3:
            rank.uploads.checkpoints.submit(int).result()
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 14, limits[1]))
            wait([sent := send(rank)])
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            return sent
        return send(rank)

    Rank.send_version = cramped
