"""What FSDP and DeepSpeed have in common: every rank must run the same modules in one order.

Running a sharded module gathers its weights from all ranks, so a rank that skipped one would leave
the others waiting. But ranks differ in how many pictures they encode and how many chunks of logits
they make. So each decoder layer is a unit that is gathered by itself, and everything else is one
root unit, which stays gathered for a whole micro-batch.
"""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollbook_core.models.layers import decoder_layers, text_decoder
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_learner.engines.local import TrainEngine, tensor_aliases
from rollbook_learner.engines.logprobs import PackedBatch
from rollbook_learner.parallel.mesh import ParallelDims

if TYPE_CHECKING:
    from rollbook_learner.settings import LearnerSettings

T = TypeVar("T")


class ShardingUnit(nn.Module):
    """Weights that are gathered together, for as long as a function runs."""

    def forward(self, function: Callable[..., T], *arguments: object, **options: object) -> T:
        return function(*arguments, **options)


class ShardedEngine(TrainEngine):
    """It is given a model without weights. Call `load_tensor` for each, then `finish_loading`."""

    ranks: ParallelDims

    def __init__(
        self,
        model: PreTrainedModel,
        embedder: VisionEmbedder | None,
        dtype: torch.dtype,
        settings: "LearnerSettings",
        ranks: ParallelDims,
    ) -> None:
        super().__init__(model, dtype, ranks)
        self._settings, self._embedder, self._aliases = settings, embedder, tensor_aliases(model)
        self._decoder = text_decoder(model)
        self._vision_modules = [
            name
            for name, _ in model.named_modules()
            if embedder and re.fullmatch(embedder.family.tower, name)
        ]
        if self._trained_vision():
            # Or the backward pass would stop sooner on a rank that has no picture.
            model.get_input_embeddings().register_forward_hook(_ask_for_gradient)

    def load_tensor(self, name: str, full: Tensor) -> None:
        """Keep this rank's part of a tensor."""
        raise NotImplementedError

    def finish_loading(self) -> None:
        raise NotImplementedError

    def _layers(self) -> list[nn.Module]:
        return decoder_layers(self.model)

    def _zero_from_vision(self) -> Tensor:
        """Return a zero that gives vision weights a gradient, on a rank with no picture too.

        Made first, it is last in the backward pass, so those gradients come in a fixed order.
        """
        zero = torch.zeros(1, device=self.device)
        return sum((0 * weight.flatten()[:1].float() for weight in self._trained_vision()), zero)

    def _trained_vision(self) -> list[Tensor]:
        modules = map(self.model.get_submodule, self._vision_modules)
        return [each for module in modules for each in module.parameters() if each.requires_grad]

    def _score_all(self, packed: list[PackedBatch], states: list[Tensor], zero: Tensor) -> Tensor:
        """Return a micro-batch's scores. Fillers reach the loss only through the last column."""
        columns = []
        for each, its_states in zip(packed, states, strict=True):
            scores = torch.stack(self._logprobs_and_entropies(each, its_states))
            if each.is_filler:
                zero = zero + 0 * scores.sum()
            else:
                columns.append(scores)
        return torch.cat([*columns, zero.expand(2, 1)], 1)


def _ask_for_gradient(_module: nn.Module, _inputs: object, embeddings: Tensor) -> None:
    if torch.is_grad_enabled():
        embeddings.requires_grad_()
