"""What a version costs: the bytes that travel, the learner's stall and the sampler's pause.

    python -m benchmarks.publishing [--engine vllm] [--steps 4] [--layers 20]
    python -m benchmarks.publishing --model HuggingFaceTB/SmolLM2-135M-Instruct --steps 10

One rank publishes in bfloat16 to MinIO, and an engine follows it. With `--model`, every step is
real GRPO on that engine's rollouts. Without, the model is a billion random weights, too large to
train here, and each update moves every master weight by half the rate. The stall counts whatever
reading of the weights outlasts `--passes`, the time of the next step's forward and backward passes.
Probes are left out, as they cost what any forward pass does.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers

from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.types import Sampling, Trajectory, Weights
from rollbook_core.weights.checksums import bits
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from rollbook_learner.uploads import Uploads
from rollbook_sampler.agreement import check_weights
from rollbook_sampler.engines import Engine
from rollbook_sampler.engines.transformers.engine import TransformersEngine
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store
from rollbook_storage.weights import registry
from rollbook_storage.weights.transport import Held
from rollbook_storage.weights.versions import scratch_folder
from tests.support.models import make_tokenizer
from tests.support.records import group
from tests.support.servers import minio

_SHAPE = {"vocab_size": 32_000, "hidden_size": 2048, "intermediate_size": 5632}
_SHAPE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 512}
_COLUMNS = "step", "MB", "share", "stall", "reading", "stored", "fetch", "pause", "same bits"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--engine", default="transformers")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--layers", type=int, default=20, help="of the random model")
    parser.add_argument("--rate", type=float, default=1e-6)
    parser.add_argument("--passes", type=float, default=10, help="seconds")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = StoreSettings(blob_url=stack.enter_context(minio())())
        store = stack.enter_context(Store(settings, folder, create=True))
        store.backend.prepare()
        name = arguments.model or str(random_model(folder / "model", arguments.layers))
        model = ModelSettings(name=name, torch_dtype="bfloat16")
        asyncio.run(measure(store.ensure_run("run"), model, arguments))


def random_model(folder: Path, layers: int) -> Path:
    config = transformers.LlamaConfig(num_hidden_layers=layers, **_SHAPE)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.detach().copy_(0.02 * torch.randn(weight.shape) + (weight.ndim == 1))
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


async def measure(run: Run, model: ModelSettings, arguments: argparse.Namespace) -> None:
    sampler = SamplerSettings(engine=arguments.engine)
    engine = await sampler.backend.start(model_folder(model), model, sampler)
    learner = LearnerSettings(learning_rate=arguments.rate)
    policy, uploads, held = Policy(model, learner, 0), Uploads(run, Ranks()), None
    size = 2 * sum(weight.numel() for weight in policy.parameters.values())
    print(f"{size // 2:,} weights. Times are in seconds.")
    print(*(f"{name:>9}" for name in _COLUMNS))
    for step in range(arguments.steps):
        if arguments.model:
            await train(policy, engine, learner, step)
        else:
            drift(policy, arguments.rate / 2)
        began = time.monotonic()
        upload = uploads.send_version(policy)
        stall = time.monotonic() - began
        policy.wait_for_readings()
        reading = time.monotonic() - began
        sent = upload.result()
        stored = time.monotonic() - began
        stall += max(0, reading - stall - arguments.passes)
        with scratch_folder(run) as folder:
            began = time.monotonic()
            is_patch = registry.receive(run.blobs, sent.manifest, folder, held)
            fetched, weights = time.monotonic(), Weights("patch" if is_patch else "full", folder)
            await engine.update(step + 1, weights)
            await check_weights(engine, step + 1, weights)
            seconds = stall, reading, stored, fetched - began, time.monotonic() - fetched
        held = Held(sent.manifest, None)
        line = [step + 1, f"{sent.uploaded_bytes / 1e6:.2f}", f"{sent.uploaded_bytes / size:.2%}"]
        line += [*(f"{each:.2f}" for each in seconds), has_same_bits(engine, policy)]
        print(*(f"{each:>9}" for each in line), flush=True)
    await engine.close()


async def train(policy: Policy, engine: Engine, settings: LearnerSettings, step: int) -> None:
    """Take a step on two groups of four, with a reward for digits."""
    tokenizer, sampling = Tokenizer(model_folder(policy.settings)), Sampling(12)
    objective, batch = ObjectiveSettings(), []
    for number in (2 * step, 2 * step + 1):
        prompt = tokenizer.encode_prompt(f"What is {17 + 3 * number} + {9 + number}?")
        replies = await engine.generate(prompt, range(4 * number, 4 * number + 4), sampling)
        texts = [tokenizer.decode(each.row.tokens[len(prompt) :]) for each in replies]
        rollouts = [Trajectory((each.row,), "", each.ending, sampling, 0) for each in replies]
        rewards = [sum(map(str.isdigit, text)) / max(1, len(text)) for text in texts]
        batch.append(assign_advantages(group(rewards, rollouts, number=number), objective, 0, None))
    outcome = Trainer(policy, objective, settings).train_step(batch, step, {step: 0})
    assert outcome.skip_reason is None


@torch.no_grad()
def drift(policy: Policy, distance: float) -> None:
    for weight in policy.parameters.values():
        weight += distance * (2 * torch.randint(2, weight.shape[-1:]) - 1)


def has_same_bits(engine: Engine, policy: Policy) -> str:
    """Compare without checksums, where the engine's tensors are within reach."""
    if not isinstance(engine, TransformersEngine):
        return "-"
    held, masters = engine._policy.lm.model.state_dict(), policy.parameters.items()
    same = all(bits(held[name]).equal(bits(each.detach().bfloat16())) for name, each in masters)
    return "yes" if same else "NO"


if __name__ == "__main__":
    main()
