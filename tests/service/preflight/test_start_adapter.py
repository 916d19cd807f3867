"""Adapters that stock PEFT and TRL made, as the start of a run."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

from rollbook.config import Config
from rollbook.preflight.start_adapter import adopted, with_start_adapter
from rollbook.preflight.start_model import pinned, pinned_frozen_models
from rollbook_core.errors import RollbookError
from rollbook_core.types import Sampling
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from tests.support.families import load_stock, make_family
from tests.support.learning import make_groups, train
from tests.support.models import load, make_model, reference_chosen

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
TOKENS = np.arange(50, 62)
QV = {"r": 4, "target_modules": ["q_proj", "v_proj"]}


def save_stock(folder, model, dtype=torch.float32, **keys):
    """Return the adapted model, in which the adapter changes the outputs a great deal."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **keys))
    for name, weight in adapted.named_parameters():
        if ".lora_" in name:
            weight.data = (weight.data + 0.1 * torch.randn_like(weight)).to(dtype)
    adapted.save_pretrained(folder)
    return adapted.float().eval()


def config_of(**model):
    values = {"run": {"name": "r"}, "data": {"train": "t.jsonl"}, "rewards": ["exact_match"]}
    keys = {key: str(value) if isinstance(value, Path) else value for key, value in model.items()}
    return Config.model_validate(values | {"model": keys, "objective": {"kl_coef": 0.1}})


def start(tmp_path, **model):
    config = with_start_adapter(config_of(**model))
    settings = adopted(pinned(config.model), tmp_path / "run")
    frozen = pinned_frozen_models(config, settings)
    return Policy(settings, LearnerSettings(), 0, frozen_models=frozen)


@torch.no_grad()
def assert_is(policy, stock):
    expected = reference_chosen(stock, TOKENS, 1, Sampling(1))
    np.testing.assert_allclose(policy.lm.score(TOKENS), expected, atol=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        QV | {"lora_dropout": 0.5, "dtype": torch.bfloat16},
        {"r": 6, "lora_alpha": 5, "target_modules": "all-linear", "use_rslora": True},
        QV | {"use_dora": True},
        QV | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.self_attn.v_proj": 30}},
        {"target_modules": r".*\.1\.mlp\.(up|down)_proj", "init_lora_weights": "gaussian"},
        {"target_modules": ["embed_tokens", "o_proj"]},  # PEFT then saves the embeddings too
    ],
    ids=["bfloat16-dropout", "rslora", "dora", "patterns", "regex", "embeddings"],
)
def test_it_is_version_0_and_the_kl_reference_and_goes_on_training(tiny_model, tmp_path, keys):
    stock = save_stock(tmp_path / "theirs", load(tiny_model), **keys)
    policy = start(tmp_path, name=tmp_path / "theirs")
    assert_is(policy, stock)
    groups, options = make_groups(stock, [[3, 5]]), {"learning_rate": 0.01}
    kl = [train(policy, groups, {"kl_coef": 0.1}, **options).metrics["kl"] for _ in range(2)]
    assert kl[0] < 1e-8 < 1e-4 < kl[1]
    policy.save_weights(tmp_path / "ours")
    assert_is(policy, load(tiny_model, tmp_path / "ours"))


