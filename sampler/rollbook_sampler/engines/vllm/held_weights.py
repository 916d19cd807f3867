"""Checksums of what vLLM's workers hold, matched to the learner's tensors.

vLLM renames, fuses, shards and pads tensors in ways that differ by model and release. Checksums
add up under all of that, so no table of names is needed: while vLLM still holds the base model,
each of its parameters is matched by checksum to the tensors that it was made of. A tensor that
vLLM transforms, as under quantisation, matches nothing and cannot be proved.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from rollbook_core.weights.checksums import Checksums, bits, checksum, total

# A name, a checksum, and what tells a piece from another that has the same numbers in other places.
Piece = tuple[str, int, str]
_MOST_FUSED = 4
_FINGERPRINT_NUMBERS = 1024
_ADAPTER_BUFFERS = ("lora_a_stacked", "lora_b_stacked")
_EXPERT_BUFFERS = tuple(f"{w}_{name}" for w in ("w13", "w2") for name in _ADAPTER_BUFFERS)


def model_pieces(model: nn.Module, dtype: torch.dtype) -> Iterator[Piece]:
    """Yield one worker's pieces of every parameter."""
    for name, weight in model.named_parameters():
        # Ranks may each have their own query heads, and copies of the same key and value heads.
        sizes = getattr(model.get_submodule(name.rpartition(".")[0]), "output_partition_sizes", [])
        parts = weight.split(sizes) if weight.shape[:1] == (sum(sizes),) and sizes else [weight]
        yield from (_piece(name, part, dtype, number) for number, part in enumerate(parts))


def adapter_pieces(manager: Any, adapter_id: int, dtype: torch.dtype) -> Iterator[Piece]:
    """Yield one worker's pieces of an adapter, by layer, from the buffers that its kernels read."""
    if adapter_id not in manager.lora_index_to_id:
        return
    slot = manager.lora_index_to_id.index(adapter_id)
    for name, module in manager.modules.items():
        has_experts = hasattr(module, _EXPERT_BUFFERS[0])
        for attribute in _EXPERT_BUFFERS if has_experts else _ADAPTER_BUFFERS:
            buffers = getattr(module, attribute, ())
            for buffer in [buffers] if isinstance(buffers, Tensor) else buffers:
                yield _piece(layer_of(name), buffer[slot], dtype)


def layer_of(name: str) -> str:
    """The only part of a module's name on which PEFT and vLLM are sure to agree."""
    number = re.search(r"\.(\d+)\.", name)
    return f"the adapter of layer {number[1]}" if number else "the adapter outside the layers"


def added_up(by_worker: Iterable[Iterable[Sequence[Any]]]) -> dict[str, int]:
    """Return a checksum for each name. A piece that is held several times counts once."""
    parts = defaultdict[str, list[int]](list)
    for name, value, _ in {tuple(piece) for pieces in by_worker for piece in pieces}:
        parts[name].append(value)
    return {name: total(values) for name, values in parts.items()}


class Matching:
    """Which of vLLM's parameters hold which of the learner's tensors."""

    def __init__(self, base: Checksums, held: Mapping[str, int]) -> None:
        sources, holders = _fused_candidates(base.by_name), defaultdict[int, list[str]](list)
        for name, value in held.items():
            holders[value].append(name)
        # Zeros add nothing to a checksum, so they may be fused with any of their siblings.
        zeros = {name for name, value in base.by_name.items() if not value}
        beside_zeros, with_zeros = set(map(_siblings_key, zeros)), holders.pop(0, [])
        self._groups: list[tuple[list[str], list[str]]] = []
        for value, names in holders.items():
            # Tensors that start out equal, as new norms do, can only be matched together.
            if value not in sources or _sum(base.by_name, sources[value]) != _sum(held, names):
                continue
            if beside_zeros.intersection(map(_siblings_key, sources[value])):
                zeros, with_zeros = zeros | sources[value], with_zeros + names
            else:
                self._groups.append((sorted(sources[value]), names))
        if zeros and with_zeros:
            self._groups.append((sorted(zeros), with_zeros))
        self.unproved = sorted(base.by_name.keys() - {n for its, _ in self._groups for n in its})

    def differing(self, expected: Checksums, held: Mapping[str, int]) -> list[str]:
        return sorted(
            " or ".join(tensors[:3]) + " or their like" * (len(tensors) > 3)
            for tensors, parameters in self._groups
            if _sum(expected.by_name, tensors) != _sum(held, parameters)
        )


def _fused_candidates(by_name: Mapping[str, int]) -> dict[int, set[str]]:
    """For each checksum, the tensors that have it alone, or else together with a few siblings."""
    siblings = defaultdict[tuple[str, str], list[str]](list)
    for name in by_name:
        siblings[_siblings_key(name)].append(name)
    found: dict[int, set[str]] = {}
    for count in range(1, _MOST_FUSED + 1):
        fused = defaultdict[int, set[str]](set)
        for names in siblings.values():
            for group in combinations(names, count) if count == 1 or len(names) <= 12 else ():
                fused[_sum(by_name, group)].update(group)
        found = fused | found
    return dict(found)


def _siblings_key(name: str) -> tuple[str, str]:
    """Equal for tensors that might be fused, such as the biases of one layer's attention."""
    module, _, leaf = name.rpartition(".")
    return module.rpartition(".")[0], leaf


def _sum(by_name: Mapping[str, int], names: Iterable[str]) -> int:
    return total(by_name.get(name, 0) for name in names)


def _piece(name: str, values: Tensor, dtype: torch.dtype, number: int = 0) -> Piece:
    values = values.detach().reshape(-1)
    first = bits(values[:_FINGERPRINT_NUMBERS]).cpu().numpy().tobytes()
    return name, checksum(values, dtype), f"{number}:{hashlib.sha256(first).hexdigest()}"
