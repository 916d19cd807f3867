"""The hook for a model whose attention is more than SDPA can express.

Gemma 2 caps its scores, and gpt-oss adds sinks. Transformers runs those in plain tensor code, which
keeps all nodes × nodes scores for the backward pass. Here a layer hands that code on with its
queries, so that `TreeAttention` can run it on one block and that block's path at a time.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from rollbook_core.models.kernels.attention import Attend, layer_options

NAME = "rollbook_eager"


def own_code(module: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]] | None:
    """Return the attention function of a model or a layer. Older architectures have none."""
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


def _forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    rollbook_attention: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if (code := own_code(module)) is None:
        raise ValueError(f"{type(module).__name__} has no attention function")
    if rollbook_attention and options.get("position_bias") is not None:
        raise ValueError("its attention takes a bias for the whole row")

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return code(module, query, key, value, mask, **options)[0]

    if rollbook_attention:
        layer = layer_options(query, options)._replace(own_code=kernel)
        return rollbook_attention(query, key, value, layer), None
    return kernel(query, key, value, attention_mask), None


AttentionInterface.register(NAME, _forward)
AttentionMaskInterface.register(NAME, eager_mask)