def test_an_adapter_from_trl_starts_a_run(tiny_model, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    options = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    trainer = trl.SFTTrainer(
        str(tiny_model),
        trl.SFTConfig(str(tmp_path), max_steps=2, learning_rate=0.05, **options),
        train_dataset=Dataset.from_list([{"text": "hello there"}]),
        peft_config=peft.LoraConfig(lora_dropout=0.1, **QV),
    )
    trainer.train()
    policy = start(tmp_path, name=tmp_path / "checkpoint-2")
    assert_is(policy, load(tiny_model, tmp_path / "checkpoint-2"))


def test_an_adapter_on_experts_keeps_its_scaling(tmp_path):
    base = make_model(tmp_path / "base", "qwen3_moe")
    stock = save_stock(tmp_path / "theirs", load(base), r=4, target_modules="all-linear")
    keys = {"use_peft": True, "lora_r": 4, "lora_target_modules": "all-linear"}
    assert_is(start(tmp_path, name=base, adapter=tmp_path / "theirs", **keys), stock)


@pytest.mark.parametrize(
    "keys",
    [
        QV | {"alpha_pattern": {"model.layers.1.self_attn.v_proj": 30}},
        {"target_modules": r"^(model\.layers\.0\.mlp\.up_proj|model\.layers\.1\..*down_proj)$"},
        {
            "target_modules": ["up_proj", "embed_tokens"],
            "exclude_modules": ["model.layers.0.mlp.up_proj"],
        },
    ],
    ids=["pattern", "regex", "embeddings-excluded"],
)
def test_an_adapter_of_the_text_part_fits_the_whole_model(tmp_path, keys):
    base = make_family(tmp_path / "base", "qwen3_5")
    text_part = transformers.AutoModelForCausalLM.from_pretrained(base)
    stock = save_stock(tmp_path / "theirs", text_part, **keys)
    policy = start(tmp_path, name=tmp_path / "theirs")
    assert_is(policy, stock)
    assert policy.settings.freeze_vision_modules


def test_an_adapter_on_the_tower_cannot_be_frozen(tmp_path):
    base = make_family(tmp_path / "base", "qwen3_5")
    save_stock(tmp_path / "theirs", load_stock(base), target_modules=["qkv", "q_proj"])
    assert not start(tmp_path, name=tmp_path / "theirs").settings.freeze_vision_modules
    with pytest.raises(RollbookError, match=r"visual.*Remove model.freeze_vision_modules"):
        start(tmp_path, name=tmp_path / "theirs", freeze_vision_modules=True)


def test_a_moved_base_is_named_beside_the_adapter(tiny_model, tmp_path):
    old = shutil.copytree(tiny_model, tmp_path / "old")
    stock = save_stock(tmp_path / "theirs", load(old), **QV)
    new = old.rename(tmp_path / "new")
    with pytest.raises(RollbookError, match=r"old\) is not here. Set model.adapter"):
        start(tmp_path, name=tmp_path / "theirs")
    assert_is(start(tmp_path, name=new, adapter=tmp_path / "theirs"), stock)


def test_a_base_on_the_hub_keeps_its_revision(tiny_model, tmp_path):
    save_stock(tmp_path, load(tiny_model), **QV)
    edit(tmp_path, base_model_name_or_path="maker/model", revision="v2")
    model = with_start_adapter(config_of(name=tmp_path)).model
    assert (model.name, model.revision, model.lora_r) == ("maker/model", "v2", 4)


def edit(folder, **keys):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize(
    ("saved", "edited", "keys", "message"),
    [
        ({"modules_to_save": ["norm"]}, {}, {}, "modules_to_save"),
        ({"bias": "all"}, {}, {}, 'bias "all"'),
        ({"init_lora_weights": "pissa"}, {}, {}, "pissa, which changed its base"),
        ({}, {"peft_type": "IA3"}, {}, "peft_type IA3"),
        ({}, {"a_future_key": 3}, {}, "a_future_key 3"),
        ({}, {"r": 5}, {}, "does not fit"),
        ({}, {"target_modules": ["q_proj"]}, {}, "does not fit .*v_proj"),
        ({}, {"target_modules": ["q_proj", "k_proj", "v_proj"]}, {}, "does not fit .*k_proj"),
        ({}, {}, {"lora_r": 16}, "has lora_r 4. Remove model.lora_r"),
        ({}, {}, {"use_dora": True}, "has use_dora false"),
        ({}, {}, {"lora_target_modules": ["q_proj"]}, "Remove model.lora_target_modules"),
        ({}, {}, {"lora_target_modules": "all-linear"}, "Remove model.lora_target_modules"),
        ({}, {}, {"use_peft": False}, "use_peft is false"),
    ],
)
def test_what_cannot_be_honoured_is_named(tiny_model, tmp_path, saved, edited, keys, message):
    save_stock(folder := tmp_path / "theirs", load(tiny_model), **QV | saved)
    edit(folder, **edited)
    with pytest.raises(RollbookError, match=message):
        start(tmp_path, name=tiny_model, adapter=folder, **keys)


def test_a_pickle_is_refused_with_the_way_to_convert_it(tiny_model, tmp_path):
    stock = save_stock(tmp_path / "safe", load(tiny_model), **QV)
    stock.save_pretrained(tmp_path / "theirs", safe_serialization=False)
    with pytest.raises(RollbookError, match=r"only in a pickle.*save_pretrained"):
        start(tmp_path, name=tmp_path / "theirs")


def test_other_embeddings_or_another_template_are_refused(tiny_model, tmp_path):
    grown = load(tiny_model)
    grown.resize_token_embeddings(grown.config.vocab_size + 8, mean_resizing=False)
    save_stock(tmp_path, grown, **QV)
    with pytest.raises(RollbookError, match="has its own"):
        start(tmp_path, name=tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(RollbookError, match="another chat template"):
        start(tmp_path, name=tmp_path)


def test_a_run_samples_from_it_resumes_only_with_it_and_exports_it(project, tiny_model, tmp_path):
    """With no staleness, the run compares its first rollouts' log-probs with the learner's."""
    save_stock(theirs := tmp_path / "theirs", load(tiny_model), **QV)
    keys = [f"model.name={theirs}", "data.eval=", "sampler.max_staleness=0"]
    project.train(*keys, "learner.max_steps=1", "learner.learning_rate=1e-3")
    project.run("export", out := tmp_path / "out")
    before, after = (peft.load_peft_weights(str(each)) for each in (theirs, out))
    assert 0 < max((after[key] - before[key]).abs().max() for key in before) < 2e-3
    assert peft.PeftConfig.from_pretrained(str(out)).base_model_name_or_path == str(tiny_model)
    assert "from the adapter `theirs`" in (out / "README.md").read_text()
    edit(theirs, lora_alpha=8, alpha_pattern={"q_proj": 3})
    assert "model.adapter has other weights" in project.refusal("train", "toy.yaml", *keys)
