"""GlimpsePrune's three recipes, one after another, on a tiny Qwen2.5-VL."""

import json

import pyarrow.parquet
import pytest
import torch

from rollbook_core.models.vision.families import family_of
from rollbook_glimpse.checks import predictor_fingerprint
from rollbook_glimpse.design import predictor_config_for
from rollbook_glimpse.predictor import Predictor
from rollbook_glimpse.settings import GlimpseSettings
from tests.support.glimpse import SMALL, settings_for
from tests.support.vision import noise

DESIGN = f"model.glimpse={json.dumps(SMALL)}"
SHORT = ["learner.max_steps=2", "learner.groups_per_step=3", "learner.warmup_steps=0"]
DUMMY = "model.glimpse.attn_fuse_type=AttnFuserDummy"
FAST = "learner.learning_rate=0.01"
MIXTURE = """\
datasets:
  - {json_path: rows.jsonl, mapper: cot_train, img_dir: ., additional_mappers: [norm_bboxes]}
"""


@pytest.fixture
def boxed(project, tiny_vlm):
    (images := project.folder / "cot" / "noise").mkdir(parents=True)
    for number in range(3):
        noise(112, 84, number).save(images / f"{number}.png")
    row = {"question": "What?", "answer": "a", "dataset": "noise", "bboxs": [[5, 5, 40, 20]]}
    project.rows = [row | {"image": f"{number % 3}.png"} for number in range(9)]
    project.write_tasks("rows.jsonl", project.rows)
    (project.folder / "mixture.yaml").write_text(MIXTURE)
    project.model = f"model.name={tiny_vlm()}"
    return project


@pytest.fixture
def saved(boxed, tiny_vlm):
    """An untrained predictor, where the second stage looks for one."""
    blueprint = predictor_config_for(GlimpseSettings(**SMALL), family_of(tiny_vlm()))
    Predictor(blueprint).save(folder := boxed.folder / "predictor")
    return folder


def metrics(project, run):
    return {name for (name,) in project.sql("SELECT DISTINCT name FROM metrics", run=run)}


def embeddings(folder):
    return torch.load(folder / "new_modules_gp.pt")["learnable_embeddings"]


