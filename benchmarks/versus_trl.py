"""Steps a second and memory of Rollbook and of TRL's GRPOTrainer, run in turn on this CPU.

    python -m benchmarks.versus_trl DATA_FOLDER [--workloads short images] [--steps 3]

Both train the same model and LoRA adapter on every rollout of every group. Rollbook runs whole: the
launcher, the store, the rewarder, publishing and the agreement check. Each clock runs from the
first sampling to the end of the last step, so it includes filling Rollbook's pipeline and leaves
out loading. TRL runs once, and stands still in each round while Rollbook does all of the same steps
in a new run. With images, both show SmolVLM one tile, and freeze its encoder and merger.

With `--precision best`, Rollbook has its default, and TRL the fastest of three in a trial.
"""

import argparse
import math
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import TypeVar

import numpy as np
from safetensors import safe_open

from benchmarks.machine import PeakMemory, matmul_rate
from benchmarks.with_rollbook import EVERY_GROUP, launched
from benchmarks.with_trl import steps_of
from benchmarks.workloads import GENERATIONS, PRECISIONS, TEXT_MODEL, TEXT_WORKLOADS, WORKLOADS, Job
from rollbook.launch.machine import has_bfloat16_units
from rollbook_core.models.hub import model_folder
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Row
from rollbook_storage.queries import reports
from rollbook_storage.store import Run

_RANK = 16
T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    """Of a step."""

    seconds: float
    tokens: float
    peak_bytes: int
    operations: float = 0

    def __str__(self) -> str:
        memory = self.peak_bytes / 2**30
        return f"{self.seconds:5.1f} s a step, {self.tokens:.0f} trained tokens, {memory:.1f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with GSM8K's train.jsonl and steps_train.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=TEXT_WORKLOADS)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3, help="of taking turns")
    parser.add_argument("--micro-batch", type=int, help="TRL's. By default the best of a trial")
    parser.add_argument("--precision", choices=["float32", "best"], default="float32")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            work = WORKLOADS[name]
            print(f"{name}:", flush=True)
            job = Job(work, work.task_file(arguments.data, Path(scratch)), arguments.steps)
            ours = theirs = job
            if arguments.precision == "best":
                ours, theirs = replace(job, precision="auto"), in_best_precision(job)
            size = arguments.micro_batch or best_micro_batch(theirs)
            compare(ours, theirs, size, arguments.rounds)


def compare(job: Job, their_job: Job, size: int, turns: int) -> None:
    rounds, rate = [], 0.0
    with closing(steps_of(their_job, size)) as steps:
        for share in np.array_split(range(job.steps), min(turns, job.steps)):
            rate = max(rate, matmul_rate())
            print(f"  Rollbook {(ours := time_rollbook(job))}", flush=True)
            taken = list(islice(steps, len(share)))
            seconds, tokens = np.mean([(s.seconds, s.completion_tokens) for s in taken], axis=0)
            theirs = Timing(seconds, tokens, taken[-1].peak_bytes)
            print(f"  TRL      {theirs}", flush=True)
            rounds.append((ours, theirs))
    ratios = [theirs.seconds / ours.seconds for ours, theirs in rounds]
    ratio = sum(r[1].seconds for r in rounds) / sum(r[0].seconds for r in rounds)
    print(f"  Rollbook / TRL: {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    if not job.work.has_images:
        shares = [mean(r[0].operations / r[side].seconds for r in rounds) / rate for side in (0, 1)]
        print(f"  Needed work, of {rate / 1e9:.0f} GFLOP/s: {shares[0]:.0%}; TRL {shares[1]:.0%}")


def best_micro_batch(job: Job) -> int:
    return _fastest({size: _trial(job, size) for size in job.work.micro_batches})


def in_best_precision(job: Job) -> Job:
    """On a CPU that would emulate bfloat16, its trials would take hours."""
    names = (*PRECISIONS, "autocast") if has_bfloat16_units() else ("float32",)
    size = job.work.micro_batches[1]
    trials = {name: _trial(replace(job, precision=name), size) for name in names}
    return replace(job, precision=_fastest(trials))


def _trial(job: Job, size: int) -> float:
    """Time one step of TRL, on just enough prompts for the largest micro-batch."""
    few = replace(job.work, prompts=math.ceil(max(job.work.micro_batches) / GENERATIONS))
    return sum(step.seconds for step in steps_of(replace(job, work=few, steps=1), size))


def _fastest(trials: dict[T, float]) -> T:
    listed = ", ".join(f"{choice}: {seconds:.1f} s" for choice, seconds in trials.items())
    print(f"  TRL's trials: {listed}", flush=True)
    return min(trials, key=trials.get)


def time_rollbook(job: Job) -> Timing:
    with tempfile.TemporaryDirectory() as folder, launched(job, Path(folder), EVERY_GROUP) as ours:
        memory, began = PeakMemory(ours.process.pid), time.time()
        for _ in ours.ticks(0.1):
            looked = time.time()
            if reports.progress(ours.run).queues:
                break
            began = looked
        for _ in ours.ticks(1):
            memory.look()
        lines = reports.steps(ours.run)
        return Timing(
            (lines[-1]["created_at"] - began) / job.steps,
            mean(line["trained_tokens"] for line in lines),
            memory.bytes,
            0 if job.work.has_images else needed_operations(ours.run, job),
        )


def needed_operations(run: Run, job: Job) -> float:
    """Count a step's products with weights, each shared token once. Attention is left out."""
    rows: list[Row] = [each.rows[0] for _, each in reports.all_trajectories(run)]
    size, tokens, lines = job.work.prompts * GENERATIONS, 0, 0
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        tree = PrefixTree.of([row.tokens[:-1] for row in batch])
        pairs = zip(batch, tree.paths, strict=True)
        lines += len({node for row, path in pairs for node in path[row.spans[0].start - 1 :]})
        tokens += len(tree)
    with safe_open(
        model_folder(ModelSettings(name=TEXT_MODEL)) / "model.safetensors", "pt"
    ) as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    layers = [shape for name, shape in shapes.items() if name.endswith("proj.weight")]
    # Sampling, the forward pass and the inputs' gradients; for the adapter, also its own.
    body = sum(3 * math.prod(shape) + 4 * _RANK * sum(shape) for shape in layers)
    head = 3 * math.prod(shapes["model.embed_tokens.weight"])
    return 2 * (tokens * body + lines * head) / job.steps


if __name__ == "__main__":
    main()
