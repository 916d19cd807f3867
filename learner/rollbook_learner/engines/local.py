"""The base of every train engine, and the engine that has the whole model in one process.

`TrainEngine` is written for a model that is not sharded. The sharded engines override the steps
that differ, and there every rank must make the same calls in the same order.

A forward pass returns *scores*, a [2, tokens + 1] tensor of log-probs above entropies. The last
column is zero, but under sharding it is attached to the graph. A rank whose micro-batch has no
trained token takes that zero for its loss, and so still joins in the backward pass.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollbook_core.models.causal_lm import CausalLM, pick_device
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.weights.model_files import tensor_aliases
from rollbook_core.weights.shards import Shard
from rollbook_learner.engines.activations import offloading
from rollbook_learner.engines.logprobs import UNSPLIT, PackedBatch, token_logprobs
from rollbook_learner.parallel.mesh import Ranks

if TYPE_CHECKING:
    from rollbook_learner.settings import LearnerSettings

MOMENTS = ("exp_avg", "exp_avg_sq")
# Given a micro-batch's number, log-probs and entropies, it returns the loss, if there is one.
LossFn = Callable[[int, Tensor, Tensor], Tensor | None]


class TrainEngine:
    lm: CausalLM
    tensors: dict[str, Tensor]  # what a saved model has, each under one name
    tied_copies: Set[str] = frozenset()  # tensors that another pipeline stage saves
    vocab_group = UNSPLIT  # the ranks that split the vocabulary
    chunk_size, offloads = 512, False
    _head_is_frozen = False  # and whole, in this process

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, ranks: Ranks) -> None:
        self.model, self.dtype, self.ranks, self.device = model, dtype, ranks, pick_device()

    @property
    def parameters(self) -> dict[str, Tensor]:
        """Those that are trained."""
        return {name: value for name, value in self.tensors.items() if value.requires_grad}

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with self.autocast(), offloading() if self.offloads else nullcontext():
            yield

    def forward_backward(
        self, batches: Sequence[list[PackedBatch]], loss_fn: LossFn, check_stop: Callable[[], None]
    ) -> None:
        """Score micro-batches. Unless gradients are off, add those of their losses."""
        for number, packed in enumerate(batches):
            check_stop()
            loss = self._loss(number, self._forward(packed), loss_fn)
            if torch.is_grad_enabled():
                self._backward(loss, number == len(batches) - 1)

    def make_optimizer(self, settings: "LearnerSettings") -> None:
        self.optimizer = self._adamw(settings)

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad()

    def optimizer_step(self, learning_rate: float, max_norm: float | None) -> float:
        """Clip, and step unless the gradient is not finite. Return its norm."""
        norm = self._finish_gradients()
        if norm.isfinite():
            if max_norm is not None and norm > max_norm:
                for _, gradient in self._gradients():
                    gradient.mul_(max_norm / (norm + 1e-6))
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
        return norm.item()

    def full_tensor(self, name: str) -> Tensor:
        """Return a tensor whole, gathering it if it is sharded."""
        return self._gather(name, self.tensors[name].detach())

    def own_shard(self, name: str, moment: str | None = None) -> Shard | None:
        """Return a view of this rank's part of a tensor, or of one of Adam's moments for it.

        A stage's ranks return each number once between them, and pass no message to do so.
        """
        return Shard.whole(name, self._state(name, moment))

    def step_count(self, name: str) -> Tensor | None:
        step: Tensor | None = self.optimizer.state.get(self.tensors[name], {}).get("step")
        return step

    def load_optimizer_state(self, name: str, moments: dict[str, Tensor]) -> None:
        state = {key: self._local_shard(name, moments[key]) for key in MOMENTS}
        step = moments["step"].to(self.device, copy=True)
        self.optimizer.state[self.tensors[name]] = state | {"step": step}

    def _forward(self, packed: list[PackedBatch]) -> Tensor:
        """Return a micro-batch's scores."""
        with self.computing():
            scores = [
                torch.stack(self._logprobs_and_entropies(p, self.lm.tree_states(p.tree)))
                for p in packed
            ]
        return nn.functional.pad(torch.cat(scores, 1), (0, 1))

    def _logprobs_and_entropies(self, batch: PackedBatch, states: Tensor) -> tuple[Tensor, Tensor]:
        """Context-parallel ranks each score some of the tokens, and all get every result."""
        cp, lm, chunk_size = self.ranks.cp, self.lm, self.chunk_size
        if cp.size == 1:
            return token_logprobs(
                lm, batch, states, chunk_size, self.vocab_group, head_is_frozen=self._head_is_frozen
            )
        is_ours = np.unique(batch.logit_keys, return_inverse=True)[1] % cp.size == cp.index
        # A rank with no token scores the first and discards it, to keep the same graph.
        indices, weight = (np.flatnonzero(is_ours), 1) if is_ours.any() else (np.array([0]), 0)
        own = token_logprobs(lm, batch.select(indices), states, chunk_size, self.vocab_group)
        scores = torch.zeros((2, len(is_ours)), device=self.device)
        scores = scores.index_add(1, lm.tensor(indices), weight * torch.stack(own))
        logprobs, entropies = cp.all_reduce(scores)
        return logprobs, entropies

    def _loss(self, number: int, scores: Tensor, loss_fn: LossFn) -> Tensor:
        has_tokens = scores.shape[1] > 1
        loss = loss_fn(number, scores[0, :-1], scores[1, :-1].detach()) if has_tokens else None
        if loss is None:
            return scores[0, -1]
        # 0 × inf is NaN: a loss that is not finite spoils the gradient, where every rank notices.
        return (loss + scores[0, -1]) * (1 + 0 * loss.detach())

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()

    def _gradients(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.parameters.items():
            if weight.grad is None:  # as under ZeRO, which cannot leave a weight out of a step
                weight.grad = torch.zeros_like(weight)
            yield name, weight.grad

    def _finish_gradients(self) -> Tensor:
        """Complete the gradients, and return their norm."""
        return nn.utils.get_total_norm([gradient for _, gradient in self._gradients()])

    def _adamw(self, settings: "LearnerSettings") -> torch.optim.AdamW:
        groups: dict[Hashable, dict[str, Any]] = {}
        for weight in self.parameters.values():
            decay = settings.weight_decay if weight.ndim > 1 else 0.0
            key = decay, self._optimizer_group_key(weight)
            groups.setdefault(key, {"params": [], "weight_decay": decay})["params"].append(weight)
        betas = settings.adam_beta1, settings.adam_beta2
        listed = [*groups.values()] or [{"params": []}]  # a stage may have nothing to train
        return torch.optim.AdamW(
            listed, settings.learning_rate, betas, settings.adam_epsilon, fused=True
        )

    def _optimizer_group_key(self, weight: Tensor) -> Hashable:
        return None

    def _state(self, name: str, moment: str | None) -> Tensor:
        tensor = self.tensors[name]
        return (self.optimizer.state[tensor][moment] if moment else tensor).detach()

    def _gather(self, name: str, part: Tensor) -> Tensor:
        return part

    def _local_shard(self, name: str, full: Tensor) -> Tensor:
        return full.to(self.device, copy=True)


class LocalEngine(TrainEngine):
    def __init__(
        self, model: PreTrainedModel, embedder: VisionEmbedder | None, dtype: torch.dtype
    ) -> None:
        super().__init__(model, dtype, Ranks())
        self.lm = CausalLM(model, embedder)
        state = model.state_dict(keep_vars=True)
        self.tensors = {name: state[name] for name in tensor_aliases(model)}
        if isinstance(head := model.get_output_embeddings(), nn.Linear):
            self._head_is_frozen = not any(each.requires_grad for each in head.parameters())
