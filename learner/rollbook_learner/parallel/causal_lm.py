"""A network of which this rank runs some layers, heads or tokens."""

from typing import Any

from torch import Tensor

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.kernels import attention
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_learner.parallel.context import across_ranks, own_nodes
from rollbook_learner.parallel.mesh import Ranks


class SplitNetwork(CausalLM):
    def __init__(
        self, model: Any, embedder: VisionEmbedder | None, device: Any, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        super().__init__(model, embedder, device)

    def own_states(self, tree: PrefixTree, received: Tensor | None) -> Tensor:
        """Return the states of this rank's nodes after its layers, from the last stage's."""
        cp = self._ranks.cp
        nodes = own_nodes(len(tree), cp)[None]
        if received is None:
            inputs = self.inputs(tree, nodes)
        else:
            embedder = self.embedder if tree.pictures else None
            places = (
                embedder.positions(tree, nodes) if embedder else self.tensor(tree.positions[nodes])
            )
            inputs = {"tokens": None, "inputs_embeds": received[None]}
            inputs["position_ids"] = places.to(self.device)
        if cp.size == 1:
            return self.states_from(inputs, tree)
        attend = across_ranks(attention.for_tree(tree, self.device), len(tree), cp)
        return self.attended_states(inputs, attend)

    def _find_abilities(self) -> None:
        """A stage cannot be tried alone, so only architectures known to pass are split."""
        self.model.set_attn_implementation(attention.NAME)
        self._splits = self._shares = self.takes_callback = True
