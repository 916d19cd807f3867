"""Check a config's layout against its model, and estimate memory and traffic. Nothing starts."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from rollbook.cli.options import add_config_arguments
from rollbook.config import Config, load_config
from rollbook.config.schema import RUN_PREFIX
from rollbook.output.terminal import counted, printable, size, table
from rollbook.preflight import layout
from rollbook_core.errors import ConfigError

if TYPE_CHECKING:
    from rollbook_learner.parallel.memory import Estimate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="default: gpu")
    parser.add_argument("--json", action="store_true", help="print one JSON object, in bytes")


def run(arguments: argparse.Namespace) -> int:
    config, on_gpu = load_config(arguments.config, arguments.overrides), arguments.device == "gpu"
    if config.model.name.startswith(RUN_PREFIX):
        raise ConfigError("model.name names a run. To plan, name the model that it began with.")
    if config.extension:
        raise ConfigError(
            f"model.{config.extension.key} trains in one process, and its memory cannot be planned."
        )
    layout.check_learner(config, config.model)
    estimate = layout.estimate(config, on_gpu=on_gpu)
    tokens = layout.micro_batch_tokens(config, on_gpu=on_gpu)
    if arguments.json:
        print(json.dumps(asdict(estimate) | {"micro_batch_tokens": tokens}))
    else:
        print(_describe(config, estimate, tokens, on_gpu))
    return 0


def _describe(config: Config, estimate: "Estimate", tokens: int, on_gpu: bool) -> str:
    learner, sampler = config.learner, config.sampler
    memory = {name: count for name, count in estimate.memory.items() if count}
    memory["in all"] = sum(memory.values())
    if estimate.offloaded:
        memory["and offloaded to the CPU"] = estimate.offloaded
    if on_gpu and estimate.published_copy:
        memory["and in host memory, as last published"] = estimate.published_copy
    replicas = sampler.replicas if config.samples or config.evaluates else 0
    traffic = {
        "learner to the store": estimate.published,
        f"the store to {counted(replicas, 'sampler')}": estimate.published * replicas,
        f"a checkpoint, every {learner.save_steps} steps": estimate.checkpoint,
    }
    if estimate.between_ranks:
        traffic["a rank to others, each micro-batch"] = estimate.between_ranks
    how = f"{learner.strategy}, {learner.describe()}" if learner.is_distributed else "one process"
    device = "GPU" if on_gpu else "process"
    head = [
        f"{printable(config.model.name)}: {estimate.parameters:,} parameters, "
        f"of which {estimate.trained_parameters:,} are trained",
        f"Learner: {how}, with {tokens:,} tokens in a micro-batch",
    ]
    if replicas:
        each = size((estimate.sampler_weights + estimate.sampler_packed) / sampler.inf_tp_size)
        head.append(f"Samplers: {each} of weights a {device}, and their cache beside it")
    tables = {f"Memory a learner {device}": memory, "Weight traffic a step": traffic}
    shown = [
        table([title, ""], [(k, size(v)) for k, v in t.items()]) for title, t in tables.items()
    ]
    return "\n\n".join(["\n".join(head), *shown])
