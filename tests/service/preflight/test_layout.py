"""`rollbook plan`, and learner layouts that are refused before anything starts."""

import json

import pytest
import transformers

from tests.support.recipes import save_config

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_30B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_TEXT = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
_TEXT |= {"num_attention_heads": 28, "num_key_value_heads": 4}
QWEN2_5_VL_7B = {"text_config": _TEXT, "vision_config": {"hidden_size": 1280}}


def described(folder, family, sizes):
    """A folder with a config and no weights, which is all that a plan may need."""
    transformers.AutoConfig.for_model(family, **sizes).save_pretrained(folder / family)
    return f"model.name={folder / family}"


@pytest.mark.parametrize(
    ("recipe", "family", "sizes", "billions"),
    [
        ("qwen3_8b", "qwen3", QWEN3_8B, 8.2),
        ("qwen3_30b_moe", "qwen3_moe", QWEN3_30B, 30.5),
        ("qwen2_5_vl_7b", "qwen2_5_vl", QWEN2_5_VL_7B, 8.3),
    ],
)
def test_the_large_recipes_are_planned_to_fit(project, recipe, family, sizes, billions):
    model = described(project.folder, family, sizes)
    plan = json.loads(project.run("plan", recipe, model, "--json"))
    assert plan["parameters"] / 1e9 == pytest.approx(billions, abs=0.06)
    assert plan["published"] == 2 * plan["parameters"]
    assert 20e9 < sum(plan["memory"].values()) < 72e9
    assert plan["gpu"]["fits"]
    assert not (project.folder / "runs").exists()


def test_an_8b_adapter_fits_one_80_gb_card_by_default_and_all_its_weights_do_not(project):
    model = f"model.name={save_config('Qwen/Qwen3-8B', project.folder / 'model')}"

    def plan(*words):
        return project.run("plan", *words[:1], model, *words[1:], "--gpus", "1")

    side_by_side = json.loads(plan("gsm8k", "--json"))["gpu"]
    in_turns = json.loads(plan("qwen3_8b_lora", "--json"))["gpu"]
    assert side_by_side["gradient_checkpointing"]
    for gpu, learner in ((side_by_side, "learner"), (in_turns, "learner_between_steps")):
        assert gpu["fits"]
        engine = gpu["engine_weights"] + gpu["engine_overhead"] + gpu["cache"]
        assert gpu[learner] + engine <= gpu["total"] < 80 * 2**30
        assert gpu["cache_tokens"] == gpu["cache"] // (2 * 36 * 8 * 128 * 2) > 100_000
    assert in_turns["learner"] + in_turns["engine_asleep"] <= in_turns["total"]
    assert in_turns["cache"] > 1.5 * side_by_side["cache"]
    shown = plan("gsm8k", "model.use_peft=false")
    assert "KV cache" in shown
    assert "The learner does not fit" in shown
    assert "set model.use_peft" in shown


def test_a_pruning_run_is_not_planned_as_if_it_were_an_ordinary_one(project):
    assert "cannot be planned" in project.refusal("plan", "glimpse_predictor")


def test_a_plan_counts_what_each_layout_holds(project):
    model = described(project.folder, "qwen3", QWEN3_8B)

    def plan(words):
        return json.loads(project.run("plan", "toy.yaml", model, "--json", *words.split()))

    count = plan("")["parameters"]
    for words in ("learner.ranks=4", "learner.tp_size=2 learner.pp_size=2", "learner.cp_size=4"):
        assert plan(words)["memory"]["optimizer"] == pytest.approx(8 * count / 4, rel=1e-3)
    zero = "learner.ranks=4 learner.strategy=deepspeed "
    assert plan(zero + "learner.zero_stage=1")["memory"]["weights"] == 2 * count
    assert plan(zero + "learner.offload_optimizer=true")["offloaded"] == 16 * count / 4
    adapter = plan("model.use_peft=true")
    assert adapter["published"] == 4 * adapter["trained_parameters"] < count / 20
    assert "Weight traffic a step" in project.run("plan", "toy.yaml", model)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ranks=6 tp_size=4", "would work with ranks=4 or ranks=8"),
        ("ranks=8 tp_size=8", "4 key-value heads. These layouts would work: ranks=8; ranks=8 tp_"),
        ("pp_size=5", "does not divide the model's 48 layers"),
        ("ep_size=3", "does not divide the model's 128 experts"),
        ("tp_size=4 cp_size=16", "cp_size × tp_size = 64 does not divide the model's 32 heads"),
        ("strategy=deepspeed tp_size=2", "does not combine with DeepSpeed"),
        ("zero_stage=2", "no effect unless strategy is deepspeed"),
        ("strategy=deepspeed zero_stage=2 offload_param=true", "unless zero_stage is 3"),
        ("ep_size=2 model.use_peft=true", "Set model.lora_target_modules to [q_proj"),
        ("ranks=2 model.use_peft=true model.use_dora=true", "use_dora needs a learner of one rank"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_anything_starts(project, words, message):
    overrides = [word if "." in word else f"learner.{word}" for word in words.split()]
    model = described(project.folder, "qwen3_moe", QWEN3_30B)
    for command in ("plan", "train"):
        assert message in project.refusal(command, "toy.yaml", model, *overrides)
    assert not (project.folder / "runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("learner.ep_size=2", "this model has none"),
        ("learner.output_router_logits=true", "has no experts"),
        ("model.routing_replay=false", "routing_replay has no effect: this model has no experts"),
        ("learner.activation_offloading=true", "no effect without a GPU"),
    ],
)
def test_options_that_have_nothing_to_act_on_are_refused(project, words, message):
    assert message in project.refusal("train", "toy.yaml", words)
