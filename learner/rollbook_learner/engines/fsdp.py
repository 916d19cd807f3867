"""A model held by FSDP2, after any split by stage, matrix and expert."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_learner.engines.local import LossFn
from rollbook_learner.engines.logprobs import PackedBatch
from rollbook_learner.engines.meta_init import refill
from rollbook_learner.engines.sharded import ShardedEngine, Unit
from rollbook_learner.parallel import expert, pipeline, tensor
from rollbook_learner.parallel.causal_lm import SplitNetwork
from rollbook_learner.parallel.context import own_nodes
from rollbook_learner.parallel.mesh import ParallelDims
from rollbook_learner.settings import LearnerSettings


class FsdpEngine(ShardedEngine):
    def __init__(
        self,
        model: Any,
        embedder: VisionEmbedder | None,
        dtype: torch.dtype,
        settings: LearnerSettings,
        ranks: ParallelDims,
    ) -> None:
        super().__init__(model, embedder, dtype, ranks)
        self._settings = settings
        for weight in model.parameters():
            refill(weight, torch.empty_like(weight, device="meta"))
        self._split()
        self._shard()
        self._allocate()

    def assign(self, name: str, whole: Tensor) -> None:
        self.tensors[name].detach().copy_(self._part_of(name, whole))

    def finish_loading(self) -> None:
        if self._settings.splits_model:
            self.network = SplitNetwork(self.model, self._embedder, self.device, self.ranks)
            return
        with torch.no_grad(), self.autocast():
            self.network = self._root(lambda: CausalLM(self.model, self._embedder, self.device))
        self._root.reshard()

    def forward_backward(
        self, batches: Sequence[list[PackedBatch]], loss_fn: LossFn, check: Callable[[], None]
    ) -> None:
        if self.ranks.pp.size == 1:
            super().forward_backward(batches, loss_fn, check)
        else:
            check()  # only here are the stages at the same point
            self._run_pipeline(batches, loss_fn)
        self._root.reshard()  # or a later pass would use these weights, whatever came between

    def _split(self) -> None:
        model, ranks, mesh = self.model, self.ranks, self.ranks.dense_mesh["tp"]
        if ranks.tp.size > 1 and len(self._decoder.embed_tokens.weight) % ranks.tp.size == 0:
            tensor.split_vocabulary(self._decoder.embed_tokens, model.lm_head, mesh)
            self.vocabulary = ranks.tp
        if ranks.pp.size > 1:
            pipeline.keep_stage(model, self._decoder, ranks.pp, self._vision)
        if ranks.tp.size > 1:
            for layer in self._layers():
                tensor.split_layer(layer, mesh)
        self._experts = expert.experts_in(model) if ranks.experts.size > 1 else {}
        for module in self._experts.values():
            expert.split_experts(module, ranks.ep, ranks.tp)

    def _shard(self) -> None:
        self._root: Any = Unit()
        self._root.model = self.model
        dense, sparse = self.ranks.dense_mesh["shard"], self.ranks.expert_mesh["expert_shard"]
        units = [(module, sparse) for module in self._experts.values()]
        units += [(module, dense) for module in (*self._layers(), self._root)]
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        for module, mesh in units:
            fully_shard(module, mesh=mesh, mp_policy=precision)
            # Each rank's loss is already its share of the whole.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)

    def _allocate(self) -> None:
        buffers = dict(self.model.named_buffers())
        self._root.to_empty(device=self.device)
        for name, value in self.model.named_buffers():
            value.copy_(buffers[name])
        held = self.model.state_dict(keep_vars=True)
        self.tensors = {
            name: held[alias]
            for name, aliases in self._aliases.items()
            for alias in aliases
            if alias in held
        }
        self.borrowed = self.tensors.keys() - held.keys()
        self._mirrored = [n for n in self.parameters if not held.keys() >= set(self._aliases[n])]

    def _forward(self, passes: list[PackedBatch], received: Tensor | None = None) -> Tensor:
        with self.computing():
            output: Tensor = self._root(self._run_stage, passes, received)
        return output

    def _run_stage(self, passes: list[PackedBatch], received: Tensor | None) -> Tensor:
        zero, network, cp = self._touch_vision(), self.network, self.ranks.cp
        if not isinstance(network, SplitNetwork):
            return self._scored(passes, [network.tree_states(each.tree) for each in passes], zero)
        inputs = [None] * len(passes) if received is None else received.split(self._sizes(passes))
        states = [network.own_states(each.tree, x) for each, x in zip(passes, inputs, strict=True)]
        if self.ranks.pp.index < self.ranks.pp.size - 1:
            return (torch.cat(states) + zero).to(self.dtype)
        # Trained tokens gather at the ends of rows, so ranks share them out anew.
        return self._scored(passes, [cp.shared(cp.joined(own, 0)) for own in states], zero)

    def _sizes(self, passes: list[PackedBatch]) -> list[int]:
        return [len(own_nodes(len(each.tree), self.ranks.cp)) for each in passes]

    def _run_pipeline(self, batches: Sequence[list[PackedBatch]], loss_fn: LossFn) -> None:
        pp, trains, width = self.ranks.pp, torch.is_grad_enabled(), self.network.config.hidden_size
        is_first, is_last = pp.index == 0, pp.index == pp.size - 1
        onward, back = pipeline.Link(self.ranks.onward, 1), pipeline.Link(self.ranks.back, -1)
        waiting: dict[int, tuple[Any, Tensor]] = {}
        for number, goes_forward in pipeline.one_forward_one_backward(len(batches), pp):
            like = (sum(self._sizes(batches[number])), width), self.dtype, self.device
            if goes_forward:
                received = None if is_first else onward.receive(*like).requires_grad_(trains)
                output = self._forward(batches[number], received)
                if is_last:
                    output = self._loss(number, output, loss_fn)
                else:
                    onward.send(output)
                waiting[number] = received, output
                continue
            received, output = waiting.pop(number)
            if trains:
                gradient = None if is_last else back.receive(*like)
                if output.requires_grad:
                    output.backward(gradient)
                if not is_first:
                    back.send(received.grad)
        onward.flush()
        back.flush()

    def _finish_gradients(self) -> Tensor:
        """Add up the gradients that several ranks have parts of, and return the norm."""
        squares = torch.zeros((), device=self.device, dtype=torch.float64)
        for name, gradient in self._gradients():
            if name in self._mirrored:
                self.ranks.ends.reduce(gradient)
            if name.endswith(tensor.SEEN_IN_PART):
                self.ranks.tp.reduce(gradient)
            if name not in self.borrowed:
                squares += gradient.norm().double().square() / self._copies(name)
        torch.distributed.all_reduce(squares)
        return squares.sqrt().float()

    def _gradients(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, gradient.to_local()) for name, gradient in super()._gradients())  # type: ignore[attr-defined]

    def _copies(self, name: str) -> int:
        """How many of the stage's ranks hold each number of a tensor."""
        weight: Any = self.tensors[name]
        split = self.ranks.experts.size if self._is_expert(name) else 1
        return int(self.ranks.stage.size // (math.prod(weight.device_mesh.shape) * split))

    def _kind(self, weight: nn.Parameter) -> Any:
        """The fused optimizer takes one mesh at a time."""
        return weight.device_mesh  # type: ignore[attr-defined]

    def _is_expert(self, name: str) -> bool:
        return name.replace(".base_layer", "").rpartition(".")[0] in self._experts

    def _whole_of(self, name: str, part: Tensor) -> Tensor:
        whole = part.full_tensor() if isinstance(part, DTensor) else part
        return self.ranks.experts.joined(whole, 0) if self._is_expert(name) else whole

    def _part_of(self, name: str, whole: Tensor) -> Tensor:
        like = self.tensors[name]
        if self._is_expert(name):
            whole = whole.chunk(self.ranks.experts.size)[self.ranks.experts.index]
        whole = whole.to(self.device)
        if not isinstance(like, DTensor):
            return whole
        # A copy, as a view would keep the whole alive.
        return distribute_tensor(
            whole, like.device_mesh, like.placements, src_data_rank=None
        ).clone()
