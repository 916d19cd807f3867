"""Running a benchmark's job with TRL's GRPOTrainer, in a process that waits after each step."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from benchmarks.machine import peak_bytes
from benchmarks.workloads import GENERATIONS, Job, tasks_in
from rollbook_core.types import Task
from rollbook_rewarder.rules.answers import last_number, read_number


@dataclass(frozen=True)
class Step:
    seconds: float
    since_launch: float  # without the waits
    completion_tokens: int
    peak_bytes: int


def is_right(completion: str, answer: Any) -> bool:
    return last_number(completion, read_number(Task("", "", answer)))


def steps_of(job: Job, micro_batch: int, adapters: Path | None = None) -> Iterator[Step]:
    """TRL stands still between two of these. Each step's adapter goes in a numbered folder."""
    context = multiprocessing.get_context("spawn")
    ours, its = context.Pipe()
    process = context.Process(target=_train, args=(job, micro_batch, adapters, its, time.time()))
    process.start()
    its.close()
    try:
        for _ in range(job.steps):
            yield ours.recv()
            ours.send(None)
    finally:
        process.kill()
        process.join()


def _train(job: Job, size: int, adapters: Path | None, pipe: Connection, launched: float) -> None:
    from transformers import TrainerCallback

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    lengths: list[int] = []

    def reward(completions: list, completion_ids: list, answer: list, **_: object) -> list[float]:
        lengths[:] = map(len, completion_ids)
        texts = (completion[0]["content"] for completion in completions)
        return [float(is_right(*pair)) for pair in zip(texts, answer, strict=True)]

    class Reporting(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            self._began, self._waited = time.time(), 0.0

        def on_step_end(self, _settings: Any, state: Any, *_: object, **given: Any) -> None:
            ended, memory = time.time(), peak_bytes(psutil.Process())
            if adapters:
                given["model"].save_pretrained(
                    adapters / str(state.global_step), save_embedding_layers=False
                )
            pipe.send(
                Step(ended - self._began, ended - launched - self._waited, sum(lengths), memory)
            )
            pipe.recv()
            self._began = time.time()
            self._waited += self._began - ended

    with tempfile.TemporaryDirectory() as folder:
        _trainer(job, size, folder, reward, Reporting()).train()


def _trainer(job: Job, micro_batch: int, folder: str, reward: Any, callback: Any) -> Any:
    import torch
    import transformers
    from datasets import Dataset
    from peft import LoraConfig
    from PIL import Image
    from trl import GRPOConfig, GRPOTrainer

    from rollbook_core.models.hub import model_folder
    from rollbook_core.models.settings import ModelSettings

    transformers.logging.disable_progress_bar()
    work, model = job.work, model_folder(ModelSettings(name=job.work.model))
    processor, frozen, loader = None, None, transformers.AutoModelForCausalLM
    rows = [
        {"prompt": [{"role": "user", "content": task.prompt}], "answer": task.answer}
        | ({"image": Image.open(task.columns["image_paths"][0])} if work.has_images else {})
        for task in tasks_in(job.tasks, 100 if work.has_images else None)
    ]
    if work.has_images:
        processor = transformers.AutoProcessor.from_pretrained(model, size={"longest_edge": 512})
        frozen = r"model\.(vision_model|connector)\..*"
        loader = transformers.AutoModelForImageTextToText
    settings = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=job.precision == "autocast",  # which is TRL's default
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=work.prompts * GENERATIONS // micro_batch,
        num_generations=GENERATIONS,
        max_completion_length=work.new_tokens,
        learning_rate=job.rate,
        lr_scheduler_type="constant",
        max_steps=job.steps,
        seed=job.seed or 0,
        shuffle_dataset=job.seed is not None,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    adapter = LoraConfig(
        r=16,
        lora_alpha=32,
        target_modules="all-linear",
        exclude_modules=frozen,
        task_type="CAUSAL_LM",
    )
    weights = torch.bfloat16 if job.precision == "bfloat16" else torch.float32
    return GRPOTrainer(
        loader.from_pretrained(model, dtype=weights),
        reward,
        settings,
        Dataset.from_list(rows),
        processing_class=processor,
        peft_config=adapter,
        callbacks=[callback],
    )
