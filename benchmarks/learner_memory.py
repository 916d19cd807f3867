"""Measure a learner rank's peak memory in real steps, against `rollbook plan`.

python -m benchmarks.learner_memory plan [--model NAME] [--only WORD]
python -m benchmarks.learner_memory rows [--lengths 1600 16000]

`plan` trains in several ways, and prints each peak beside the estimate. `rows` shows how the peak
grows with a row's length. Each figure comes from a process of its own. On a CPU it is the growth
of the resident memory, as Linux counts it, and on a GPU the most that torch has allocated.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import re
import tempfile
from dataclasses import replace
from multiprocessing.queues import Queue
from pathlib import Path

import numpy as np
import torch
import transformers

from rollbook.config import Config, load_config
from rollbook.preflight.layout import estimate
from rollbook_core.types import Sampling
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.parallel.mesh import Ranks, init_distributed
from rollbook_learner.parallel.rendezvous import Rendezvous
from rollbook_learner.policy import Policy
from rollbook_learner.trainer import Trainer
from tests.support.models import make_model
from tests.support.records import group, trajectory

SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "head_dim": 64}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 16384}
LONG = {"max_position_embeddings": 1 << 20}
FULL, LORA = "model.use_peft=false", "model.use_peft=true"
RECOMPUTED, BF16 = "learner.gradient_checkpointing=true", "model.torch_dtype=bfloat16"
# The length of a row, and how the model is trained.
PLANNED = [
    (length, [kind, *saving])
    for length in (400, 3000)
    for kind in (FULL, LORA)
    for saving in ([], [RECOMPUTED])
]
PLANNED += [(400, [kind, "learner.ranks=2"]) for kind in (FULL, LORA)]
PLANNED += [(400, [LORA, "sampler.top_p=0.9"])]
PLANNED += [(40, [kind, BF16]) for kind in (FULL, LORA)]  # short, as many CPUs are slow in it
_M_MMAP_THRESHOLD = -3
_CONTEXT = multiprocessing.get_context("forkserver")


def status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    """Return what is held now."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def peak() -> int:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else status("VmHWM")


def train(policy: Policy, config: Config, length: int, replies: int, passes: int) -> None:
    """Each pass has one group, whose rows share the first quarter of their `length` tokens."""
    random, groups = np.random.default_rng(0), []
    for number in range(passes * config.learner.world_size):
        prompt = random.integers(3, 300, length // 4)
        rows = [
            trajectory(
                prompt,
                random.integers(3, 300, length - len(prompt)),
                sampling=Sampling(length, top_p=config.sampler.top_p),
            )
            for _ in range(replies)
        ]
        groups.append(group([1.0] * replies, rows, number=number))
        groups[-1].records[:] = [replace(each, advantage=1.0) for each in groups[-1].records]
    Trainer(policy, ObjectiveSettings(), config.learner).train_step(groups, 0, {0: 1})


def measure(
    config: Config, tiny: str, shape: tuple[int, int, int], meeting: Rendezvous, results: Queue
) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Freed tensors then go back to the system at once, and the figures repeat.
    ctypes.CDLL("libc.so.6").mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    ranks = init_distributed(meeting, config.learner) if config.learner.is_distributed else Ranks()
    # A step of a tiny model brings in the libraries' code, which is no part of a plan.
    warming = config.model.model_copy(update={"name": tiny})
    train(Policy(warming, config.learner, 0, ranks=ranks), config, 16, 2, 1)
    before = reset_peak()
    policy = Policy(config.model, config.learner, 0, ranks=ranks)
    train(policy, config, 8, 2, 1)  # which makes the optimizer's state
    reset_peak()
    train(policy, config, *shape)
    results.put(peak() - before)
    ranks.all_gather_object(None)


def peak_of(config: Config, tiny: str, shape: tuple[int, int, int]) -> int:
    """Return that of the fullest rank."""
    results, ranks = _CONTEXT.Queue(), []
    with tempfile.TemporaryDirectory() as scratch:
        for rank in range(config.learner.world_size):
            meeting = Rendezvous(Path(scratch, "ranks"), rank)
            arguments = config, tiny, shape, meeting, results
            ranks.append(_CONTEXT.Process(target=measure, args=arguments))
            ranks[-1].start()
        for process in ranks:
            process.join()
    return max(results.get(timeout=1) for _ in ranks)


def configured(model: str, length: int, replies: int, words: list[str]) -> Config:
    prompt = length // 4
    sizes = [f"sampler.max_prompt_tokens={prompt}", f"sampler.max_new_tokens={length - prompt}"]
    sizes.append(f"learner.micro_batch_tokens={prompt + replies * (length - prompt)}")
    return load_config("quickstart", [f"model.name={model}", *sizes, *words])


def compare_with_plan(model: str, tiny: str, only: str) -> None:
    print("  row  measured MiB  planned  ratio  training")
    for length, words in PLANNED:
        if only not in f"{length} {' '.join(words)}":
            continue
        replies = 4 if length < 1000 else 2
        config = configured(model, length, replies, words)
        held = peak_of(config, tiny, (length, replies, 2))
        planned = sum(estimate(config, on_gpu=torch.cuda.is_available()).memory.values())
        figures = f"{length:5}  {held >> 20:12}  {planned >> 20:7}  {planned / held:5.2f}"
        print(f"{figures}  {' '.join(words)}", flush=True)


def compare_lengths(folder: Path, tiny: str, lengths: list[int]) -> None:
    sliding = str(make_model(folder / "sliding", "mistral", sliding_window=512, **LONG))
    cases = {"one row": (tiny, 1), "two rows, forked": (tiny, 2), "a sliding window": (sliding, 1)}
    print(f"MiB at {lengths} tokens a row, and the last over the first")
    for name, (model, replies) in cases.items():
        held = [
            peak_of(configured(model, length, replies, [FULL]), tiny, (length, replies, 1))
            for length in lengths
        ]
        print(f"{name:17} {[each >> 20 for each in held]}  {held[-1] / held[0]:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["plan", "rows"])
    parser.add_argument("--model", help="default: a random Qwen3 of 13M parameters")
    parser.add_argument("--only", default="", help="run the lines that have this text")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1600, 16000])
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    _CONTEXT.set_forkserver_preload(["rollbook.config", "rollbook_learner.trainer", "peft"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny = str(make_model(folder / "tiny", **LONG))
        if arguments.table == "rows":
            compare_lengths(folder, tiny, arguments.lengths)
            return
        small = make_model(folder / "small", "qwen3", dtype=torch.bfloat16, **SMALL | LONG)
        compare_with_plan(arguments.model or str(small), tiny, arguments.only)


if __name__ == "__main__":
    main()
