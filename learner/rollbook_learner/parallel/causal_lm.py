"""A `CausalLM` of which this rank runs some layers, heads or tokens."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.fast_paths import (
    CHUNKED_LOGITS,
    PREFIX_SHARING,
    SLIDING_ATTENTION,
    TREE_ATTENTION,
)
from rollbook_core.models.kernels import attention
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_learner.parallel.context import local_nodes, ulysses_attention
from rollbook_learner.parallel.mesh import Ranks


class ParallelCausalLM(CausalLM):
    def __init__(
        self,
        model: PreTrainedModel,
        embedder: VisionEmbedder | None,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        super().__init__(model, embedder, device)

    def stage_states(self, tree: PrefixTree, received: Tensor | None) -> Tensor:
        """Return the states of this rank's nodes after its layers, from the previous stage's."""
        cp = self._ranks.cp
        nodes = local_nodes(len(tree), cp)[None]
        if received is None:
            inputs = self.inputs(tree, nodes)
        else:
            if self.embedder and tree.pictures:
                positions = self.embedder.positions(tree, nodes).to(self.device)
            else:
                positions = self.tensor(tree.positions[nodes])
            inputs = {"tokens": None, "inputs_embeds": received[None], "position_ids": positions}
        if cp.size == 1:
            return self.states_from(inputs, tree)
        attend = ulysses_attention(self.tree_attention(tree), len(tree), cp)
        return self.attended_states(inputs, attend)

    def _detect_capabilities(self) -> None:
        """A stage cannot be tried alone, so only architectures known to pass are split."""
        self.model.set_attn_implementation(attention.NAME)
        for path in (CHUNKED_LOGITS, TREE_ATTENTION, PREFIX_SHARING):
            self.decide(path, None)
        if self._window:
            self.decide(SLIDING_ATTENTION, None)
