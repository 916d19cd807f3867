"""Whole runs on images and video, with a tiny Qwen2.5-VL and real PNG and MP4 files."""

import base64
import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
import transformers
from PIL import Image

from tests.support.vision import encoded, film, noise

SHORT = ["learner.max_steps=2", "warm_start.max_steps=1", "data.max_eval_tasks=2"]
# A random model earns nothing, so its groups would all be passed over.
RANDOM = ["objective.drop_zero_advantage=false", "sampler.max_new_tokens=6"]
GAPS = "SELECT max(logprob_gap), count(logprob_gap) FROM steps WHERE run NOT LIKE '%warm-start'"


@pytest.fixture
def seeing(project, tiny_vlm, tmp_path_factory, monkeypatch):
    """A project whose tasks ask about two pictures of one size, and two darker ones held out."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    shades = {"red": "red", "blue": "blue", "dark-red": "#f00000", "dark-blue": "#0000f0"}
    for name, colour in shades.items():
        Image.new("RGB", (60, 60), colour).save(project.folder / f"{name}.png")
    rows = [{"prompt": "Colour?", "image": f"{c}.png", "answer": c[0]} for c in ("red", "blue")]
    project.write_tasks("train.jsonl", rows * 3)
    project.write_tasks("eval.jsonl", [row | {"image": f"dark-{row['image']}"} for row in rows])
    project.model = f"model.name={tiny_vlm()}"
    return project


def media_blobs(project, run="toy"):
    return list((project.folder / "runs" / run / "blobs").glob("*/media/*"))


def run_recipe(project, name, *more):
    project.run("train", name, project.model, "sampler.max_staleness=0", *RANDOM, *more)
    [(gap, steps)] = project.sql(GAPS, run=name)
    assert steps >= 2
    assert gap < 1e-4
    scored = "SELECT DISTINCT function FROM scores WHERE value IS NOT NULL"
    return {function for (function,) in project.sql(scored, run=name)}


def test_the_gui_shift_recipe_maps_clicks_to_the_resized_frame(seeing):
    name, resized = "gui_shift_cpu", ["model.max_pixels=7000", "data.coordinate_frame=resized"]
    assert run_recipe(seeing, name, *SHORT, *resized) == {"action_reward", "format_reward"}
    clicks = seeing.sql("SELECT answer FROM tasks WHERE answer LIKE '%bbox%'", run=name)
    # A screen of 150 by 300 is seen at 56 by 112, so each of its six rows is 18.67 high.
    tops = {tuple(json.loads(answer)["bbox"][:3]) for (answer,) in clicks}
    assert tops == {(0, round(row * 112 / 6, 2), 56) for row in range(1, 6)}


def test_the_time_r1_recipe_follows_its_curriculum_and_keeps_each_epoch(seeing):
    name = "time_r1_cpu"
    rows = [json.loads(line) for line in seeing.run("tasks", "builtin:time_r1").splitlines()]
    assert [row["task_type"] for row in (rows[0], rows[-1])] == ["tg", "mqa"]
    assert rows[20]["video_start"] == 2
    seeing.write_tasks("some.jsonl", [rows[0], rows[20], rows[-1], rows[1]])
    scored = run_recipe(
        seeing,
        name,
        *(
            "data.train=some.jsonl",
            "data.eval=null",
            "learner.groups_per_step=2",
            "warm_start=null",
        ),
        *("learner.eval_on_start=true", "learner.max_steps=9", "learner.save_total_limit=1"),
        *("model.slide_window=true", "model.sliding_window_length=64", "data.epochs=3"),
        *("data.preprocessed_data_path=frames", "data.video_min_pixels=3136"),
    )
    assert {"iou_v2", "iou", "format", "mqa_answer_reward", "reward_think_length"} < scored
    order = "SELECT DISTINCT trained_step, task_id FROM trajectories ORDER BY 1, 2"
    assert [task for _, task in seeing.sql(order, run=name)] == [1, 2, 3, 4] * 3
    kept = "SELECT step, epochs FROM policy_versions WHERE status = 'checkpoint' ORDER BY 1"
    assert seeing.sql(kept, run=name) == [(2, 1), (4, 2), (6, 3)]
    assert len(list((seeing.folder / "frames").iterdir())) == len(media_blobs(seeing, name))
    where = ["--dir", f"runs/{name}"]
    assert "step 2" in seeing.run("export", "first", "--epoch", 1, *where)
    assert "Its last is epoch 3" in seeing.refusal("export", "none", "--epoch", 4, *where)


def test_the_visual_qa_recipe_mixes_questions_boxes_and_text(seeing):
    everything = ["learner.groups_per_step=34", "model.max_pixels=7000", "model.use_dora=true"]
    scored = run_recipe(seeing, "visual_qa_cpu", *SHORT, *everything)
    seeing.run("export", "model", "--dir", "runs/visual_qa_cpu")
    processor = transformers.AutoProcessor.from_pretrained(seeing.folder / "model")
    assert processor.image_processor.size["longest_edge"] == 7000
    assert scored == {"precision_match", "one_box_format", "one_box_iou"}
    text = "SELECT count(*) FROM trajectories j JOIN tasks t USING (task_id) "
    text += "WHERE t.prompt LIKE '%lemon%'"
    assert (
        seeing.value(f"{text} AND origin = 'policy' AND j.trained_count = 1", run="visual_qa_cpu")
        == 4
    )


def test_a_model_learns_what_it_sees_and_exports_to_transformers(seeing):
    imitate = ["sampler.enable_sampling=false", "objective.loss=CrossEntropy"]
    settings = [seeing.model, "rewards=[exact_match]", "sampler.eval_temperature=0"]
    seeing.train(*settings, *imitate, "learner.max_steps=25", "learner.learning_rate=3e-3")
    assert seeing.sql("SELECT reward FROM evals ORDER BY step") == [(0,), (1,)]
    assert len(media_blobs(seeing)) == 5  # each picture once, and the probe's
    seeing.run("export", "model")
    processor = transformers.AutoProcessor.from_pretrained(seeing.folder / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(seeing.folder / "model")
    for colour in ("red", "blue"):
        parts = [{"type": "image", "path": f"{colour}.png"}, {"type": "text", "text": "Colour?"}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        with torch.no_grad():
            assert processor.decode(model(**inputs).logits[0, -1].argmax()) == colour[0]


def test_a_run_keeps_its_pictures(seeing, store_settings):
    """It resumes after they have moved, and another run trains on them after they are gone."""
    inline = "data:image/png;base64," + base64.b64encode(encoded(noise(70, 40))).decode()
    (seeing.folder / "a").mkdir()
    rows = [{"prompt": "<image> or <image>?", "images": ["../red.png", inline]}] * 12
    seeing.write_tasks("a/train.jsonl", rows)
    store = [f"store.{key}={value}" for key, value in store_settings if value]
    common = [seeing.model, "data.eval=null", "model.use_peft=true", *store]
    seeing.train(*common, "data.train=a/train.jsonl", "learner.max_steps=1")
    Path("b").mkdir()
    shutil.move("a", "b/a")
    shutil.move("red.png", "b/red.png")
    again = [*common, "data.train=b/a/train.jsonl", "learner.max_steps=2"]
    assert "Resuming" in seeing.train(*again)
    refusal = seeing.refusal("train", "toy.yaml", *again, "model.max_pixels=5000")
    assert "model.max_pixels was null and is now 5000" in refusal
    noise(60, 60).save("b/red.png")
    assert "data.train has other tasks" in seeing.refusal("train", "toy.yaml", *again)

    shutil.rmtree("b")
    url = store_settings.database_url
    where = ["--url", url, "--run", "toy"] if url else []
    seeing.run("export", "all.parquet", *where)
    [row] = pyarrow.parquet.read_table("all.parquet").to_pylist()[0]["rows"]
    assert [run["original_size"] for run in row["media"]] == [[60, 60], [70, 40]]
    assert row["tokens"].count(row["media"][0]["token_id"]) == sum(
        r["length"] for r in row["media"]
    )
    offline = ["run.name=offline", "sampler.enable_sampling=false", "sampler.max_new_tokens=256"]
    seeing.train(*common, *offline, "data.train=run:toy", "learner.max_steps=1")
    trained = "SELECT trained_tokens FROM steps WHERE run = 'offline'"
    assert seeing.value(trained, run="offline", url=url) > 0


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "line 2: the image file is missing"),
        ({"image": "cut.png"}, "line 2 (task bad): the image cannot be read: "),
        ({"image": "http://127.0.0.1:1/a.png"}, "line 2 (task bad): the image is at a URL"),
        ({"video": "red.png"}, "line 2 (task bad): the video cannot be read: "),
        ({"video": "a.mp4", "video_start": 9}, "(task bad): the crop is outside the video"),
        ({"image": "red.png", "prompt": "<image><image>"}, "more <image> markers than images"),
        ({"prompt": "<image>"}, "<image> marker, but there is no image"),
        (
            {"video": "a.mp4", "video_start": 1, "task_type": "tg", "answer": [1.5, 2]},
            "(task bad): the answer starts after the clip has ended",
        ),
    ],
)
def test_bad_media_is_named_with_its_task_before_training(seeing, row, message):
    Path("cut.png").write_bytes(encoded(noise(60, 60))[:500])
    film(Path("a.mp4"), [0, 1, 2])
    good = {"prompt": "Colour?", "image": "red.png"}
    seeing.write_tasks("train.jsonl", [good, {"id": "bad", "prompt": "What?"} | row])
    assert message in seeing.refusal("train", "toy.yaml", seeing.model)


def test_bad_and_overlong_tasks_are_skipped_and_counted_on_request(seeing):
    folder = seeing.folder / "cot" / "set"
    folder.mkdir(parents=True)
    noise(280, 280).save(folder / "large.png")  # 100 tokens
    (folder / "cut.png").write_bytes(encoded(noise(60, 60))[:500])
    row = {"question": "Q", "answer": "a", "dataset": "set", "image": "large.png"}
    small, large = {"bboxs": [[0, 0, 30, 30]]}, {"bboxs": [[0, 0, 280, 140]]}
    rows = [row | small, row | large, row | small | {"question": "Q" * 50}]
    seeing.write_tasks("rows.jsonl", [*rows, row | small | {"image": "cut.png"}])
    entry = {"json_path": "rows.jsonl", "mapper": "cot_train", "img_dir": "."}
    entry |= {"additional_mappers": ["norm_bboxes"]}
    entry |= {"max_input_seq_length": 150, "max_input_remain_seq_length": 40}
    Path("mix.yaml").write_text(json.dumps({"datasets": [entry]}))
    settings = ["data.train=mix.yaml", "data.eval=null", "data.skip_bad_rows=true"]
    said = seeing.train(seeing.model, *settings, "learner.max_steps=1")
    assert "line 2 (task rows/2): the prompt is over max_input_remain_seq_length: 72" in said
    assert "line 3 (task rows/3): the prompt is over max_input_seq_length: 171" in said
    assert "cut.png" in said
    assert seeing.value("SELECT count(*) FROM tasks") == 1


def test_options_that_cannot_act_are_refused(seeing, tiny_vlm):
    smol = f"model.name={tiny_vlm('idefics3')}"
    lora = ["model.use_peft=true", "model.lora_target_modules=[q_proj]"]
    seeing.write_tasks("clips.jsonl", [{"prompt": "?", "video": str(film(Path("a.mp4"), [0, 1]))}])
    for settings, message in [
        ([], "(task 1) has an image, but model.name is not a Qwen2.5-VL"),
        (["model.fix_vit=true"], "model.fix_vit has no effect unless it is a Qwen2.5-VL"),
        ([smol, "model.min_pixels=9"], "model.min_pixels has no effect"),
        ([smol, "model.max_pixels=100"], "model.max_pixels: this model needs at least 4096"),
        ([smol, "model.slide_window=true"], "model.slide_window: idefics3 has no such setting"),
        ([smol, "data.video_fps=1"], "data.video_fps has no effect unless a task has a video"),
        ([smol, "data.coordinate_frame=resized"], "data.coordinate_frame has no effect"),
        (
            [seeing.model, "model.fix_vit=true", *lora],
            "model.lora_target_modules names no layer of it",
        ),
        (
            [seeing.model, "data.train=clips.jsonl", "data.eval=null", "model.max_pixels=9000"],
            "model.max_pixels has no effect unless a task has an image",
        ),
    ]:
        assert message in seeing.refusal("train", "toy.yaml", *settings)


def test_four_numbers_that_are_scored_as_text_are_no_box(seeing):
    row = {"prompt": "Which?", "image": "red.png", "answer": "[3, 6, 30, 60]"}
    rewards = ["one_box_iou", "precision_match"]
    seeing.write_tasks("train.jsonl", [row | {"score_funcs": name} for name in rewards])
    settings = [f"rewards=[{','.join(rewards)}]", "data.coordinate_frame=thousandths"]
    said = seeing.train(seeing.model, *settings, *RANDOM, "data.eval=null", "learner.max_steps=1")
    assert "Moved 1 of 2 answers to the thousandths frame" in said
    [(box,), (text,)] = seeing.sql("SELECT answer FROM tasks ORDER BY task_id")
    assert json.loads(box) == [50, 100, 500, 1000]
    assert row["answer"] in text
