"""A decoder's inputs for tokens among which there are pictures."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.prefix_tree import Indices, PrefixTree
from rollbook_core.models.vision.families import Family
from rollbook_core.models.vision.feature_cache import FeatureCache
from rollbook_core.models.vision.images import Read, from_png
from rollbook_core.models.vision.placeholders import runs_of
from rollbook_core.types import Ids, MediaItem


class VisionEmbedder:
    def __init__(
        self, family: Family, read: Read, keeps: Literal["states", "features"] | None, gib: float
    ) -> None:
        """It `keeps` the encoder's states, or the mergers' features, until `cache` is cleared."""
        self.family, self._read, self._keeps = family, read, keeps
        self.cache = FeatureCache(int(gib * 2**30))

    def inputs(self, model: Any, tree: PrefixTree, nodes: Indices) -> dict[str, Any]:
        """Return the decoder's arguments for [rows, length] nodes of a tree."""
        tokens, device = tree.tokens[nodes], model.device
        embeddings = model.get_input_embeddings()(torch.tensor(tokens.clip(0), device=device))
        inputs = {"tokens": None, "position_ids": self.positions(tree, nodes).to(device)}
        if (seen := tokens < 0).any():
            features = self._features_at(model, tree, nodes[seen]).to(embeddings.dtype)
            mask = torch.tensor(seen, device=device)
            embeddings = embeddings.masked_scatter(mask[..., None], features[0])
            if len(features) > 1:
                deeper = {"visual_pos_masks": mask, "deepstack_visual_embeds": list(features[1:])}
                return inputs | deeper | {"inputs_embeds": embeddings}
        return inputs | {"inputs_embeds": embeddings}

    def shift_after(self, tokens: Ids, pictures: Sequence[MediaItem]) -> int:
        """Return how far the positions of later tokens are from their places."""
        if not self.family.has_grid_positions:
            return 0
        return int(self._grid_positions(tokens, pictures).max()) + 1 - len(tokens)

    def positions(self, tree: PrefixTree, nodes: Indices) -> Tensor:
        if not self.family.has_grid_positions:
            return torch.tensor(tree.positions[nodes])
        # Plain places come first: the model builds its masks from those.
        positions = np.tile(tree.positions, (4, 1))
        for path in tree.paths:
            positions[1:, path] = self._grid_positions(tree.tokens[path], tree.pictures)
        return torch.tensor(positions[:, nodes])

    def _grid_positions(self, tokens: Ids, pictures: Sequence[MediaItem]) -> Indices:
        """Text goes on from the largest position before it, as in Qwen's papers and in vLLM."""
        positions = np.tile(np.arange(len(tokens)), (3, 1))
        for start, length, place in runs_of(tokens, pictures):
            offsets = self.family.run_positions(pictures[place])
            positions[:, start : start + length] = positions[0, start] + offsets
            positions[:, start + length :] += offsets.max() + 1 - length
        return positions

    def _features_at(self, model: Any, tree: PrefixTree, nodes: Indices) -> Tensor:
        """Return [levels, nodes, width] features, encoding each picture once."""
        marks, by_mark = tree.tokens[nodes], {each.mark: each for each in tree.pictures}
        ranks, lines = _ranks(tree)[nodes], np.zeros(len(nodes), np.int64)
        blocks: list[Tensor] = []
        for mark in np.unique(marks).tolist():
            before = sum(block.shape[1] for block in blocks)
            blocks.append(self._features(model, by_mark[mark]))
            # A picture may be shown more than once.
            lines[marks == mark] = before + ranks[marks == mark] % blocks[-1].shape[1]
        return torch.cat(blocks, dim=1)[:, torch.tensor(lines, device=model.device)]

    def _features(self, model: Any, picture: MediaItem) -> Tensor:
        def encode() -> Tensor:
            return self.family.encode(model, self._pixels(model, picture))

        if self._keeps == "features":
            return self.cache.get(picture.mark, lambda: self.family.merge(model, encode()))
        states = self.cache.get(picture.mark, encode) if self._keeps else encode()
        return self.family.merge(model, states)

    def _pixels(self, model: Any, picture: MediaItem) -> dict[str, Tensor]:
        pixels = self.family.pixels(picture, from_png(self._read(picture.digest), picture.size))
        return {name: value.to(model.device) for name, value in pixels.items()}


def _ranks(tree: PrefixTree) -> Indices:
    """Return, for each mark, how many equal ones come before it in its sequence."""
    ranks = np.zeros(len(tree), np.int64)
    for path in tree.paths:
        tokens = tree.tokens[path]
        for mark in np.unique(tokens[tokens < 0]):
            ranks[path[tokens == mark]] = np.arange((tokens == mark).sum())
    return ranks
