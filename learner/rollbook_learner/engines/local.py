"""A model as one process holds it: running it, updating it, and reading its tensors.

FSDP and DeepSpeed subclass this. There every rank must make the same calls in the same order.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollbook_core.models.causal_lm import CausalLM, pick_device
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_learner.engines.activations import offloading
from rollbook_learner.engines.logprobs import WHOLE, PackedBatch, token_logprobs
from rollbook_learner.parallel.mesh import Ranks
from rollbook_learner.settings import LearnerSettings

MOMENTS = ("exp_avg", "exp_avg_sq")
# Given a micro-batch's number, log-probs and entropies, it returns any loss.
LossFn = Callable[[int, Tensor, Tensor], Tensor | None]


def names_by_weight(model: Any) -> dict[str, list[str]]:
    """Return every name of each stored tensor, by its first. Tied weights have two."""
    found: dict[int, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        found.setdefault(id(value), []).append(name)
    return {names[0]: names for names in found.values()}


class TrainEngine:
    tensors: dict[str, Tensor]  # what a saved model has, each under one name
    borrowed: Any = frozenset[str]()  # copies of tensors that another stage saves
    vocabulary = WHOLE
    chunk_size, offloads = 512, False
    _head_is_frozen = False  # and whole, in this process

    def __init__(self, model: Any, embedder: VisionEmbedder | None, dtype: torch.dtype) -> None:
        self._start(model, dtype, Ranks())
        self.network = CausalLM(model, embedder)
        stored = model.state_dict(keep_vars=True)
        self.tensors = {name: stored[name] for name in names_by_weight(model)}
        if isinstance(head := model.get_output_embeddings(), nn.Linear):
            self._head_is_frozen = not any(each.requires_grad for each in head.parameters())

    @property
    def parameters(self) -> dict[str, Any]:
        """Those that are trained."""
        return {name: value for name, value in self.tensors.items() if value.requires_grad}

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with self.autocast(), offloading() if self.offloads else nullcontext():
            yield

    def forward_backward(
        self, batches: Sequence[list[PackedBatch]], loss_fn: LossFn, check: Callable[[], None]
    ) -> None:
        """Score micro-batches. Unless gradients are off, add those of their losses."""
        for number, passes in enumerate(batches):
            check()
            loss = self._loss(number, self._forward(passes), loss_fn)
            if torch.is_grad_enabled():
                self._backward(loss, number == len(batches) - 1)

    def make_optimizer(self, settings: LearnerSettings) -> None:
        self.optimizer = self._adamw(settings)

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad()

    def optimizer_step(self, rate: float, limit: float | None) -> float:
        """Clip, and step unless the gradient is not finite. Return its norm."""
        norm = self._finish_gradients()
        if norm.isfinite():
            if limit is not None and norm > limit:
                for _, gradient in self._gradients():
                    gradient.mul_(limit / (norm + 1e-6))
            for group in self.optimizer.param_groups:
                group["lr"] = rate
            self.optimizer.step()
        return norm.item()

    def size_of(self, name: str) -> int:
        return self.tensors[name].numel()

    def whole(self, name: str) -> Tensor:
        return self._whole_of(name, self.tensors[name].detach())

    def moments(self, name: str) -> dict[str, Tensor]:
        state = self.optimizer.state.get(self.tensors[name], {})
        return {k: self._whole_of(name, v) if k in MOMENTS else v for k, v in state.items()}

    def assign_moments(self, name: str, moments: dict[str, Tensor]) -> None:
        state = {key: self._part_of(name, moments[key]) for key in MOMENTS}
        step = moments["step"].to(self.device, copy=True)
        self.optimizer.state[self.tensors[name]] = state | {"step": step}

    def _start(self, model: Any, dtype: torch.dtype, ranks: Ranks) -> None:
        self.model, self.dtype, self.ranks, self.device = model, dtype, ranks, pick_device()

    def _forward(self, passes: list[PackedBatch]) -> Tensor:
        """Return log-probs above entropies, and a last column of zeros."""
        with self.computing():
            scores = [torch.stack(self._score(p, self.network.tree_states(p.tree))) for p in passes]
        return nn.functional.pad(torch.cat(scores, 1), (0, 1))

    def _score(self, work: PackedBatch, states: Tensor) -> tuple[Tensor, Tensor]:
        """Context-parallel ranks each score some of the tokens, and all get every result."""
        cp, network = self.ranks.cp, self.network
        if cp.size == 1:
            size, is_frozen = self.chunk_size, self._head_is_frozen
            return token_logprobs(
                network, work, states, size, self.vocabulary, head_is_frozen=is_frozen
            )
        own = np.unique(work.sites, return_inverse=True)[1] % cp.size == cp.index
        places = np.flatnonzero(own) if own.any() else np.zeros(1, np.int64)
        found = token_logprobs(network, work.only(places), states, self.chunk_size, self.vocabulary)
        spread = torch.zeros((2, len(own)), device=self.device)
        spread = spread.index_add(1, network.tensor(places), torch.stack(found) * bool(own.any()))
        logprobs, entropies = cp.total(spread)
        return logprobs, entropies

    def _loss(self, number: int, scores: Tensor, loss_fn: LossFn) -> Tensor:
        has_tokens = scores.shape[1] > 1
        loss = loss_fn(number, scores[0, :-1], scores[1, :-1].detach()) if has_tokens else None
        if loss is None:
            return scores[0, -1]
        # A loss that is not finite spoils the gradient, which is where every rank will notice.
        return (loss + scores[0, -1]) * (1 + 0 * loss.detach())

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()

    def _gradients(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.parameters.items():
            if weight.grad is None:  # as under ZeRO, which cannot leave a weight out of a step
                weight.grad = torch.zeros_like(weight)
            yield name, weight.grad

    def _finish_gradients(self) -> Tensor:
        return nn.utils.get_total_norm([gradient for _, gradient in self._gradients()])

    def _adamw(self, settings: LearnerSettings) -> torch.optim.AdamW:
        groups: dict[Any, dict[str, Any]] = {}
        for weight in self.parameters.values():
            decay = settings.weight_decay if weight.ndim > 1 else 0.0
            group = {"params": [], "weight_decay": decay}
            groups.setdefault((decay, self._kind(weight)), group)["params"].append(weight)
        betas = settings.adam_beta1, settings.adam_beta2
        listed = [*groups.values()] or [{"params": []}]  # a stage may have nothing to train
        return torch.optim.AdamW(
            listed, settings.learning_rate, betas, settings.adam_epsilon, fused=True
        )

    def _kind(self, weight: nn.Parameter) -> Any:
        return None

    def _whole_of(self, name: str, part: Tensor) -> Tensor:
        return part

    def _part_of(self, name: str, whole: Tensor) -> Tensor:
        return whole.to(self.device, copy=True)
