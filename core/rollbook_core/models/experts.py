"""Finding the parts of a mixture of experts. The driver imports this, so it needs no torch.

Transformers gives nearly every mixture one shape. A block has a router, named `gate` or `router`,
beside a module named `experts`. That module is called with the tokens' states, the [tokens, k]
experts that the router chose for them, and those experts' weights.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn
    from transformers import PreTrainedConfig

_EXPERTS = re.compile(r"(?P<layer>\D+\.(?P<number>\d+))(\..+)?\.experts")


@dataclass(frozen=True, eq=False)
class ExpertLayer:
    """A decoder layer that has experts."""

    number: int  # among all the decoder's layers, as vLLM counts too
    layer: "nn.Module"
    router: "nn.Module | None"
    experts: "nn.Module"


def count_experts(config: "PreTrainedConfig") -> int:
    """Return how many experts a layer chooses among; 0 for a dense model."""
    text = config.get_text_config()
    keys = ("num_experts", "num_local_experts", "n_routed_experts")
    return next((int(count) for key in keys if (count := getattr(text, key, 0))), 0)


def expert_layers(model: "nn.Module") -> list[ExpertLayer]:
    found = []
    for name, experts in model.named_modules():
        if match := _EXPERTS.fullmatch(name):
            layer, block = map(model.get_submodule, (match["layer"], name.rpartition(".")[0]))
            router = getattr(block, "gate", None) or getattr(block, "router", None)
            found.append(ExpertLayer(int(match["number"]), layer, router, experts))
    return found
