"""Check a config's layout against its model, and estimate memory and traffic. Nothing starts."""

import argparse
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook.cli.options import add_config_arguments
from rollbook.config import Config, load_config
from rollbook.config.schema import RUN_PREFIX
from rollbook.launch.gpu_memory import GIB, GpuBudget, gpu_budget, with_checkpointing
from rollbook.launch.hardware import gpu_sharing, teacher_gpus
from rollbook.launch.plan import Plan
from rollbook.output.terminal import counted, printable, size, table
from rollbook.preflight import layout
from rollbook.preflight.start_adapter import with_start_adapter
from rollbook_core.errors import ConfigError
from rollbook_sampler.engines.registry import BACKENDS

if TYPE_CHECKING:
    from rollbook_learner.parallel.memory import Estimate

_CARD_GIB = 79.0  # what a program can have of an 80 GB card


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="default: gpu")
    parser.add_argument("--gpus", type=int, metavar="N", help="default: one for each worker")
    parser.add_argument(
        "--gpu-gib", type=float, metavar="GIB", help=f"each GPU's memory; default: {_CARD_GIB:g}"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, in bytes")


def run(arguments: argparse.Namespace) -> int:
    config, on_gpu = load_config(arguments.config, arguments.overrides), arguments.device == "gpu"
    config = with_start_adapter(config)
    if config.model.name.startswith(RUN_PREFIX):
        raise ConfigError("model.name names a run. To plan, name the model that it began with.")
    if config.extension:
        raise ConfigError(
            f"model.{config.extension.key} trains in one process, and its memory cannot be planned."
        )
    layout.check_learner(config, config.model)
    budget = _budget(config, arguments) if on_gpu else None
    if budget:
        config = with_checkpointing(config, budget.gradient_checkpointing)
    elif arguments.gpus is not None or arguments.gpu_gib is not None:
        raise ConfigError("--gpus and --gpu-gib have no effect with --device cpu.")
    estimate = budget.estimate if budget else layout.estimate(config, on_gpu=False)
    tokens = layout.micro_batch_tokens(config, on_gpu=on_gpu)
    if arguments.json:
        gpu = None
        if budget:
            gpu = asdict(budget) | {"fits": not _shortages(config, budget)}
            del gpu["estimate"]
        print(json.dumps(asdict(estimate) | {"micro_batch_tokens": tokens, "gpu": gpu}))
        return 0
    print(_describe(config, estimate, tokens, on_gpu))
    if budget:
        print(f"\n{_describe_budget(config, budget)}")
    return 0


def _budget(config: Config, arguments: argparse.Namespace) -> GpuBudget:
    """`engine: auto` is planned as the fastest, whether or not it is installed here."""
    sampler, gib = config.sampler, _CARD_GIB if arguments.gpu_gib is None else arguments.gpu_gib
    backend = BACKENDS[0] if sampler.engine == "auto" else sampler.backend
    sampler = sampler.for_hardware(backend=backend, has_gpu=True)
    config = config.model_copy(update={"sampler": sampler})
    every = Plan(config, Path(), config.model).roles
    roles = [role for role in every if role not in config.run.joined_roles]
    enough = config.learner.world_size + sampler.replicas * sampler.inf_tp_size
    enough += teacher_gpus(config, roles)
    gpus = enough if arguments.gpus is None else arguments.gpus
    if gpus < 1 or not 1 <= gib < math.inf:
        raise ConfigError("--gpus and --gpu-gib must be at least 1.")
    return gpu_budget(config, gpu_sharing(config, roles, gpus), int(gib * GIB))


def _describe_budget(config: Config, budget: GpuBudget) -> str:
    sharing, card = budget.sharing, f"GPU of {size(budget.total)}"
    verdict = "\n".join(_shortages(config, budget)) or f"By this estimate it fits a {card}."
    if sharing.teachers:
        verdict += " The teacher's weights must fit beside this, and are not counted."
    if not sharing.is_shared:
        return verdict
    count = sharing.beside_learner
    sampling = {
        "the learner": budget.learner_between_steps if sharing.takes_turns else budget.learner,
        "engine weights": count * budget.engine_weights,
        "engine overhead": count * budget.engine_overhead,
        f"KV cache, of {count * budget.cache_tokens:,} tokens": count * budget.cache,
    }
    phases = {"side by side": list(sampling.values())}
    if sharing.takes_turns:
        training = [budget.learner, 0, count * budget.engine_asleep, 0]
        phases = {"sampling": list(sampling.values()), "training": training}
    columns = [[size(each) for each in (*parts, sum(parts))] for parts in phases.values()]
    rows = zip([*sampling, "in all"], *columns, strict=True)
    title = f"A {card}, with {counted(count, 'sampler')}"
    return f"{table([title, *phases], rows)}\n\n{verdict}"


def _shortages(config: Config, budget: GpuBudget) -> list[str]:
    found, sharing = [], budget.sharing
    if not budget.learner_fits:
        in_turns = budget.learner + sharing.beside_learner * budget.engine_asleep
        changes = {
            "set sampler.max_staleness to 0, so that they take turns": in_turns <= budget.total,
            "lower sampler.inf_mem_ratio": config.sampler.inf_mem_ratio and sharing.beside_learner,
            "set learner.gradient_checkpointing": not budget.gradient_checkpointing,
            "lower learner.micro_batch_tokens": budget.learner_between_steps < budget.learner_room,
            "set model.use_peft": not config.model.use_peft,
            "add GPUs": True,
        }
        found.append(
            f"The learner does not fit: it needs {size(budget.learner)}, and has "
            f"{size(max(budget.learner_room, 0))}. You could "
            f"{', or '.join(change for change, helps in changes.items() if helps)}."
        )
    if (config.samples or config.evaluates) and not budget.samplers_fit:
        found.append(
            f"The samplers do not fit: each needs {size(budget.sampler)} of a GPU. You could lower "
            "sampler.inf_mem_ratio, max_prompt_tokens or replicas, or raise inf_tp_size."
        )
    return found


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
    if learner.gradient_checkpointing:
        head[-1] += ", and gradient checkpointing"
    if replicas:
        each = size((estimate.sampler_weights + estimate.sampler_packed) / sampler.inf_tp_size)
        head.append(f"Samplers: {each} of weights a {device}, and their cache beside it")
    # How small a patch is depends on the learning rate and the weights.
    often = "a step, at most: most versions are patches" if estimate.published_copy else "a step"
    tables = {f"Memory a learner {device}": memory, f"Weight traffic {often}": traffic}
    shown = [
        table([title, ""], [(k, size(v)) for k, v in t.items()]) for title, t in tables.items()
    ]
    return "\n\n".join(["\n".join(head), *shown])
