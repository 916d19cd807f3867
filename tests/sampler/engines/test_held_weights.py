"""Matching an engine's parameters to the learner's tensors, by checksums alone."""

import torch

from rollbook_core.weights.checksums import Checksums, checksum
from rollbook_sampler.engines.vllm.held_weights import Matching

DTYPE = torch.bfloat16


def fused(tensors):
    together = torch.cat([tensors[f"layers.0.attention.{part}.bias"] for part in "qkv"])
    return {"qkv": checksum(together, DTYPE), "norm": checksum(tensors["norm.bias"], DTYPE)}


def test_zeros_that_are_fused_with_other_numbers_may_be_trained():
    base = {f"layers.0.attention.{part}.bias": torch.randn(8) * (part != "k") for part in "qkv"}
    base = {name: values.abs() for name, values in base.items()} | {"norm.bias": torch.zeros(8)}
    matching = Matching(Checksums.of(base.items(), DTYPE), fused(base))
    assert not matching.unproved
    for name in base:
        trained = base | {name: base[name] + 1}
        expected = Checksums.of(trained.items(), DTYPE)
        assert not matching.differing(expected, fused(trained))
        assert matching.differing(expected, fused(base))
