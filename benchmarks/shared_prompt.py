"""The CPU time of one step with a long shared prompt, for a small Qwen3.5 and a small Gemma 3.

A step samples groups with the Transformers engine, and trains all weights on them. The models are
random. To measure another release, run this file with that release's packages on `PYTHONPATH`.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Trajectory
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from rollbook_sampler.engines.transformers import batch, policy, requests
from rollbook_storage.queues.groups import Group
from tests.support.models import make_tokenizer
from tests.support.records import group

SIZES = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 4096, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32768}
_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
_HEADS |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
# Each has one round of its layers: three delta nets or five sliding ones, and then full attention.
MODELS = {
    "qwen3_5_text": {"num_hidden_layers": 4} | _HEADS,
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 512},
}


@torch.inference_mode()
def sample(engine: batch.Batch, options: argparse.Namespace, step: int) -> list[Group]:
    random, sampling, size = np.random.default_rng(step), Sampling(options.reply), options.rollouts
    prompts = random.integers(3, SIZES["vocab_size"], (options.groups, options.prompt), np.int32)
    asked = [
        requests.Request(each, random.integers(1 << 30, size=size), sampling) for each in prompts
    ]
    engine.step(asked)
    while engine.requests:
        engine.step([])
    groups = []
    for number, request in enumerate(asked):
        made = [Trajectory((g.row,), "", g.ending, sampling, 0) for g in request.generations()]
        scored = group(random.random(size).tolist(), made, number=number)
        groups.append(assign_advantages(scored, ObjectiveSettings(), 0, None))
    return groups


def measure(folder: Path, options: argparse.Namespace) -> np.ndarray:
    """Return the least CPU seconds that sampling and that training took in any step."""
    model, learner = ModelSettings(name=str(folder)), LearnerSettings()
    engine = batch.Batch(policy.Policy(folder, model))
    trainer, seconds = Trainer(Policy(model, learner, 0), ObjectiveSettings(), learner), []
    for step in range(options.steps):
        began = time.process_time()
        groups = sample(engine, options, step)
        sampled = time.process_time()
        trainer.train_step(groups, step, {0: step})
        seconds.append([sampled - began, time.process_time() - sampled])
    return np.min(seconds, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, usual in {
        "groups": 2,
        "rollouts": 8,
        "prompt": 1024,
        "reply": 64,
        "steps": 2,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=usual)
    options = parser.parse_args()
    torch.set_num_threads(1)  # threads that wait for each other would count as work
    print("model         sampling  training    step")
    for name, own in MODELS.items():
        with TemporaryDirectory() as folder:
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(name, **SIZES | own)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            make_tokenizer().save_pretrained(folder)
            sampling, training = measure(Path(folder), options)
        print(f"{name:13} {sampling:7.2f} s {training:7.2f} s {sampling + training:6.2f} s")


if __name__ == "__main__":
    main()
