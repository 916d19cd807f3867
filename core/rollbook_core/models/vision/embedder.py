"""A decoder's inputs for tokens among which there are pictures.

A vision-language model's own forward pass takes padded rows and encodes every image in each. Here
the tower and the decoder are run apart, so that a prefix tree can be used and a picture is encoded
once, however many rows show it. Its features then replace the embeddings at its placeholder ids.
What frozen modules have computed is cached between passes.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from rollbook_core.models.prefix_tree import Indices, PrefixTree
from rollbook_core.models.vision.families import Family
from rollbook_core.models.vision.images import Frames, Read, from_png
from rollbook_core.models.vision.placeholders import runs_of
from rollbook_core.types import Ids, MediaItem, derive_seed

if TYPE_CHECKING:
    from transformers import PreTrainedModel


ModelInputs = dict[str, Any]  # keyword arguments of `CausalLM.body`


class FeatureCache:
    """What frozen vision modules made of recent pictures, by placeholder id or by frame."""

    def __init__(self, max_bytes: int) -> None:
        from cachetools import LRUCache  # which a text model does without

        self._lru = LRUCache[int, Tensor](max_bytes, getsizeof=lambda tensor: tensor.nbytes)

    @property
    def bytes(self) -> int:
        return int(self._lru.currsize)

    def find(self, key: int) -> Tensor | None:
        return self._lru.get(key)

    def get(self, key: int, compute: Callable[[], Tensor]) -> Tensor:
        if (features := self.find(key)) is None:
            with torch.no_grad():
                features = compute()
            self.add(key, features)
        return features

    def add(self, key: int, features: Tensor) -> None:
        if features.nbytes <= self._lru.maxsize:
            self._lru[key] = features

    def clear(self) -> None:
        self._lru.clear()


class VisionEmbedder:
    def __init__(
        self, family: Family, read: Read, keeps: Literal["states", "features"] | None, gib: float
    ) -> None:
        """It `keeps` the encoder's states, or the mergers' features, until `cache` is cleared."""
        self.family, self._read, self._cached_stage = family, read, keeps
        self.cache = FeatureCache(int(gib * 2**30))

    def inputs(self, model: "PreTrainedModel", tree: PrefixTree, nodes: Indices) -> ModelInputs:
        """Return the decoder's arguments for [rows, length] nodes of a tree."""
        tokens, device = tree.tokens[nodes], model.device
        embeddings = model.get_input_embeddings()(torch.tensor(tokens.clip(0), device=device))
        inputs = {"tokens": None, "position_ids": self.positions(tree, nodes).to(device)}
        if (is_placeholder := tokens < 0).any():
            features = self._features_at(model, tree, nodes[is_placeholder]).to(embeddings.dtype)
            mask = torch.tensor(is_placeholder, device=device)
            embeddings = embeddings.masked_scatter(mask[..., None], features[0])
            if len(features) > 1:
                deepstack = {
                    "visual_pos_masks": mask,
                    "deepstack_visual_embeds": list(features[1:]),
                }
                return inputs | deepstack | {"inputs_embeds": embeddings}
        return inputs | {"inputs_embeds": embeddings}

    def shift_after(self, tokens: Ids, pictures: Sequence[MediaItem]) -> int:
        """Return what to add to a later token's index to get its position id."""
        if not self.family.has_grid_positions:
            return 0
        return int(self._grid_positions(tokens, pictures).max()) + 1 - len(tokens)

    def positions(self, tree: PrefixTree, nodes: Indices) -> Tensor:
        if not self.family.has_grid_positions:
            return torch.tensor(tree.positions[nodes])
        # Plain positions come before time, row and column: the model builds masks from them.
        positions = np.tile(tree.positions, (4, 1))
        for path in tree.paths:
            positions[1:, path] = self._grid_positions(tree.tokens[path], tree.pictures)
        return torch.tensor(positions[:, nodes])

    def _grid_positions(self, tokens: Ids, pictures: Sequence[MediaItem]) -> Indices:
        """Text goes on from the largest position before it, as in Qwen's papers and in vLLM."""
        positions = np.tile(np.arange(len(tokens)), (3, 1))
        for start, length, index in runs_of(tokens, pictures):
            offsets = self.family.run_positions(pictures[index])
            positions[:, start : start + length] = positions[0, start] + offsets
            positions[:, start + length :] += offsets.max() + 1 - length
        return positions

    def _features_at(self, model: "PreTrainedModel", tree: PrefixTree, nodes: Indices) -> Tensor:
        """Return [levels, nodes, width] features, encoding each picture once."""
        ids, pictures = tree.tokens[nodes], {each.placeholder_id: each for each in tree.pictures}
        occurrences, rows = _occurrences(tree)[nodes], np.zeros(len(nodes), np.int64)
        blocks: list[Tensor] = []
        for placeholder_id in np.unique(ids).tolist():
            offset = sum(block.shape[1] for block in blocks)
            blocks.append(self._features(model, pictures[placeholder_id]))
            own = ids == placeholder_id
            # A picture may be shown more than once.
            rows[own] = offset + occurrences[own] % blocks[-1].shape[1]
        return torch.cat(blocks, dim=1)[:, torch.tensor(rows, device=model.device)]

    def _features(self, model: "PreTrainedModel", picture: MediaItem) -> Tensor:
        def encode(frames: Frames) -> Tensor:
            states = self.family.encode(model, self._pixels(model, picture, frames))
            return self.family.merge(model, states) if self._cached_stage == "features" else states

        if not self._cached_stage:
            encoded = encode(self._frames(picture))
        elif picture.times and self.family.encodes_frames_apart:
            encoded = self._cached_by_frame(picture, encode)
        else:
            encoded = self.cache.get(picture.placeholder_id, lambda: encode(self._frames(picture)))
        return encoded if self._cached_stage == "features" else self.family.merge(model, encoded)

    @torch.no_grad()
    def _cached_by_frame(self, clip: MediaItem, encode: Callable[[Frames], Tensor]) -> Tensor:
        """Encode only the frames that are new: still scenes and overlapping crops repeat theirs.

        The clip's own entry in the cache lists the keys of its frames.
        """
        frames = functools.cache(lambda: self._frames(clip))
        keys = self.cache.get(clip.placeholder_id, lambda: _frame_keys(frames())).tolist()
        found = {key: kept for key in keys if (kept := self.cache.find(key)) is not None}
        missing = {key: index for index, key in enumerate(keys) if key not in found}
        axis = 1 if self._cached_stage == "features" else 0
        if missing:
            parts = encode(frames()[list(missing.values())]).chunk(len(missing), axis)
            for key, part in zip(missing, parts, strict=True):
                found[key] = part.clone()  # a view would keep all the others in memory
                self.cache.add(key, found[key])
        return torch.cat([found[key] for key in keys], axis)

    def _frames(self, picture: MediaItem) -> Frames:
        return from_png(self._read(picture.digest), picture.size)

    def _pixels(
        self, model: "PreTrainedModel", picture: MediaItem, frames: Frames
    ) -> dict[str, Tensor]:
        pixels = self.family.pixels(picture, frames)
        return {name: value.to(model.device) for name, value in pixels.items()}


def _frame_keys(frames: Frames) -> Tensor:
    """Return a key for each frame's content. None is negative, as placeholder ids are."""
    return torch.tensor([derive_seed(hashlib.sha256(frame).digest()) for frame in frames])


def _occurrences(tree: PrefixTree) -> Indices:
    """Return, for each placeholder id, how many equal ones come before it in its sequence."""
    counts = np.zeros(len(tree), np.int64)
    for path in tree.paths:
        tokens = tree.tokens[path]
        for placeholder_id in np.unique(tokens[tokens < 0]):
            nodes = path[tokens == placeholder_id]
            counts[nodes] = np.arange(len(nodes))
    return counts
