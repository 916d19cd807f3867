"""Running a benchmark's job with the `rollbook` command, and watching its store."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.workloads import GENERATIONS, Job
from rollbook_core.errors import StoreError
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store

EVERY_GROUP = "objective.drop_zero_advantage=false"


def arguments_for(job: Job, folder: Path) -> list[str]:
    """Return a recipe's name and its overrides."""
    settings = {
        "run.name": "run",
        "run.dir": folder,
        "run.seed": job.seed or 0,
        "model.name": job.work.model,
        "model.torch_dtype": job.precision,
        "data.train": job.tasks,
        "data.eval": "null",
        "data.shuffle": job.seed is not None,
        "sampler.num_generations": GENERATIONS,
        "sampler.max_new_tokens": job.work.new_tokens,
        "learner.groups_per_step": job.work.prompts,
        "learner.learning_rate": job.rate,
        "learner.max_steps": job.steps,
        "learner.eval_steps": "null",
    }
    recipe = "digits_vlm" if job.work.has_images else "quickstart"
    return [recipe, *(f"{key}={value}" for key, value in settings.items())]


class Launched:
    def __init__(self, process: subprocess.Popen[bytes], run: Run) -> None:
        self.process, self.run = process, run

    def ticks(self, seconds: float) -> Iterator[None]:
        """Yield this often while the command runs."""
        while self.process.poll() is None:
            yield
            time.sleep(seconds)
        if self.process.returncode:
            sys.exit("Rollbook failed")


@contextmanager
def launched(job: Job, folder: Path, *overrides: str) -> Iterator[Launched]:
    command = [sys.executable, "-m", "rollbook", "train", *arguments_for(job, folder), *overrides]
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(process.terminate)
        while not _has_run(folder):
            if process.poll() is not None:
                sys.exit("Rollbook failed to start")
            time.sleep(0.25)
        yield Launched(process, stack.enter_context(Store(StoreSettings(), folder)).run("run"))


def _has_run(folder: Path) -> bool:
    with suppress(StoreError), Store(StoreSettings(), folder) as store:
        return "run" in store.run_names()
    return False
