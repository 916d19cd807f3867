"""The faster layers compute what torch's, Transformers' and PEFT's own do."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import Qwen2Config, Qwen2ForCausalLM

from rollbook_core.models.causal_lm import load_model
from rollbook_core.models.kernels import cpu_linear
from rollbook_core.models.kernels.cpu_linear import MappedLinear, pack_linears, speed_up_linears
from rollbook_core.models.kernels.fused import fuse_layers
from rollbook_core.models.lora import adapters_off, attach_new_adapter
from rollbook_core.models.settings import ModelSettings
from tests.support.models import FAMILIES, load, make_adapter, make_model

CPU = torch.device("cpu")
WEIGHTS = {
    "saved in bfloat16": (lambda weight: weight.bfloat16().float(), True),
    "true float32": (lambda weight: weight, False),
    "too large for float16": (lambda weight: (weight * 1e7).bfloat16().float(), False),
    "too small for float16": (lambda weight: (weight * 1e-5).bfloat16().float(), False),
}


needs_kernels = pytest.mark.skipif(
    not (cpu_linear.has_onednn() and cpu_linear._has_half_kernel()),
    reason="these kernels need an x86 CPU with AVX2",
)


def assert_close(ours, exact):
    assert ours.shape == exact.shape
    assert (ours - exact).norm() <= 5e-6 * exact.norm()  # 16-bit rounding would be 2e-4


@needs_kernels
@pytest.mark.parametrize("outputs", [259, 8100])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_packed_weights_lose_nothing_in_either_pass(kind, outputs):
    change, fits_half = WEIGHTS[kind]
    torch.manual_seed(0)
    plain = nn.Linear(256, outputs).requires_grad_(False)
    plain.weight.copy_(change(plain.weight))
    fast = copy.deepcopy(plain)
    speed_up_linears(fast)
    pack_linears(fast)
    assert cpu_linear._fits_half(fast.weight) == fits_half
    inputs = torch.randn(7, 2, 256).transpose(0, 1).requires_grad_()
    slopes = torch.randn(outputs).expand(2, 7, -1)
    ours, exact = fast(inputs), plain.double()(inputs.double())
    assert_close(ours, exact)
    assert_close(*(torch.autograd.grad(out, inputs, slopes.to(out))[0] for out in (ours, exact)))

    with torch.no_grad():
        assert_close(fast(inputs), exact)


def wide_model(folder, dtype, **options):
    """Its layers are large enough to be switched."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 272, "vocab_size": 300}
    config = Qwen2Config(**sizes, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4)
    config.update(options)
    model = Qwen2ForCausalLM(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += torch.randn_like(weight) / 8 * name.endswith("bias")
    model.to(dtype).save_pretrained(folder)
    return folder


@needs_kernels
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("dora", [False, True])
def test_weights_that_stay_in_their_file_give_what_float32_ones_do(tmp_path, is_tied, dora):
    folder = wide_model(tmp_path, torch.bfloat16, tie_word_embeddings=is_tied)
    settings = ModelSettings(name=str(folder), use_peft=True, use_dora=dora)
    tokens = torch.randint(3, 300, (1, 9), generator=torch.Generator().manual_seed(0))
    found = []
    for frozen in (False, True):
        model = load_model(folder, settings, torch.float32, CPU, frozen=frozen)
        torch.manual_seed(0)
        attach_new_adapter(model, settings)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        with torch.no_grad():
            for weight in trained:
                weight += torch.randn_like(weight) / 20
        if frozen:
            fuse_layers(model)
        output = model(input_ids=tokens, labels=tokens, use_cache=False)
        gradients = torch.autograd.grad(output.loss, trained)
        with torch.no_grad():
            pack_linears(model)
            found.append([output.logits, model(input_ids=tokens).logits, *gradients])
    torch.testing.assert_close(found[1], found[0], atol=2e-5, rtol=1e-4)

    mapped = [each for each in model.modules() if isinstance(each, MappedLinear)]
    assert len(mapped) == 14
    [start, stop] = next(
        [int(each, 16) for each in line.split()[0].split("-")]
        for line in Path("/proc/self/maps").read_text().splitlines()
        if str(folder) in line
    )
    assert all(start <= layer.stored.data_ptr() < stop for layer in mapped)


@needs_kernels
def test_float32_files_are_never_rounded_whatever_their_config_says(tmp_path):
    folder = wide_model(tmp_path, torch.float32)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    model = load_model(folder, ModelSettings(name="m"), torch.float32, CPU, frozen=True)
    saved = load_file(folder / "model.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), saved, atol=0, rtol=0)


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
