"""The faster layers compute what torch's, Transformers' and PEFT's own do."""

import copy

import pytest
import torch
from torch import nn

from rollbook_core.models.kernels import cpu_linear
from rollbook_core.models.kernels.cpu_linear import (
    OneDnnLinear,
    pack_frozen_linears,
    speed_up_linears,
)
from rollbook_core.models.kernels.fused import fuse_layers
from rollbook_core.models.lora import adapters_off
from tests.support.models import FAMILIES, load, make_adapter, make_model

WEIGHTS = {
    "saved in bfloat16": (lambda weight: weight.bfloat16().float(), True),
    "true float32": (lambda weight: weight, False),
    "too large for float16": (lambda weight: (weight * 1e7).bfloat16().float(), False),
    "too small for float16": (lambda weight: (weight * 1e-5).bfloat16().float(), False),
}


def linear_pair(change, outputs, *, constant):
    torch.manual_seed(0)
    plain = nn.Linear(256, outputs).requires_grad_(False)
    plain.weight.copy_(change(plain.weight))
    fast = copy.deepcopy(plain)
    speed_up_linears(fast, constant=constant)
    if not isinstance(fast, OneDnnLinear) or not cpu_linear._has_half_kernel():
        pytest.skip("these kernels need an x86 CPU with AVX2")
    return plain.double(), fast


def assert_close(ours, exact):
    assert ours.shape == exact.shape
    assert (ours - exact).norm() <= 5e-6 * exact.norm()  # 16-bit rounding would be 2e-4


@pytest.mark.parametrize("outputs", [259, 8100])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_packed_weights_lose_nothing_in_either_pass(kind, outputs):
    change, fits_half = WEIGHTS[kind]
    plain, fast = linear_pair(change, outputs, constant=False)
    pack_frozen_linears(fast)
    assert (fast.packed is not None) == fits_half
    inputs = torch.randn(7, 2, 256).transpose(0, 1).requires_grad_()
    slopes = torch.randn(outputs).expand(2, 7, -1)
    ours, exact = fast(inputs), plain(inputs.double())
    assert_close(ours, exact)
    assert_close(*(torch.autograd.grad(out, inputs, slopes.to(out))[0] for out in (ours, exact)))

    with torch.no_grad():
        assert_close(linear_pair(change, outputs, constant=True)[1](inputs), exact)


def test_trained_and_large_layers_are_not_packed(monkeypatch):
    _, fast = linear_pair(WEIGHTS["saved in bfloat16"][0], 256, constant=False)
    pack_frozen_linears(fast.requires_grad_())
    monkeypatch.setattr(cpu_linear, "MOST_BYTES_PACKED_TO_TRAIN", 1000)
    pack_frozen_linears(fast.requires_grad_(False))
    assert fast.packed is None


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "mamba"])
def test_fused_layers_give_the_same_logits_and_gradients(family, tmp_path):
    base = make_model(tmp_path / "base", family)
    adapter = make_adapter(tmp_path / "adapter", base, seed=1)
    tokens = torch.randint(3, 300, (2, 9), generator=torch.Generator().manual_seed(0))
    found = []
    for fuses in (False, True):
        model = load(base, adapter).requires_grad_()
        torch.manual_seed(0)
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if "norm" in name:
                    weight += torch.randn_like(weight) / 4
        if fuses:
            fuse_layers(model)
        output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        with adapters_off(model):
            bare = model(input_ids=tokens).logits
        found.append([output.logits, bare, *(weight.grad for weight in model.parameters())])
    assert not torch.allclose(*found[1][:2])
    torch.testing.assert_close(found[1], found[0], atol=2e-5, rtol=1e-4)
