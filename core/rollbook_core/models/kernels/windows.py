"""Attention within the windows of a Qwen vision encoder, with one call for each size of window.

Transformers makes a call for each window of an image and each frame of a clip, in every layer.
But all windows have one size, except those along the right and the lower edge.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from rollbook_core.models.kernels.attention import NAME, LayerOptions


class WindowAttention:
    """The patches are in one row, a window after another. Each sees its own window alone."""

    def __init__(self, lengths: NDArray[np.int64], device: torch.device) -> None:
        sizes, counts = np.unique(lengths[lengths > 0], return_counts=True)
        self._sizes, self._totals = sizes.tolist(), (sizes * counts).tolist()
        order = np.argsort(np.repeat(lengths, lengths), kind="stable")
        self._by_size = torch.tensor(order, device=device)
        self._back = self._by_size.argsort()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
        batches = zip(*map(self._batches, (query, key, value)), strict=True)
        attended = (sdpa(q, k, v, scale=layer.scale) for q, k, v in batches)
        outputs = [each.transpose(1, 2).flatten(0, 1) for each in attended]
        if len(outputs) == 1:
            return outputs[0][None]
        return torch.cat(outputs).index_select(0, self._back)[None]

    def _batches(self, entries: Tensor) -> list[Tensor]:
        """From [1, heads, patches, width] to [windows, heads, size, width] for each size."""
        patches = entries[0].transpose(0, 1)
        if len(self._sizes) > 1:
            patches = patches.index_select(0, self._by_size)
        parts = zip(patches.split(self._totals), self._sizes, strict=True)
        return [part.unflatten(0, (-1, size)).transpose(1, 2) for part, size in parts]


def batch_windows(layer: nn.Module) -> None:
    """Have an attention layer take its patches for one window, and hand them all to us."""
    layer.register_forward_pre_hook(_as_one_window, with_kwargs=True)


def _as_one_window(
    layer: Any, arguments: tuple[Tensor, ...], options: dict[str, Any]
) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    if layer.config._attn_implementation != NAME or "rollbook_attention" in options:
        return arguments, options
    bounds = options["cu_seqlens"].cpu()
    attend = WindowAttention(bounds.diff().numpy(), options["cu_seqlens"].device)
    return arguments, options | {"cu_seqlens": bounds[[0, -1]], "rollbook_attention": attend}