@pytest.mark.cluster
def test_the_three_stages_follow_one_another(boxed):
    folder, scored = boxed.folder, ["data.eval=unseen.yaml", "rewards=mine.py:letters"]
    boxed.write_tasks("unseen.jsonl", [row | {"question": "Where?"} for row in boxed.rows[:2]])
    (folder / "unseen.yaml").write_text(MIXTURE.replace("rows.jsonl", "unseen.jsonl"))
    scored += ["sampler.max_new_tokens=6"]
    boxed.run("train", "glimpse_predictor", boxed.model, DESIGN, *SHORT, FAST)
    expected = {"box/iou", "box/f1", "loc_loss_0", "le_loss", "kept_share"}
    assert expected <= metrics(boxed, "glimpse_predictor")
    export = "export", "--dir", "runs/glimpse_predictor", "predictor"
    assert "trained only a predictor" in boxed.refusal(*export, "--merge")
    assert "the predictor of step 2" in boxed.run(*export)
    assert "from_pretrained" not in (folder / "predictor" / "README.md").read_text()
    files = {file.name for file in (folder / "predictor").iterdir()}
    assert {"config.json", "new_modules_gp.pt", "tokenizer.json"} <= files
    assert not any(name.endswith(".safetensors") for name in files)

    second = ["train", "glimpse_grpo", boxed.model, *SHORT, FAST, *scored]
    second += ["model.glimpse.gen_mask_usage_ratio=0.5", "model.glimpse.max_remain_ratio=0.25"]
    boxed.run(*second)
    boxed.run(*second, "learner.max_steps=3")
    gaps = "SELECT max(logprob_gap), count(logprob_gap) FROM steps"
    assert boxed.sql(gaps, run="glimpse_grpo") == [(pytest.approx(0, abs=1e-4), 3)]
    expected = {"kd_loss", "reward_loss", "kept_share", "completion_tokens"}
    assert expected <= metrics(boxed, "glimpse_grpo")
    for name, flags in (("adapter_model", []), ("model", ["--merge"])):
        boxed.run("export", "--dir", "runs/glimpse_grpo", name, *flags)
        assert (folder / name / f"{name}.safetensors").is_file()
        assert embeddings(folder / name / "predictor").equal(embeddings(folder / "predictor"))
    boxed.run("export", "--dir", "runs/glimpse_grpo", "rollouts.parquet")
    masks = {}
    for line in pyarrow.parquet.read_table("rollouts.parquet").to_pylist():
        mask = line["rows"][0]["pruning"]
        assert masks.setdefault((line["split"], line["group_id"]), mask) == mask
    found = {(split, m["source"], *m["grids"][0]["kept"]) for (split, _), m in masks.items()}
    assert {each for each in found if each[1] == "boxes"} == {("train", "boxes", 0, 1)}
    assert any(each[:2] == ("train", "predictor") for each in found)
    assert max(len(each[2:]) for each in found if each[0] == "eval") <= 12 * 0.25

    boxed.run("train", "glimpse_refit", *SHORT, FAST, *scored)
    assert boxed.sql("SELECT step, tasks FROM evals", run="glimpse_refit") == [(0, 2), (2, 2)]
    boxed.run("export", "--dir", "runs/glimpse_refit", "refit")
    assert not embeddings(folder / "refit").equal(embeddings(folder / "predictor"))
    said = boxed.refusal(*second, "model.glimpse.load_new_modules=refit")
    assert "does not give the predictor that the run began with" in said
    for stage in ("predictor", "grpo", "refit"):
        assert "Every check holds" in boxed.run("verify", "--dir", f"runs/glimpse_{stage}")
        assert "It is finished" in boxed.run("doctor", "--dir", f"runs/glimpse_{stage}")


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        ("grpo", [], "there is no"),
        ("grpo", ["model.glimpse.load_new_modules=null"], "would stay untrained"),
        ("grpo", ["sampler.engine=vllm"], "cannot drop tokens from its cache"),
        ("grpo", ["sampler.tools=[mine.py:letters]"], "a later turn may need"),
        ("grpo", ["model.glimpse.le_length=2"], "a saved predictor has its own"),
        ("grpo", ["model.glimpse.max_remain_ratio=0.1"], "no effect unless data.eval"),
        ("predictor", ["learner.ranks=2"], "several learner ranks"),
        ("predictor", ["model.use_peft=true"], "either fits the predictor"),
        ("predictor", ["model.freeze_vision_modules=false"], "needs model.freeze_vision_modules"),
        ("predictor", ["model.glimpse.reduce_layer=2"], "reduce_layer: layer 2 is beyond"),
        ("predictor", ["model.glimpse.le_layers=[1]"], "le_layers must have 0"),
        ("predictor", ["model.glimpse.attn_fuse_num_heads=3"], "must divide attn_fuse_size"),
        ("predictor", [DUMMY, "model.glimpse.use_attention_logits=false"], "logits has no effect"),
        ("predictor", ["model.glimpse=null"], "no effect unless model.glimpse is set"),
        ("predictor", ["objective.loc_weight=0", "objective.le_weight=0"], "nothing is trained"),
        ("predictor", ["data.train=train.jsonl"], "no effect unless a task has an image"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(boxed, stage, options, message):
    words = "train", f"glimpse_{stage}", boxed.model, "rewards=precision_match"
    assert message in boxed.refusal(*words, *options)
    assert not (boxed.folder / "runs").exists()


@pytest.mark.parametrize(
    ("boxes", "message"),
    [([[40, 5, 5, 20]], "negative size"), ([[5, 5, 400, 20]], "outside its image")],
)
def test_a_bad_box_is_named_with_its_line(boxed, boxes, message):
    boxed.write_tasks("rows.jsonl", [boxed.rows[0], boxed.rows[1] | {"bboxs": boxes}])
    said = boxed.refusal("train", "glimpse_predictor", boxed.model)
    assert "rows.jsonl, line 2" in said
    assert message in said


def test_a_box_loss_needs_some_boxes_and_pruning_needs_a_known_family(boxed, tiny_vlm):
    other = f"model.name={tiny_vlm('qwen3_vl')}"
    assert "needs a Qwen2.5-VL or a SmolVLM" in boxed.refusal("train", "glimpse_predictor", other)
    boxed.write_tasks("rows.jsonl", [boxed.rows[0] | {"bboxs": []}])
    assert "no training task has boxes" in boxed.refusal("train", "glimpse_predictor", boxed.model)


def test_the_rows_of_a_run_that_waits_for_more_are_checked_too(boxed, saved):
    words = "train", "glimpse_grpo", boxed.model, "rewards=mine.py:letters"
    words += "data.wait_for_tasks=true", "learner.max_steps=1", "learner.warmup_steps=0"
    boxed.write_tasks("rows.jsonl", [boxed.rows[0], boxed.rows[1] | {"bboxs": [[5, 5, 400, 20]]}])
    assert "line 2: a box lies outside" in boxed.refusal(*words)


@pytest.mark.parametrize(
    ("boxes", "key"),
    [
        ([[5, 5, 40, 20]], "gen_mask_max_ratio"),
        ([[5, 5, 40, 20]], "reduce_threshold"),
        ([], "gen_mask_usage_ratio"),
    ],
)
def test_an_option_for_masks_that_no_task_would_get_is_refused(boxed, boxes, key):
    boxed.write_tasks("rows.jsonl", [boxed.rows[0] | {"bboxs": boxes}])
    words = "train", "glimpse_grpo", boxed.model, "rewards=precision_match"
    assert f"{key} has no effect" in boxed.refusal(*words, f"model.glimpse.{key}=0.2")


def test_a_damaged_predictor_is_refused_before_a_run_is_made(boxed, saved):
    (saved / "new_modules_gp.pt").write_text("half a download")
    said = boxed.refusal("train", "glimpse_grpo", boxed.model, "rewards=precision_match")
    assert "new_modules_gp.pt is not a predictor" in said
    assert not (boxed.folder / "runs").exists()


def test_the_same_weights_under_another_design_are_another_predictor(saved, tiny_vlm):
    model = settings_for(tiny_vlm(), {"load_new_modules": str(saved)})
    before, design = predictor_fingerprint(model), (saved / "config.json").read_text()
    (saved / "config.json").write_text(design.replace('logits": true', 'logits": false'))
    assert predictor_fingerprint(model) != before
