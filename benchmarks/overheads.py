"""What a run spends beside its model: the time to its first token, and its share of each step.

    python -m benchmarks.overheads DATA_FOLDER [--launches 3] [--steps 5]

The runs are whole, but their workers note when they compute. For the share, each computes on one
thread, whose CPU time is then the model's or the agreement check's. All other CPU time of all
processes is overhead: the launcher, the store, the rewarder, and saving and loading versions.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.machine import family
from benchmarks.with_rollbook import EVERY_GROUP, arguments_for
from benchmarks.workloads import PRECISIONS, WORKLOADS, Job
from rollbook.launch.actor import WorkerActor
from rollbook.launch.plan import Plan, Worker
from rollbook.launch.ray_launcher import RayActor
from rollbook_learner.parallel.rendezvous import Rendezvous
from rollbook_storage.runs.workers import Role
from rollbook_storage.store import Store

_NOTES = "ROLLBOOK_BENCHMARK_NOTES"
_COMMAND = """
import contextlib, sys, rollbook, rollbook.launch.fork_server
rollbook.launch.fork_server.start_if_needed()  # as the command does
from rollbook.launch import local_launcher, ray_launcher
from benchmarks import overheads
local_launcher.WorkerActor = overheads.NotingActor
ray_launcher.RayActor = overheads.NotingRayActor
with contextlib.suppress(KeyboardInterrupt):  # which is how the benchmark ends it
    rollbook.train(sys.argv[1], sys.argv[2:])
"""


class NotingActor(WorkerActor):
    def _build(self, role: Role, plan: Plan, store: Store, rendezvous: Rendezvous | None) -> Worker:
        worker = super()._build(role, plan, store, rendezvous)
        if role == "sampler":
            from rollbook_sampler.engines.transformers.batch import Batch
            from rollbook_sampler.engines.transformers.policy import Policy

            _note_calls(Batch, "step", role)
            _note_calls(Policy, "score", role)
        elif role == "learner":
            from rollbook_learner.trainer import Trainer

            _note_calls(Trainer, "train_step", role)
            _note_calls(Trainer, "probe", role)
        return worker


class NotingRayActor(NotingActor, RayActor):
    pass


def _note_calls(owner: type, name: str, role: str) -> None:
    plain = getattr(owner, name)

    def noted(*arguments: object) -> object:
        began = time.thread_time()
        result = plain(*arguments)
        note = {"role": role, "call": name, "ended": time.time(), "cpu": time.thread_time() - began}
        with Path(os.environ[_NOTES]).open("a") as notes:
            print(json.dumps(note | {"pid": os.getpid()}), file=notes)
        return result

    setattr(owner, name, noted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with steps_train.jsonl")
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--precision", choices=["auto", *PRECISIONS], default="auto")
    arguments, work = parser.parse_args(), WORKLOADS["short"]
    job = Job(work, str(arguments.data / work.source), 1000, precision=arguments.precision)
    for _ in range(arguments.launches):
        with Noted(job, {}) as run:
            first = run.wait_for("step", 1)[0]
            print(f"Launch to first token: {first['ended'] - run.began:.1f} s", flush=True)
    if arguments.steps:
        print_shares(job, arguments.steps)


def print_shares(job: Job, steps: int) -> None:
    with Noted(job, {"OMP_NUM_THREADS": "1"}) as run:
        before = len(run.wait_for("train_step", 1)), run.cpu_seconds()
        notes, spent = run.wait_for("train_step", 1 + steps), run.cpu_seconds()
    spent.subtract(before[1])
    total, checks = spent.total(), 0.0
    for note in notes[before[0] :]:
        spent[note["role"]] -= note["cpu"]
        if note["call"] in ("score", "probe"):
            checks += note["cpu"]
    print(f"CPU seconds a step: {total / steps:.1f}. The agreement check: {checks / total:.1%}")
    print(f"Overhead: {spent.total() / total:.1%}")
    for name, seconds in spent.most_common():
        print(f"  {name}: {seconds / total:.1%}")


class Noted:
    """A run whose workers are `NotingActor`s."""

    def __init__(self, job: Job, environment: dict[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._notes = Path(self._folder.name, "notes")
        self._notes.touch()
        words = [*arguments_for(job, Path(self._folder.name)), EVERY_GROUP]
        self.began = time.time()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _COMMAND, *words],
            stdout=subprocess.DEVNULL,
            env=os.environ | environment | {_NOTES: str(self._notes)},
        )

    def __enter__(self) -> "Noted":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()
        self._folder.cleanup()

    def wait_for(self, call: str, count: int) -> list[dict[str, Any]]:
        """Return all notes, once this many are of that call."""
        while self._process.poll() is None:
            notes = [json.loads(line) for line in self._notes.read_text().split("\n")[:-1]]
            if sum(note["call"] == call for note in notes) >= count:
                self._roles = {note["pid"]: note["role"] for note in notes}
                return notes
            time.sleep(0.05)
        sys.exit("Rollbook failed")

    def cpu_seconds(self) -> Counter[str]:
        spent: Counter[str] = Counter()
        for process in family(self._process.pid):
            with suppress(psutil.Error):
                other = "the driver" if process.pid == self._process.pid else "the other processes"
                spent[self._roles.get(process.pid, other)] += sum(process.cpu_times()[:2])
        return spent


if __name__ == "__main__":
    main()
