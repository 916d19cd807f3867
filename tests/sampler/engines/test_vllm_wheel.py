"""The pinned vLLM, as built for GPUs, takes each GPU recipe's arguments and all of an adapter."""

import os
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollbook.launch.gpu_memory import fit_sampler, gpu_budget
from rollbook.launch.hardware import gpu_sharing
from rollbook_core.errors import ConfigError
from rollbook_core.models import lora
from rollbook_core.models.causal_lm import load_model
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_core.weights.model_files import ModelFiles
from rollbook_core.weights.patches import Changes
from rollbook_core.weights.shards import ShardFiles
from rollbook_learner.engines.loading import select_trainable
from rollbook_sampler.engines.vllm.adapters import ServedAdapters, lora_arguments, lora_request
from rollbook_sampler.engines.vllm.held_weights import (
    Matching,
    adapter_pieces,
    added_up,
    model_pieces,
)
from rollbook_sampler.engines.vllm.launch import engine_config
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.weights.transport import Held
from tests.support import vllm_h100
from tests.support.families import IN_VLLM, make_family
from tests.support.learning import make_policy
from tests.support.models import FAMILIES, make_model
from tests.support.recipes import GPU_RECIPES, recipe_on_gpus, save_config
from tests.support.text_part import make_qwen3_5
from tests.support.vision import make_vlm
from tests.support.weights import Channel, assert_same_bits, save_as_model

pytestmark = pytest.mark.wheel

