"""Tokens a second and memory of the learner and the Transformers engine, without Ray or a store.

    python -m benchmarks.components [--tokens 16384] [--layers 28] [--parts learner engine]

The model has Qwen3-0.6B's shape and random weights, and all of it is trained. It computes in
bfloat16 on a GPU and in float32 on a CPU, where `--tokens 512 --layers 2 --rollouts 16` is enough.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

from benchmarks.machine import peak_bytes
from benchmarks.workloads import GENERATIONS
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from rollbook_sampler.engines.transformers import policy as engine_policy
from rollbook_sampler.engines.transformers.batch import Batch
from rollbook_sampler.engines.transformers.graphs import CudaRecorder
from rollbook_sampler.engines.transformers.requests import Request
from tests.support.models import make_tokenizer
from tests.support.records import group, trajectory

_QWEN3_0_6B = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
_ON_GPU = torch.cuda.is_available()
_DRAW = np.random.default_rng(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["learner", "engine"])
    parser.add_argument("--tokens", type=int, default=16_384, help="in each trained sequence")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--rollouts", type=int, default=256, help="that the engine holds at once")
    parser.add_argument("--repeats", type=int, default=3, help="after one that warms up")
    arguments = parser.parse_args()
    parts = arguments.parts or ["learner", "engine"]
    print(torch.cuda.get_device_name() if _ON_GPU else "CPU")
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.Qwen3Config(num_hidden_layers=arguments.layers, **_QWEN3_0_6B)
        transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        model, tokens = ModelSettings(name=folder), arguments.tokens
        cases: dict[str, Callable[[], Callable[[], int]]] = {
            "learner, separate rows": lambda: learner_step(model, tokens, 1, False),
            "learner, checkpointing": lambda: learner_step(model, tokens, 1, True),
            "learner, half shared": lambda: learner_step(model, tokens, tokens // 2, True),
            "engine": lambda: engine_round(model, tokens // 64, arguments.rollouts, None),
        }
        if _ON_GPU:
            cases["engine, CUDA graphs"] = lambda: engine_round(
                model, tokens // 64, arguments.rollouts, CudaRecorder
            )
        for title, prepare in cases.items():
            if title.startswith(tuple(parts)):
                print(f"{title}: {measure(prepare, arguments.repeats)}", flush=True)


def measure(prepare: Callable[[], Callable[[], int]], repeats: int) -> str:
    """On a CPU the memory is the process's peak so far."""
    gc.collect()
    if _ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    work, rates = prepare(), []
    for _ in range(1 + repeats):
        began, tokens = time.perf_counter(), work()
        if _ON_GPU:
            torch.cuda.synchronize()
        rates.append(tokens / (time.perf_counter() - began))
    memory = torch.cuda.max_memory_reserved() if _ON_GPU else peak_bytes(psutil.Process())
    middle, low, high = np.quantile(rates[1:], [0.5, 0, 1])
    return f"{middle:,.0f} tokens a second ({low:,.0f} to {high:,.0f}), {memory / 2**30:.1f} GiB"


def learner_step(
    model: ModelSettings, tokens: int, shared: int, checkpoints: bool
) -> Callable[[], int]:
    """A GRPO step, with its optimizer's, on two sequences. A shared token counts in each."""
    settings, objective = LearnerSettings(gradient_checkpointing=checkpoints), ObjectiveSettings()
    if shared == 1:
        settings = settings.model_copy(update={"micro_batch_tokens": tokens})
    trainer, prompt = Trainer(Policy(model, settings, 0), objective, settings), _ids(shared)
    usual = np.full(tokens - shared, -np.log(_QWEN3_0_6B["vocab_size"]))
    made = [trajectory(prompt, _ids(len(usual)), logprobs=usual) for _ in range(2)]
    batch = [assign_advantages(group([0.0, 1.0], made), objective, 0, None)]

    def step() -> int:
        # One step old, as made-up log-probs would fail the agreement check.
        if reason := trainer.train_step(batch, 1, {0: 1}).skip_reason:
            raise SystemExit(f"The step was skipped: {reason}")
        return len(made) * tokens

    return step


def engine_round(
    model: ModelSettings, length: int, rollouts: int, recorder: type[CudaRecorder] | None
) -> Callable[[], int]:
    """Groups whose prompts and replies have this length. Only sampled tokens count."""
    batch = Batch(engine_policy.Policy(Path(model.name), model), 0, recorder)

    @torch.inference_mode()
    def sample() -> int:
        batch.update(0, None)  # as new weights would, this drops the recordings
        before, groups = batch.sampled_tokens, range(rollouts // GENERATIONS)
        batch.step([Request(_ids(length), range(GENERATIONS), Sampling(length)) for _ in groups])
        while batch.requests:
            batch.step([])
        return batch.sampled_tokens - before

    return sample


def _ids(count: int) -> np.ndarray:
    return _DRAW.integers(_QWEN3_0_6B["vocab_size"], size=count, dtype=np.int32)


if __name__ == "__main__":
    main()
