"""Where a step's time goes: sample a workload and train on it, in one process, under a profiler.

python -m benchmarks.profile_step DATA_FOLDER [--workloads short] [--threads 1] [--operators 15]
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile

from benchmarks.workloads import (
    GENERATIONS,
    PRECISIONS,
    TEXT_MODEL,
    TEXT_WORKLOADS,
    WORKLOADS,
    Workload,
    tasks_in,
)
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Sampling, Trajectory, Weights
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from rollbook_sampler.engines.transformers import policy as engine_policy
from rollbook_sampler.engines.transformers.batch import Batch
from rollbook_sampler.engines.transformers.requests import Request
from rollbook_storage.queues.groups import Group
from tests.support.records import group

MODEL = ModelSettings(name=TEXT_MODEL, use_peft=True)
OBJECTIVE = ObjectiveSettings(drop_zero_advantage=False)
_PRODUCTS = ("mm", "mm_", "linear_dynamic_fp16", "_linear_pointwise")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with GSM8K's files")
    parser.add_argument("--workloads", nargs="+", choices=TEXT_WORKLOADS, default=TEXT_WORKLOADS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--operators", type=int, default=0, help="list this many of the slowest")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    settings = LearnerSettings()
    model = MODEL.model_copy(update={"torch_dtype": arguments.precision})
    learner, sampler = Policy(model, settings, 0), engine_policy.Policy(model_folder(model), model)
    trainer = Trainer(learner, OBJECTIVE, settings)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        warm_up = requests_of(Workload(1, 4, (), "steps_train.jsonl"), arguments.data, scratch)
        trainer.train_step(sample(sampler, warm_up), 0, {0: 0})
        for name in arguments.workloads:
            learner.save_weights(scratch / "adapter")
            sampler.load(0, Weights("lora", scratch / "adapter"))
            requests = requests_of(WORKLOADS[name], arguments.data, scratch)
            with profiled(f"{name}, sampling", arguments.operators):
                groups = sample(sampler, requests)
            with profiled(f"{name}, training", arguments.operators):
                trainer.train_step(groups, 0, {0: 0})


def requests_of(work: Workload, data: Path, scratch: Path) -> list[Request]:
    tokenizer = Tokenizer(model_folder(MODEL))
    sampling = Sampling(work.new_tokens, stop_token_ids=tuple(tokenizer.eos_token_ids))
    tasks = tasks_in(work.task_file(data, scratch), work.prompts)
    seeds = range(GENERATIONS)
    return [Request(tokenizer.encode_prompt(task.prompt), seeds, sampling) for task in tasks]


@torch.inference_mode()
def sample(policy: engine_policy.Policy, requests: list[Request]) -> list[Group]:
    batch = Batch(policy)
    batch.step(requests)
    while batch.requests:
        batch.step([])
    groups = []
    for number, request in enumerate(requests):
        drawn = request.generations()
        made = [Trajectory((each.row,), "", each.ending, request.sampling, 0) for each in drawn]
        scored = group(list(map(float, range(GENERATIONS))), made, number=number)
        groups.append(assign_advantages(scored, OBJECTIVE, 0, None))
    return groups


@contextmanager
def profiled(title: str, listed: int) -> Iterator[None]:
    with profile() as profiler:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
    own = own_seconds(profiler.profiler.kineto_results.events())
    products = sum(spent for name, spent in own.items() if name.endswith(_PRODUCTS))
    attention = sum(spent for name, spent in own.items() if "TreeAttention" in name)
    print(
        f"{title}: {seconds:.1f} s, of which matrix products {products / seconds:.0%} "
        f"and tree attention {attention / seconds:.0%}",
        flush=True,
    )
    for name in sorted(own, key=own.get, reverse=True)[:listed]:
        print(f"  {own[name]:6.2f} s  {name}")


def own_seconds(events: list[Any]) -> dict[str, float]:
    """Each operator's time without that of those it calls. torch's summary takes minutes."""
    own: dict[str, float] = defaultdict(float)
    callers: list[tuple[int, str]] = []
    for start, negated, name in sorted((e.start_ns(), -e.duration_ns(), e.name()) for e in events):
        while callers and callers[-1][0] <= start:
            callers.pop()
        own[name] -= negated / 1e9
        if callers:
            own[callers[-1][1]] += negated / 1e9
        callers.append((start - negated, name))
    return own


if __name__ == "__main__":
    main()