EAGER = SamplerSettings(vllm_args={"enforce_eager": True})
TEXT_ONLY = SamplerSettings(vllm_args=EAGER.vllm_args | {"language_model_only": True})
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
GLM = {"head_dim": 32, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MORE_FAMILIES = {"glm4_moe": GLM, "mixtral": {"num_local_experts": 4}, "phi3": {}}


@pytest.fixture(scope="module", autouse=True)
def _wheel(tmp_path_factory):
    if not vllm_h100.WHEEL.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Run scripts/install-vllm-wheel.")
    vllm_h100.import_wheel(tmp_path_factory.mktemp("vllm-cache"))


@pytest.mark.parametrize("name", [name for name in GPU_RECIPES if "glimpse" not in name])
def test_vllm_accepts_a_recipe(name, tmp_path):
    config = recipe_on_gpus(name)
    sampler = config.sampler
    made = engine_config(save_config(config.model.name, tmp_path), config.model, sampler)
    assert made.model_config.dtype == torch.bfloat16
    assert made.model_config.max_model_len == sampler.max_prompt_tokens + sampler.max_new_tokens + 1
    assert made.parallel_config.tensor_parallel_size == sampler.inf_tp_size
    assert (made.lora_config is not None) == config.model.use_peft
    assert made.cache_config.enable_prefix_caching
    assert made.scheduler_config.max_num_batched_tokens == 16384
    assert made.scheduler_config.max_num_seqs > sampler.max_concurrent_rollouts
    assert made.scheduler_config.policy == "priority"
    assert max(made.compilation_config.cudagraph_capture_sizes) >= sampler.max_concurrent_rollouts


@pytest.mark.parametrize(("name", "sleeps"), [("gsm8k", False), ("qwen3_8b_lora", True)])
def test_beside_the_learner_vllm_takes_its_budget_and_measures_nothing(name, sleeps, tmp_path):
    folder = save_config(recipe_on_gpus(name).model.name, tmp_path)
    config = recipe_on_gpus(name, f"model.name={folder}", gpus=1)
    place = config, gpu_sharing(config, ["learner", "sampler"], 1), vllm_h100.MEMORY
    budget, made = gpu_budget(*place), engine_config(folder, config.model, fit_sampler(*place))
    assert made.model_config.enable_sleep_mode == sleeps
    assert made.cache_config.kv_cache_memory_bytes == budget.cache
    assert not made.cache_config.enable_extensible_kv_cache
    # It starts only if this much is free, which must hold whatever the learner has by then.
    learner = budget.learner_between_steps if sleeps else budget.learner_room
    assert made.cache_config.gpu_memory_utilization * budget.total < budget.total - learner
    assert made.aux_output_config.enable_return_routed_experts == made.model_config.is_moe


@pytest.mark.parametrize(
    ("model", "arguments", "records", "warning"),
    [
        ({"use_peft": True}, {}, True, ""),
        ({"routing_replay": False}, {}, False, ""),
        ({}, {"enable_prefix_caching": False}, False, "requires prefix caching"),
    ],
)
def test_vllm_records_experts_or_says_why_not(model, arguments, records, warning, tmp_path, caplog):
    settings = ModelSettings(name=str(make_model(tmp_path, "qwen3_moe")), **model)
    made = engine_config(tmp_path, settings, SamplerSettings(vllm_args=arguments))
    assert made.aux_output_config.enable_return_routed_experts == records
    assert ("without routing replay" in caplog.text) == bool(warning)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"lora_target_modules": ["embed_tokens", "q_proj", "up_proj"]}),
        ("qwen3", {"lora_r": 12, "use_rslora": True}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"lora_r": 12, "use_rslora": True}),
        ("qwen3_moe", {"lora_target_modules": ATTENTION}),
        ("glm4_moe", {}),
        ("mixtral", {}),
        ("qwen3_5", {"freeze_vision_modules": True}),
        ("gemma3", {"freeze_vision_modules": True}),
        ("qwen2_5_vl", {"freeze_vision_modules": True}),
        ("qwen3_vl", {"freeze_vision_modules": True}),
        ("idefics3", {"freeze_vision_modules": True}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_vllm_holds_an_adapter_whole(family, changes, tmp_path, monkeypatch):
    """With the adapter, each of its weights is what it is in the model that PEFT has merged."""
    base = tiny(family, tmp_path / "base", monkeypatch)
    settings = ModelSettings(name=str(base), use_peft=True, **changes)
    adapter = publish_adapter(base, settings, tmp_path / "adapter")
    merged = tiny(family, tmp_path / "merged", monkeypatch)
    plain = load_model(base, settings, torch.float32, torch.device("cpu"))
    peft.PeftModel.from_pretrained(plain, adapter).merge_and_unload().save_pretrained(merged)

    model, manager = build(base, settings, tmp_path)
    served = ServedAdapters(base, settings, torch.bfloat16)
    served.copy(adapter, tmp_path / "copy")
    manager.add_adapter(lora_request(1, tmp_path / "copy"))
    held = added_up([adapter_pieces(manager._adapter_manager, 1, torch.bfloat16)])
    assert {layer: value for layer, value in held.items() if value} == served.checksums(adapter)
    expected, _ = build(merged, ModelSettings(name=str(merged)), tmp_path)
    torch.testing.assert_close(weights(model), weights(expected), atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"use_dora": True}),
        ("qwen3", {"lora_target_modules": ["q_proj", "lm_head"]}),
        ("qwen3_moe", {"lora_target_modules": ["down_proj"]}),
        ("qwen2_5_vl", {}),
        ("phi3", {}),
    ],
)
def test_an_adapter_that_vllm_would_cut_short_is_merged(family, changes, tmp_path, monkeypatch):
    base = tiny(family, tmp_path, monkeypatch)
    settings = ModelSettings(name=str(base), use_peft=True, **changes)
    assert engine_config(base, settings, EAGER).lora_config is None


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3_moe", "glm4_moe", "mixtral", "qwen2_5_vl", "qwen3_5"]
)
def test_a_patch_leaves_vllm_with_the_weights_of_a_whole_load(family, tmp_path, monkeypatch):
    from rollbook_sampler.engines.vllm import patching

    base, dtype = tiny(family, tmp_path / "base", monkeypatch), torch.bfloat16
    # As after the first version, also where vLLM keeps float32.
    file = base / "model.safetensors"
    save_file({key: values.to(dtype) for key, values in load_file(file).items()}, file)
    policy, channel = make_policy(base, dtype="bfloat16"), Channel(tmp_path)
    held = Held(channel.publish(policy), None)
    # Without a processor, vLLM leaves the encoder out.
    left_out = {name for name in policy.parameters if family == "qwen3_5" and ".visual." in name}
    for name, weight in policy.parameters.items():
        if name not in left_out:
            weight.data += 0.1 * (torch.rand_like(weight) < 0.1)
    changes = Changes(channel.receive(channel.publish(policy), held).folder)

    model, _ = build(base, policy.settings, tmp_path)
    files = ModelFiles(base, policy.settings, dtype)
    matching = Matching(files.checksums(dtype), added_up([model_pieces(model, dtype)]))
    assert patching.why_no_patches(model) is None
    assert left_out.issuperset(matching.unproved)
    assert matching.differing(changes.checksums(), added_up([model_pieces(model, dtype)]))
    assert patching.apply_patch(model, changes, files) is None
    assert not matching.differing(changes.checksums(), added_up([model_pieces(model, dtype)]))

    policy.save_weights(tmp_path / "shards")
    files.save_trained(ShardFiles(tmp_path / "shards"), base)
    whole, _ = build(base, policy.settings, tmp_path)
    assert_same_bits(dict(model.named_parameters()), dict(whole.named_parameters()))


