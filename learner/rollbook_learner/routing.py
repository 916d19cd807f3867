"""How evenly a mixture of experts spreads its tokens."""

from functools import partial

import numpy as np
import torch

from rollbook_learner.parallel.expert import experts_in
from rollbook_learner.parallel.mesh import Ranks


class RouterStats:
    def __init__(self, model: torch.nn.Module, num_experts: int) -> None:
        self._num_experts = num_experts
        self._counts: dict[str, torch.Tensor] = {}
        for name, module in experts_in(model).items():
            module.register_forward_pre_hook(partial(self._count, name))

    def report(self, ranks: Ranks) -> dict[str, float]:
        """Describe the tokens that were trained on since the last call."""
        own, self._counts = {name: n.cpu().numpy() for name, n in self._counts.items()}, {}
        by_layer: dict[str, np.ndarray] = {}
        for counts in ranks.all_gather_object(own):
            by_layer |= {name: by_layer.get(name, 0) + each for name, each in counts.items()}
        loads = np.array([counts / counts.mean() for counts in by_layer.values()])
        return {"router/max_load": loads.max(), "router/idle_experts": (loads == 0).mean()}

    def _count(self, name: str, _module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            chosen = inputs[1].flatten().bincount(minlength=self._num_experts)
            self._counts[name] = self._counts.get(name, 0) + chosen
