"""Wall time from launch until half of the held-out calculations are right, against TRL.

    python -m benchmarks.time_to_accuracy DATA_FOLDER [--seeds 0 1 2] [--micro-batch 16]

Both train the short workload at a rate of 3e-4, otherwise with their defaults. So Rollbook replaces
groups whose rewards are all equal, and TRL trains on them. Rollbook's precision is `auto`.
TRL's is float32 unless another is named: its own default, autocast, crawls on most CPUs.

One evaluator scores the adapters of both, with one rollout a task at temperature 1, while neither
is running.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import mean

from benchmarks.with_rollbook import launched
from benchmarks.with_trl import is_right, steps_of
from benchmarks.workloads import PRECISIONS, TEXT_MODEL, WORKLOADS, Job, tasks_in
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Task, Weights
from rollbook_storage.weights import versions

WORK, RATE, TARGET = WORKLOADS["short"], 3e-4, 0.5
_FIRST_LOOK, _STRIDE = 6, 2


class Evaluator:
    def __init__(self, tasks: list[Task]) -> None:
        # Imported here, since TRL's process imports this module on its clock.
        from rollbook_core.models.tokenizer import Tokenizer
        from rollbook_sampler.engines.transformers.engine import TransformersEngine

        folder = model_folder(model := ModelSettings(name=TEXT_MODEL, use_peft=True))
        self._tasks, self._tokenizer = tasks, Tokenizer(folder)
        self._engine = TransformersEngine(folder, model)

    async def accuracy(self, adapter: Path) -> float:
        await self._engine.update(1, Weights("lora", adapter))
        return mean(await asyncio.gather(*map(self._solves, self._tasks, range(len(self._tasks)))))

    async def _solves(self, task: Task, seed: int) -> bool:
        tokenizer, prompt = self._tokenizer, self._tokenizer.encode_prompt(task.prompt)
        sampling = Sampling(WORK.new_tokens, stop_token_ids=tuple(tokenizer.eos_token_ids))
        [made] = await self._engine.generate(prompt, [seed], sampling)
        reply = tokenizer.without_eos(made.row.tokens[len(prompt) :])
        return is_right(tokenizer.decode(reply), task.answer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with steps_train.jsonl and steps_test.jsonl")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=14, help="Rollbook's; TRL may take 40")
    parser.add_argument("--micro-batch", type=int, default=16, help="TRL's")
    parser.add_argument("--precision", choices=[*PRECISIONS, "autocast"], default="float32")
    parser.add_argument("--only", choices=["Rollbook", "TRL"])
    arguments = parser.parse_args()
    evaluator = Evaluator(tasks_in(str(arguments.data / "steps_test.jsonl")))
    tasks, times = str(arguments.data / WORK.source), dict[str, list[float]]()
    for seed in arguments.seeds:
        for side in [arguments.only] if arguments.only else ["Rollbook", "TRL"]:
            with tempfile.TemporaryDirectory() as scratch:
                own = (40, arguments.precision) if side == "TRL" else (arguments.steps, "auto")
                job = Job(WORK, tasks, own[0], RATE, seed, own[1])
                train = with_trl if side == "TRL" else with_rollbook
                with closing(train(job, Path(scratch), arguments.micro_batch)) as steps:
                    print(f"{side}, seed {seed}:", flush=True)
                    times.setdefault(side, []).append(first_good(steps, Path(scratch), evaluator))
    for side, seconds in times.items():
        print(f"{side}: {', '.join(f'{each:.0f}' for each in seconds)} s; mean {mean(seconds):.0f}")
    if not arguments.only:
        print(f"Rollbook is {mean(times['TRL']) / mean(times['Rollbook']):.2f}x sooner")


def first_good(times: Iterable[float], adapters: Path, evaluator: Evaluator) -> float:
    """Look at every other step, and from the first that is good go back while they are."""
    seconds: dict[int, float] = {}
    accuracies: dict[int, float] = {}

    def is_good(step: int) -> bool:
        if step not in accuracies:
            accuracies[step] = asyncio.run(evaluator.accuracy(adapters / str(step)))
            print(f"  step {step}, {seconds[step]:.0f} s: {accuracies[step]:.1%}", flush=True)
        return accuracies[step] >= TARGET

    for step, since_launch in enumerate(times, 1):
        seconds[step] = since_launch
        if step >= _FIRST_LOOK and step % _STRIDE == 0 and is_good(step):
            while step > 1 and is_good(step - 1):
                step -= 1
            return seconds[step]
    raise SystemExit(f"No step reached {TARGET:.0%}. Raise --steps.")


def with_trl(job: Job, adapters: Path, micro_batch: int) -> Iterator[float]:
    with closing(steps_of(job, micro_batch, adapters)) as steps:
        yield from (step.since_launch for step in steps)


def with_rollbook(job: Job, adapters: Path, _micro_batch: int) -> Iterator[float]:
    """Keep each version as it is published. Sampling goes on to the end, as in a longer run."""
    began, times = time.time(), list[float]()
    with launched(job, adapters / "run", "learner.max_steps=1000") as ours:
        for _ in ours.ticks(0.25):
            if versions.stored_version(ours.run).step > len(times):
                times.append(time.time() - began)
                with versions.held_version(ours.run, len(times)) as version:
                    versions.fetch_weights(ours.run, version, adapters / str(len(times)))
            if len(times) == job.steps:
                break
    yield from times


if __name__ == "__main__":
    main()