@pytest.mark.parametrize("family", IN_VLLM)
def test_vllm_loads_a_familys_export(family, tmp_path):
    base, dtype = make_family(tmp_path / "base", family), torch.bfloat16
    policy = make_policy(base, dtype="bfloat16")
    for weight in policy.parameters.values():
        weight.data += 0.1 * torch.randn_like(weight)
    out = save_as_model(policy, shutil.copytree(base, tmp_path / "out"))
    model, _ = vllm_h100.build_model(engine_config(out, policy.settings, EAGER), tmp_path)
    exported = ModelFiles(out, policy.settings, dtype).checksums(dtype)
    unproved = Matching(exported, added_up([model_pieces(model, dtype)])).unproved
    assert not set(unproved) & policy.parameters.keys()


def test_an_adapter_on_a_tied_head_is_refused(tiny_model):
    settings = ModelSettings(name="m", use_peft=True, lora_target_modules=["lm_head"])
    with pytest.raises(ConfigError, match="tied embeddings"):
        lora_arguments(tiny_model, settings, on_cpu=False)


def build(folder, settings, scratch):
    sampler = EAGER if any(folder.glob("*processor_config.json")) else TEXT_ONLY
    return vllm_h100.build_model(engine_config(folder, settings, sampler), scratch)


def tiny(family, folder, monkeypatch):
    if family in MORE_FAMILIES:
        monkeypatch.setitem(FAMILIES, family, MORE_FAMILIES[family])
    if family == "qwen3_5":
        return make_qwen3_5(folder)
    if family in (*FAMILIES, "gemma3"):
        return make_model(folder, family, tie_word_embeddings=False)
    return make_vlm(folder, family)


def publish_adapter(base, settings, folder):
    """Save an adapter as the learner does. Each of its layers moves weights by about 0.1."""
    model = load_model(base, settings, torch.float32, torch.device("cpu"))
    adapted = select_trainable(model, settings, family_of(base), None)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    tensors = {name: 0.1 * torch.randn_like(each) for name, each in trained.items()}
    lora.save_adapter(adapted, tensors, folder)
    return folder


def weights(model):
    """Return each weight with the first slot's product added, by every path that leads to it."""
    found = {
        name: value.float().clone()
        for name, value in model.named_parameters(remove_duplicate=False)
    }
    for name, layer in model.named_modules(remove_duplicate=False):
        if hasattr(layer, "w13_lora_a_stacked"):
            for part in ("w13", "w2"):
                a, b = (getattr(layer, f"{part}_lora_{side}_stacked") for side in "ab")
                weight = found[f"{name}.base_layer.routed_experts.{part}_weight"]
                weight += product(a, b) * layer.adapter_enabled[0]
        elif hasattr(layer, "lora_a_stacked_2d"):  # the embeddings
            a, b = layer.lora_a_stacked[0].float(), layer.lora_b_stacked[0, 0].float()
            found[f"{name}.base_layer.weight"] += a @ b.T
        elif hasattr(layer, "lora_a_stacked"):
            delta = product(layer.lora_a_stacked, layer.lora_b_stacked)
            if delta.any():  # it also wraps convolutions, whose weights have another shape
                found[f"{name}.base_layer.weight"] += delta[0]
    return {name.replace(".base_layer", ""): value for name, value in found.items()}


def product(a_slices, b_slices):
    pairs = zip(a_slices, b_slices, strict=True)
    return torch.cat([b[0].float() @ a[0].float() for a, b in pairs], dim=-2)
