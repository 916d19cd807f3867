"""The train engine on FSDP2, which also applies tensor, pipeline, expert and context parallelism.

The model is first split as the layout says (see parallel/), and FSDP then shards what is left on
each rank over the ranks that hold the same part. Only after that is any memory allocated.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.weights.shards import Place, Shard
from rollbook_learner.engines.local import LossFn
from rollbook_learner.engines.logprobs import PackedBatch
from rollbook_learner.engines.meta_init import replace_data
from rollbook_learner.engines.sharded import ShardedEngine, ShardingUnit
from rollbook_learner.parallel import expert, pipeline, tensor
from rollbook_learner.parallel.causal_lm import ParallelCausalLM
from rollbook_learner.parallel.context import local_nodes
from rollbook_learner.parallel.mesh import ParallelDims

if TYPE_CHECKING:
    from rollbook_learner.settings import LearnerSettings


class FsdpEngine(ShardedEngine):
    def __init__(
        self,
        model: PreTrainedModel,
        embedder: VisionEmbedder | None,
        dtype: torch.dtype,
        settings: "LearnerSettings",
        ranks: ParallelDims,
    ) -> None:
        super().__init__(model, embedder, dtype, settings, ranks)
        for weight in model.parameters():
            replace_data(weight, torch.empty_like(weight, device="meta"))
        self._split()
        self._shard()
        self._allocate()

    def load_tensor(self, name: str, full: Tensor) -> None:
        self.tensors[name].detach().copy_(self._local_shard(name, full))

    def finish_loading(self) -> None:
        if self._settings.splits_model:
            self.lm = ParallelCausalLM(self.model, self._embedder, self.device, self.ranks)
            return
        with torch.no_grad(), self.autocast():
            self.lm = self._root(lambda: CausalLM(self.model, self._embedder, self.device))
        self._root.reshard()

    def forward_backward(
        self, batches: Sequence[list[PackedBatch]], loss_fn: LossFn, check_stop: Callable[[], None]
    ) -> None:
        if self.ranks.pp.size == 1:
            super().forward_backward(batches, loss_fn, check_stop)
        else:
            check_stop()  # only here are the stages at the same point
            self._run_pipeline(batches, loss_fn)
        self._root.reshard()  # or a later pass would use these weights, whatever came between

    def own_shard(self, name: str, moment: str | None = None) -> Shard | None:
        state = self._state(name, moment)
        if not isinstance(state, DTensor):  # a buffer, which every rank has whole
            return Shard.whole(name, state) if self.ranks.stage.index == 0 else None
        values, shape = state.to_local(), list(state.shape)
        if not values.numel() or (self._replica_count(name) > 1 and self.ranks.tp.index):
            return None
        start = list(state.__create_chunk_list__()[0].offsets)  # as torch's own checkpoints ask
        if self._is_expert(name):
            start[0] += self.ranks.experts.index * shape[0]
            shape[0] *= self.ranks.experts.size
        return Shard(name, values, Place(shape, start, values.shape), values.dtype)

    def _split(self) -> None:
        model, ranks, mesh = self.model, self.ranks, self.ranks.dense_mesh["tp"]
        if ranks.tp.size > 1 and len(self._decoder.embed_tokens.weight) % ranks.tp.size == 0:
            tensor.split_vocabulary(self._decoder.embed_tokens, model.lm_head, mesh)
            self.vocab_group = ranks.tp
        if ranks.pp.size > 1:
            pipeline.keep_stage(model, self._decoder, ranks.pp, self._vision_modules)
        if ranks.tp.size > 1:
            for layer in self._layers():
                tensor.split_layer(layer, mesh)
        self._experts = expert.experts_in(model) if ranks.experts.size > 1 else {}
        for module in self._experts.values():
            expert.split_experts(module, ranks.ep, ranks.tp)

    def _shard(self) -> None:
        self._root: Any = ShardingUnit()  # `fully_shard` adds methods to it
        self._root.model = self.model
        dense, sparse = self.ranks.dense_mesh["shard"], self.ranks.expert_mesh["expert_shard"]
        units = [(module, sparse) for module in self._experts.values()]
        units += [(module, dense) for module in (*self._layers(), self._root)]
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        for module, mesh in units:
            sharded = fully_shard(module, mesh=mesh, mp_policy=precision)
            # Each rank's loss is already its share of the whole.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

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
        self.tied_copies = self.tensors.keys() - held.keys()
        self._tied_across_stages = [
            n for n in self.parameters if not held.keys() >= set(self._aliases[n])
        ]

    def _forward(self, packed: list[PackedBatch], received: Tensor | None = None) -> Tensor:
        with self.computing():
            output: Tensor = self._root(self._run_stage, packed, received)
        return output

    def _run_stage(self, packed: list[PackedBatch], received: Tensor | None) -> Tensor:
        """Return scores on the last stage, and on any other the states to send on."""
        zero, lm, cp = self._zero_from_vision(), self.lm, self.ranks.cp
        if not isinstance(lm, ParallelCausalLM):
            return self._score_all(packed, [lm.tree_states(each.tree) for each in packed], zero)
        lengths = self._local_lengths(packed)
        inputs = [None] * len(packed) if received is None else received.split(lengths)
        states = [lm.stage_states(each.tree, x) for each, x in zip(packed, inputs, strict=True)]
        if self.ranks.pp.index < self.ranks.pp.size - 1:
            return (torch.cat(states) + zero).to(self.dtype)
        # Trained tokens gather at the ends of rows, so ranks share them out anew.
        states = [cp.all_reduce_grad(cp.all_gather(own, 0)) for own in states]
        return self._score_all(packed, states, zero)

    def _local_lengths(self, packed: list[PackedBatch]) -> list[int]:
        return [len(local_nodes(len(each.tree), self.ranks.cp)) for each in packed]

    def _run_pipeline(self, batches: Sequence[list[PackedBatch]], loss_fn: LossFn) -> None:
        pp, trains, width = self.ranks.pp, torch.is_grad_enabled(), self.lm.config.hidden_size
        is_first, is_last = pp.index == 0, pp.index == pp.size - 1
        downstream = pipeline.StageLink(self.ranks.downstream, 1, self.dtype, self.device)
        upstream = pipeline.StageLink(self.ranks.upstream, -1, self.dtype, self.device)
        in_flight: dict[int, tuple[Tensor | None, Tensor]] = {}
        for number, goes_forward in pipeline.schedule_1f1b(len(batches), pp):
            shape = sum(self._local_lengths(batches[number])), width
            if goes_forward:
                received = None if is_first else downstream.receive(shape).requires_grad_(trains)
                output = self._forward(batches[number], received)
                if is_last:
                    output = self._loss(number, output, loss_fn)
                else:
                    downstream.send(output)
                in_flight[number] = received, output
                continue
            received, output = in_flight.pop(number)
            if trains:
                gradient = None if is_last else upstream.receive(shape)
                if output.requires_grad:
                    output.backward(gradient)
                if received is not None:
                    assert received.grad is not None
                    upstream.send(received.grad)
        downstream.flush()
        upstream.flush()

    def _finish_gradients(self) -> Tensor:
        """Add up the gradients that several ranks have parts of, and return the norm."""
        squares = torch.zeros((), device=self.device, dtype=torch.float64)
        for name, gradient in self._gradients():
            if name in self._tied_across_stages:
                self.ranks.end_stages.all_reduce_in_place(gradient)
            if name.endswith(tensor.PARTIAL_GRADIENTS):
                self.ranks.tp.all_reduce_in_place(gradient)
            if name not in self.tied_copies:
                squares += gradient.norm().double().square() / self._replica_count(name)
        torch.distributed.all_reduce(squares)
        return squares.sqrt().float()

    def _gradients(self) -> Iterator[tuple[str, Tensor]]:
        for name, gradient in super()._gradients():
            assert isinstance(gradient, DTensor)
            yield name, gradient.to_local()

    def _replica_count(self, name: str) -> int:
        """How many of the stage's ranks hold each number of a tensor."""
        weight = self.tensors[name]
        assert isinstance(weight, DTensor)
        split = self.ranks.experts.size if self._is_expert(name) else 1
        return int(self.ranks.stage.size // (math.prod(weight.device_mesh.shape) * split))

    def _optimizer_group_key(self, weight: Tensor) -> Hashable:
        """The fused optimizer takes one mesh at a time."""
        assert isinstance(weight, DTensor)
        return weight.device_mesh

    def _is_expert(self, name: str) -> bool:
        return name.replace(".base_layer", "").rpartition(".")[0] in self._experts

    def _gather(self, name: str, part: Tensor) -> Tensor:
        full = part.full_tensor() if isinstance(part, DTensor) else part
        return self.ranks.experts.all_gather(full, 0) if self._is_expert(name) else full

    def _local_shard(self, name: str, full: Tensor) -> Tensor:
        like = self.tensors[name]
        if self._is_expert(name):
            full = full.chunk(self.ranks.experts.size)[self.ranks.experts.index]
        full = full.to(self.device)
        if not isinstance(like, DTensor):
            return full
        shard = distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
        return shard.clone()  # a view would keep the whole alive
