"""Steps a second of Rollbook and of TRL's GRPOTrainer, run in turn on this machine's CPU.

    python benchmarks/versus_trl.py TASKS.jsonl
    python benchmarks/versus_trl.py builtin:digits --micro-batches 4 8

Both train the same model, LoRA adapter and precision on every rollout of every group. Rollbook
runs whole: Ray, the store, the rewarder, publishing and the agreement check. Each clock runs
from the first sampling to the end of the last step, so it includes filling Rollbook's pipeline
and leaves out loading. The learning rate is too small to shorten the completions.

With images, both show SmolVLM one tile of each, and leave its vision encoder and merger frozen.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mean

from rollbook_core.errors import StoreError
from rollbook_core.tasks import DataSettings, has_media, read_tasks
from rollbook_storage import reports
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store

GENERATIONS, RATE = 8, 1e-6


@dataclass(frozen=True)
class Workload:
    config: str
    model: str
    prompts: int
    new_tokens: int


TEXT = Workload("quickstart", "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 24)
IMAGES = Workload("digits_vlm", "HuggingFaceTB/SmolVLM-256M-Instruct", 2, 6)


def workload_of(tasks: str) -> Workload:
    return IMAGES if has_media(next(read_tasks(DataSettings(train=tasks), "train", 0))) else TEXT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", help="tasks with a text prompt, an answer and perhaps one image")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[8, 16, 32], help="TRL's")
    parser.add_argument("--trl-child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    tasks, steps, sizes = arguments.tasks, arguments.steps, arguments.micro_batches
    if arguments.trl_child:
        print(json.dumps(train_with_trl(tasks, steps, sizes[0])))
        return

    trials = {size: time_trl(tasks, 1, size)[0] for size in sizes} if len(sizes) > 1 else {}
    best = min(trials, key=trials.get, default=sizes[0])
    print(f"TRL's seconds a step by micro-batch: {trials}; using {best}", flush=True)
    ratios = []
    for _ in range(arguments.rounds):
        ours, theirs = time_rollbook(tasks, steps), time_trl(tasks, steps, best)
        ratios.append(theirs[0] / ours[0])
        for name, (seconds, tokens) in (("Rollbook", ours), ("TRL", theirs)):
            print(
                f"{name:9} {seconds:5.1f} s a step, {tokens:.0f} trained tokens a step", flush=True
            )
    print(f"Rollbook / TRL: {mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def time_rollbook(tasks: str, steps: int) -> tuple[float, float]:
    work = workload_of(tasks)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "run.name": "run",
            "run.dir": folder,
            "model.name": work.model,
            "data.train": tasks,
            "data.eval": "null",
            "sampler.num_generations": GENERATIONS,
            "sampler.max_new_tokens": work.new_tokens,
            "objective.drop_zero_advantage": "false",
            "learner.groups_per_step": work.prompts,
            "learner.learning_rate": RATE,
            "learner.max_steps": steps,
            "learner.eval_steps": "null",
        }
        words = [f"{key}={value}" for key, value in settings.items()]
        command = [sys.executable, "-m", "rollbook", "train", work.config, *words]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            began = wait_for_sampling(Path(folder), process)
        if process.returncode:
            sys.exit("Rollbook failed")
        with Store(StoreSettings(), Path(folder)) as store:
            lines = reports.steps(store.run("run"))
    return (lines[-1]["created_at"] - began) / steps, mean(line["trained_tokens"] for line in lines)


def wait_for_sampling(folder: Path, process: subprocess.Popen[bytes]) -> float:
    while process.poll() is None:
        looked = time.time()
        time.sleep(0.1)
        with suppress(StoreError), Store(StoreSettings(), folder) as store:
            if reports.progress(store.run("run")).queues:
                return looked
    sys.exit("Rollbook ended before it sampled")


def time_trl(tasks: str, steps: int, micro_batch: int) -> list[float]:
    options = ["--trl-child", f"--steps={steps}", f"--micro-batches={micro_batch}"]
    output = subprocess.check_output([sys.executable, __file__, tasks, *options], text=True)
    return json.loads(output.splitlines()[-1])


def train_with_trl(tasks: str, steps: int, micro_batch: int) -> tuple[float, float]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from PIL import Image
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor
    from trl import GRPOConfig, GRPOTrainer

    def ends_with_answer(completions: list, answer: list[str], **_: object) -> list[float]:
        texts = (completion[0]["content"].rstrip(". ") for completion in completions)
        return [float(text.endswith(right)) for text, right in zip(texts, answer, strict=True)]

    work, processor, frozen, loader = workload_of(tasks), None, None, AutoModelForCausalLM
    rows = [
        {"prompt": [{"role": "user", "content": task.prompt}], "answer": task.answer}
        | ({"image": Image.open(task.columns["image_paths"][0])} if work is IMAGES else {})
        for task in islice(read_tasks(DataSettings(train=tasks), "train", 0), 500)
    ]
    if work is IMAGES:
        processor = AutoProcessor.from_pretrained(work.model, size={"longest_edge": 512})
        frozen, loader = r"model\.(vision_model|connector)\..*", AutoModelForImageTextToText
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=work.prompts * GENERATIONS // micro_batch,
            num_generations=GENERATIONS,
            max_completion_length=work.new_tokens,
            learning_rate=RATE,
            max_steps=steps,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            loader.from_pretrained(work.model, dtype=torch.float32),
            ends_with_answer,
            settings,
            Dataset.from_list(rows),
            processing_class=processor,
            peft_config=LoraConfig(
                r=16,
                lora_alpha=32,
                target_modules="all-linear",
                exclude_modules=frozen,
                task_type="CAUSAL_LM",
            ),
        )
        seconds = trainer.train().metrics["train_runtime"]
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history[:steps]]
    return seconds / steps, mean(lengths) * work.prompts * GENERATIONS


if __name__ == "__main__":
    main()
