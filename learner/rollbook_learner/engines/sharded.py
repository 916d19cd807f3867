"""What FSDP and DeepSpeed have in common: every rank must run the same modules in one order."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_learner.engines.local import TrainEngine, names_by_weight
from rollbook_learner.engines.logprobs import PackedBatch
from rollbook_learner.parallel.mesh import ParallelDims


class Unit(nn.Module):
    """Weights that are gathered together, for as long as a function runs."""

    def forward(self, work: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return work(*arguments, **options)


class ShardedEngine(TrainEngine):
    """Each decoder layer is a unit, and all else is one that lasts for a whole micro-batch.

    So ranks may differ in how many pictures they encode, and how many chunks of logits they make.
    """

    ranks: ParallelDims

    def __init__(
        self, model: Any, embedder: VisionEmbedder | None, dtype: torch.dtype, ranks: ParallelDims
    ) -> None:
        self._aliases = names_by_weight(model)
        self._embedder, self._decoder = (
            embedder,
            embedder.family.decoder(model) if embedder else model.base_model,
        )
        tower = embedder.family.tower if embedder else "(?!)"
        self._vision = [name for name, _ in model.named_modules() if re.fullmatch(tower, name)]
        self._start(model, dtype, ranks)
        if self._trained_vision():
            # Or the backward pass would stop sooner on a rank that has no picture.
            model.get_input_embeddings().register_forward_hook(_ask_for_gradient)

    def assign(self, name: str, whole: Tensor) -> None:
        """Keep this rank's part of a tensor."""
        raise NotImplementedError

    def finish_loading(self) -> None:
        raise NotImplementedError

    def _layers(self) -> list[nn.Module]:
        """The members of the decoder's lists of modules, whatever they are called."""
        lists = (each for each in self._decoder.children() if isinstance(each, nn.ModuleList))
        return [layer for each in lists for layer in each if any(True for _ in layer.parameters())]

    def _touch_vision(self) -> Tensor:
        """Return a zero that gives vision weights a gradient, on a rank with no picture too.

        Made first, it is last in the backward pass, so those gradients come in a fixed order.
        """
        zero = torch.zeros(1, device=self.device)
        return sum((0 * weight.flatten()[:1].float() for weight in self._trained_vision()), zero)

    def _trained_vision(self) -> list[Tensor]:
        modules = map(self.model.get_submodule, self._vision)
        return [each for module in modules for each in module.parameters() if each.requires_grad]

    def _scored(self, passes: list[PackedBatch], states: list[Tensor], zero: Tensor) -> Tensor:
        """Return log-probs above entropies, and a last column of zeros that all else hangs on."""
        columns = []
        for each, its_states in zip(passes, states, strict=True):
            scores = torch.stack(self._score(each, its_states))
            if each.is_filler:
                zero = zero + 0 * scores.sum()
            else:
                columns.append(scores)
        return torch.cat([*columns, zero.expand(2, 1)], 1)


def _ask_for_gradient(_module: nn.Module, _inputs: Any, embeddings: Tensor) -> None:
    if torch.is_grad_enabled():
        embeddings.requires_grad_()
