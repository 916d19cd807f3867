"""Check a config's layout against its model, and estimate memory and traffic. Nothing starts."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from rollbook.cli.options import add_config_arguments
from rollbook.config import Config, load_config
from rollbook.config.schema import RUN_PREFIX
from rollbook.output.terminal import printable, size, table
from rollbook.preflight import layout
from rollbook_core.errors import ConfigError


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
    facts = asdict(layout.estimate(config, on_gpu=on_gpu))
    facts["micro_batch_tokens"] = layout.micro_batch_tokens(config, on_gpu=on_gpu)
    print(json.dumps(facts) if arguments.json else _describe(config, facts, on_gpu))
    return 0


def _describe(config: Config, facts: dict[str, Any], on_gpu: bool) -> str:
    learner, sampler = config.learner, config.sampler
    memory = {name: count for name, count in facts["memory"].items() if count}
    memory["in all"] = sum(memory.values())
    if facts["offloaded"]:
        memory["and offloaded to the CPU"] = facts["offloaded"]
    replicas = sampler.replicas * (config.samples or config.evaluates)
    traffic = {
        "learner to the store": facts["published"],
        f"the store to {replicas} sampler{'s' * (replicas != 1)}": facts["published"] * replicas,
        f"a checkpoint, every {learner.save_steps} steps": facts["checkpoint"],
    }
    if facts["between_ranks"]:
        traffic["a rank to others, each micro-batch"] = facts["between_ranks"]
    how = f"{learner.strategy}, {learner.describe()}" if learner.is_distributed else "one process"
    device = "GPU" if on_gpu else "process"
    head = [
        f"{printable(config.model.name)}: {facts['parameters']:,} parameters, "
        f"of which {facts['trained_parameters']:,} are trained",
        f"Learner: {how}, with {facts['micro_batch_tokens']:,} tokens in a micro-batch",
    ]
    if replicas:
        each = size(facts["sampler_weights"] / sampler.inf_tp_size)
        head.append(f"Samplers: {each} of weights a {device}, and their cache beside it")
    tables = {f"Memory a learner {device}": memory, "Weight traffic a step": traffic}
    shown = [
        table([title, ""], [(k, size(v)) for k, v in t.items()]) for title, t in tables.items()
    ]
    return "\n\n".join(["\n".join(head), *shown])
