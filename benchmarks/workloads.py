"""The workloads that the speed benchmarks share."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rollbook_core.data import DataSettings, read_tasks
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Task

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GENERATIONS = 8
PRECISIONS = ("float32", "bfloat16")
_QUESTIONS = 100


@dataclass(frozen=True)
class Workload:
    prompts: int
    new_tokens: int
    micro_batches: tuple[int, ...]  # to try for TRL
    source: str = "train.jsonl"  # in the data folder
    prompt_tokens: int | None = None  # given, GSM8K's questions within 3% of it are chosen
    shots: int = 0
    model: str = TEXT_MODEL

    @property
    def has_images(self) -> bool:
        return self.model == VISION_MODEL

    def task_file(self, data: Path, scratch: Path) -> str:
        """Return what `data.train` is to name."""
        if self.prompt_tokens is None:
            return self.source if self.has_images else str(data / self.source)
        lines = map(json.dumps, islice(self._questions(data / self.source), _QUESTIONS))
        (file := scratch / "tasks.jsonl").write_text("\n".join(lines))
        return str(file)

    def _questions(self, file: Path) -> Iterator[dict[str, str]]:
        """Of one length, so that TRL pads little. Each begins with another solved problem."""
        from rollbook_core.models.tokenizer import Tokenizer

        tokenizer = Tokenizer(model_folder(ModelSettings(name=self.model)))
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        for place, row in enumerate(rows[self.shots :]):
            solved = rows[place : place + self.shots]
            shown = "".join(f"Question: {s['question']}\nAnswer: {s['answer']}\n\n" for s in solved)
            prompt = f"{shown}Question: {row['question']}\nAnswer:" if shown else row["question"]
            if abs(len(tokenizer.encode_prompt(prompt)) / self.prompt_tokens - 1) <= 0.03:
                yield {"prompt": prompt, "answer": row["answer"].rpartition("####")[2].strip()}


WORKLOADS = {
    "short": Workload(8, 24, (4, 8, 16), "steps_train.jsonl"),
    "long_answer": Workload(4, 128, (2, 4, 8), prompt_tokens=77),
    "long_prompt": Workload(2, 32, (1, 2, 4), prompt_tokens=570, shots=3),
    "images": Workload(2, 6, (2, 4, 8), "builtin:digits", model=VISION_MODEL),
}
TEXT_WORKLOADS = [name for name, each in WORKLOADS.items() if not each.has_images]


@dataclass(frozen=True)
class Job:
    """What Rollbook and TRL are both asked to do."""

    work: Workload
    tasks: str
    steps: int
    rate: float = 1e-6  # too small to change the completions' lengths
    seed: int | None = None  # None: the tasks in the file's order
    precision: str = "float32"  # Rollbook may also have auto, and TRL autocast


def tasks_in(file: str, most: int | None = None) -> list[Task]:
    return list(islice(read_tasks(DataSettings(train=file), "train", 0), most))
