"""Fusers turn the glimpse's attention to an image into a logit for each of its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rollbook_glimpse.design import PredictorConfig
from rollbook_glimpse.settings import Design

EPSILON = 1e-6
_ROTARY_BASE = 10_000.0


class ImageFeatures(NamedTuple):
    """An image, with a row for each token."""

    blocks: Sequence[Tensor]  # the chosen encoder blocks' outputs
    cells: Tensor  # row and column
    windows: Tensor  # which of the encoder's attention windows it is in


class Fuser(nn.Module):
    """AttnFuserV1, or without the encoder's blocks AttnFuserV2."""

    def __init__(self, predictor_config: PredictorConfig) -> None:
        super().__init__()
        design, sizes, depth = (
            predictor_config.design,
            predictor_config.sizes,
            predictor_config.selected_visual_layers,
        )
        width, self._design = design.attn_fuse_size, design
        self.entry = nn.Linear(len(predictor_config.selected_layers) * sizes.heads, width)
        self.conditions = nn.ModuleList(
            nn.Linear(sizes.visual_size, design.condition_size)
            for _ in depth
            if design.condition_size
        )
        self.blocks = nn.ModuleList(_Block(design) for _ in depth)
        supervised = len(depth) if design.deep_supervision else 1
        self.heads = nn.ModuleList(nn.Linear(width, 1) for _ in range(supervised))

    def forward(self, attention: Tensor, image: ImageFeatures) -> Tensor:
        """From [tokens, layers × heads] to [supervised heads, tokens]. The last one selects."""
        same_window = (
            None if self._design.attn_fuse_global else image.windows[:, None] == image.windows
        )
        states, outputs = self.entry(attention), []
        for number, block in enumerate(self.blocks):
            conditions = [self.conditions[number](image.blocks[number])] if self.conditions else []
            outputs.append(states := block(states, conditions, image.cells, same_window))
        pairs = zip(self.heads, outputs[-len(self.heads) :], strict=True)
        return torch.stack([head(output)[:, 0] for head, output in pairs])


class DummyFuser(nn.Module):
    def __init__(self, predictor_config: PredictorConfig) -> None:
        super().__init__()

    def forward(self, attention: Tensor, image: ImageFeatures) -> Tensor:
        # Softmax and exp differ by a factor, which the scaling removes.
        weights = attention.mean(-1).softmax(-1)
        spread = (weights.max() - weights.min()).clamp(min=torch.finfo(weights.dtype).tiny)
        return ((weights - weights.min()) / spread).logit(EPSILON)[None]


class _Block(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        width, joint = design.attn_fuse_size, design.attn_fuse_size + design.condition_size
        self._heads = design.attn_fuse_num_heads
        self._activation = getattr(nn.functional, design.attn_fuse_hidden_act)
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, EPSILON) for _ in range(2))
        self.query, self.key = (nn.Linear(joint, joint, bias=False) for _ in range(2))
        self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 2 * width) for _ in range(2))
        self.down = nn.Linear(2 * width, width)

    def forward(
        self, states: Tensor, conditions: list[Tensor], cells: Tensor, visible: Tensor | None
    ) -> Tensor:
        normed = self.attention_norm(states)
        joint = torch.cat([normed, *conditions], -1)
        query, key, value = (
            each.unflatten(-1, (self._heads, -1)).transpose(0, 1)[None]
            for each in (self.query(joint), self.key(joint), self.value(normed))
        )
        mixed = nn.functional.scaled_dot_product_attention(
            _rotated(query, cells), _rotated(key, cells), value, visible
        )
        states = states + self.output(mixed[0].transpose(0, 1).flatten(1))
        normed = self.mlp_norm(states)
        change: Tensor = self.down(self._activation(self.gate(normed)) * self.up(normed))
        return states + change


def _rotated(vectors: Tensor, cells: Tensor) -> Tensor:
    """Turn half of each vector's pairs by its row, and half by its column."""
    pairs = vectors.shape[-1] // 4
    frequencies = _ROTARY_BASE ** -(torch.arange(pairs, device=cells.device) / pairs)
    angles = (cells[..., None] * frequencies).flatten(1)
    cos, sin, (first, second) = angles.cos(), angles.sin(), vectors.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
