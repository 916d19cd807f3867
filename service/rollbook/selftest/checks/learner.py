"""Training steps in any layout, against plain autograd and torch's AdamW on each row alone.

A check takes a step, saves a checkpoint, resumes from it and takes another. Adam's first moment is
then a sum of both gradients as the optimizer really got them, whichever ranks held them.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rollbook.selftest.bench import Bench
from rollbook.selftest.catalogue import Measured, expect, within
from rollbook.selftest.checks.attention import only_fused_kernels
from rollbook.selftest.models import make_prompt, random_experts
from rollbook.selftest.reference import load, relative_error, run_row, worst
from rollbook.selftest.settings import ADAM, LEARNING_RATE, learner_settings, model_settings
from rollbook_core.models.kernels.attention import DEEP
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.types import PLAIN, Experts, Ids
from rollbook_core.weights.shards import ShardFiles
from rollbook_learner.checkpoint import OPTIMIZER
from rollbook_learner.engines.logprobs import PackedBatch
from rollbook_learner.parallel.mesh import ParallelDims
from rollbook_learner.policy import Policy
from rollbook_learner.routing import Routing

_LIMITS = {"float32": 2e-4, "bfloat16": 0.1}


@dataclass(frozen=True)
class Rollout:
    tokens: Ids
    start: int  # of the reply
    weights: Tensor  # the loss is the sum of these times the reply's log-probs
    experts: Experts | None


def make_groups(prompt_lengths: list[int], *, mixture: bool = False) -> list[list[Rollout]]:
    """In a mixture, the rows have experts that no router chose."""
    random, groups = np.random.default_rng(0), []
    for start in prompt_lengths:
        prompt, opening, group = make_prompt(start, start), random_experts(random, start), []
        for number, length in enumerate((1, 14, 27)):
            tokens = np.concatenate([prompt, [3 + number], make_prompt(length - 1, start + length)])
            weights = torch.from_numpy(random.normal(0, 0.1, length)).float()
            experts = np.concatenate([opening, random_experts(random, length - 1)])
            group.append(Rollout(tokens, start, weights, experts if mixture else None))
        groups.append(group)
    return groups


def step(policy: Policy, groups: list[list[Rollout]], rate: float = LEARNING_RATE) -> None:
    """Each group is a micro-batch, and replicas take them in turn."""
    engine, replica = policy.engine, policy.ranks.replica
    own = groups[replica.index :: replica.size]
    batches = [[_packed(group)] for group in own]

    def loss(number: int, logprobs: Tensor, _entropies: Tensor) -> Tensor:
        return (torch.cat([each.weights for each in own[number]]).to(logprobs) * logprobs).sum()

    routing = Routing(engine, replays=True, reports_load=False)
    expect(routing.replays or groups[0][0].experts is None, "routing replay turned itself off")
    engine.chunk_size = 16
    engine.clear_gradients()
    with routing.applied(batches), only_fused_kernels():
        engine.forward_backward(batches, loss, lambda: None)
    expect(np.isfinite(policy.optimizer_step(rate, None)), "the gradient is not finite")


def two_steps(
    bench: Bench,
    dtype: str,
    *,
    lora: bool = False,
    mixture: bool = False,
    saves_memory: bool = False,
    prompt_lengths: tuple[int, ...] = (40, 5, 71, 18),
    **layout: int,
) -> Measured:
    folder, size = (
        bench.model(mixture=mixture),
        dist.get_world_size() if dist.is_initialized() else 0,
    )
    model = model_settings(folder, dtype, lora=lora)
    learner = learner_settings(size or 1, saves_memory=saves_memory, **layout)
    sizes = {key: value for key, value in layout.items() if key != "zero_stage"}
    ranks = _ranks(size, **sizes) if size else None
    groups = make_groups(list(prompt_lengths), mixture=mixture)
    checkpoint = adapter = None
    for name in ("first", "second"):
        policy = Policy(model, learner, 0, checkpoint=checkpoint, ranks=ranks)
        policy.engine.offloads = saves_memory
        if lora and checkpoint is None:
            policy.save_weights(adapter := bench.folder("adapter"))
        _, seconds = bench.timed(lambda: step(policy, groups))  # noqa: B023 - it is called at once
        policy.save_checkpoint(checkpoint := bench.folder(name))
        policy.ranks.all_gather_object(None)
    if not policy.ranks.is_leader:
        return Measured()

    assert checkpoint is not None
    expected, saved = _reference_moments(folder, adapter, groups), ShardFiles(checkpoint, OPTIMIZER)
    errors = {
        name: relative_error(moment, expected[name.removesuffix("/exp_avg")])
        for name, moment in saved.read(f"{name}/exp_avg" for name in expected)
    }
    counts = {float(count) for _, count in saved.read(f"{name}/step" for name in expected)}
    expect(counts == {2}, "the optimizer's count of steps did not survive the checkpoint")
    name = list(errors)[int(np.argmax(list(errors.values())))].removesuffix("/exp_avg")
    note = f"{sum(len(row.tokens) for group in groups for row in group) / seconds:,.0f} tokens/s"
    if size:
        note += " on NCCL" if bench.has_gpu else " on the CPU, with gloo"
    return within(worst(list(errors.values())), _LIMITS[dtype], f"{name}'s gradient", note)


def long_rows(bench: Bench) -> Measured:
    """Flex attention as a run has it: in a model, under autocast, recomputed and offloaded."""
    return two_steps(bench, "bfloat16", saves_memory=True, prompt_lengths=(DEEP + 9,))


@cache
def _ranks(size: int, **sizes: int) -> ParallelDims:
    """Kept, because each new NCCL communicator takes time and memory."""
    return ParallelDims(learner_settings(size, saves_memory=False, **sizes))


def _packed(group: list[Rollout]) -> PackedBatch:
    tree = PrefixTree.of([each.tokens[:-1] for each in group])
    paths = zip(group, tree.paths, strict=True)
    nodes = np.concatenate([path[each.start - 1 :] for each, path in paths])
    targets = np.concatenate([each.tokens[each.start :] for each in group])
    return PackedBatch(tree, PLAIN, nodes, targets, nodes, experts=[each.experts for each in group])


def _reference_moments(
    folder: Path, adapter: Path | None, groups: list[list[Rollout]]
) -> dict[str, Tensor]:
    model: Any = load(folder, adapter).get_base_model() if adapter else load(folder)
    trained = {
        name: weight.requires_grad_()
        for name, weight in model.named_parameters()
        if adapter is None or ".lora_" in name
    }
    betas = ADAM["adam_beta1"], ADAM["adam_beta2"]
    optimizer = torch.optim.AdamW(
        trained.values(), LEARNING_RATE, betas, ADAM["adam_epsilon"], ADAM["weight_decay"]
    )
    for _ in range(2):
        optimizer.zero_grad()
        for row in (row for group in groups for row in group):
            logprobs, _ = run_row(model, row.tokens, row.experts)
            (row.weights * logprobs[row.start - 1 :]).sum().backward()
        optimizer.step()
    return {name: optimizer.state[weight]["exp_avg"] for name, weight in trained.items()}
