"""What a run says of itself is true, however it was resumed, evaluated or exported."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

SMALL = ["learner.max_steps=1", "data.max_eval_tasks=12", "sampler.num_generations=4"]
EDITED = "import bonus\n\ndef letters(completion):\n    return len(set(completion)) / 8 + bonus.B\n"


def card_of(project, *words):
    shutil.rmtree(project.folder / "out", ignore_errors=True)
    project.run("export", "out", *words)
    return (project.folder / "out" / "README.md").read_text()


def test_an_edit_to_what_a_reward_imports_scores_the_run_again(project):
    (project.folder / "mine.py").write_text(EDITED)
    (project.folder / "bonus.py").write_text("B = 0\n")
    project.train(*SMALL)
    [(old,)] = project.sql("SELECT DISTINCT version FROM scores")
    (project.folder / "bonus.py").write_text("B = 100\n")

    assert "Rescoring" in project.train(*SMALL, "learner.max_steps=2")

    [(new,)] = project.sql("SELECT DISTINCT version FROM scores WHERE counted = 1")
    assert project.sql("SELECT step FROM evals WHERE reward >= 100") == [(0,), (1,), (2,)]
    assert project.sql("SELECT DISTINCT version FROM scores WHERE counted = 0") == [(old,)]
    first, second = card_of(project).split("Step 2 changed these")
    assert (old in first, new in first, new in second) == (True, False, True)

    # Pruned rollouts cannot be scored again, so their evaluations leave the curve.
    project.run("prune", "--tokens")
    (project.folder / "bonus.py").write_text("B = 2000\n")
    project.train(*SMALL, "learner.max_steps=3")
    on_curve = "SELECT step FROM evals WHERE on_curve = 1 AND reward >= 2000 ORDER BY step"
    assert project.sql(on_curve) == [(0,), (3,)]
    assert project.value("SELECT count(*) FROM evals WHERE on_curve = 1") == 2


def test_tasks_that_are_also_held_out_are_counted_and_keep_their_own_source(project):
    project.write_tasks("a.jsonl", [{"prompt": "Q0"}, {"prompt": "Task a"}])
    project.write_tasks("b.jsonl", [{"question": "Q1 "}, {"question": "Task b"}])
    words = [*SMALL, "data.train=[a.jsonl, b.jsonl]", "objective.drop_zero_advantage=false"]

    assert "as they are also held out: 2" in project.train(*words)

    query = "SELECT source, reason, prompt FROM tasks WHERE split = 'train' ORDER BY task_id"
    assert [(source[-7:], reason) for source, reason, _ in project.sql(query)] == [
        ("a.jsonl", "held_out"),
        ("a.jsonl", None),
        ("b.jsonl", "held_out"),
        ("b.jsonl", None),
    ]
    trained = "SELECT DISTINCT t.prompt FROM trajectories j JOIN tasks t USING (task_id)"
    assert sorted(project.sql(f"{trained} WHERE j.split = 'train'")) == [("Task a",), ("Task b",)]
    message = project.refusal("train", "toy.yaml", "run.name=same", "data.train=eval.jsonl")
    assert "All 48 training tasks are also held out" in message


def test_imitation_skips_a_conversation_that_opens_with_a_held_out_task(project):
    def conversation(*texts):
        roles = ["user", "assistant"] * len(texts)
        return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}

    project.write_tasks(
        "chats.jsonl", [conversation("Q3", "a", "Why?", "b"), conversation("x", "y")]
    )
    imitation = ["objective.loss=CrossEntropy", "sampler.enable_sampling=false"]
    project.train(*SMALL[:2], *imitation, "data.train=chats.jsonl")
    assert project.sql("SELECT completion FROM trajectories WHERE trained_count > 0") == [("y",)]
    assert "letters" not in card_of(project)

    project.write_tasks("late.jsonl", [{"prompt": "x"}, {"prompt": "z"}])
    words = ["run.name=next", "model.name=run:toy", "data.eval=late.jsonl"]
    assert "as the run has trained on them: 1" in project.train(*SMALL, *words)


def test_before_and_after_are_over_the_same_tasks_and_other_evaluations_stay_apart(project):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    words = ["rewards=mine.py:flaky", "rewarder.max_failure_rate=1", "run.report_to=[tensorboard]"]
    shown = project.train(*words)
    [(before, after, tasks)] = project.sql(
        """SELECT avg(a.reward), avg(b.reward), count(*) FROM trajectories a JOIN trajectories b
           ON b.task_id = a.task_id AND b.eval_id > a.eval_id
           WHERE a.reward IS NOT NULL AND b.reward IS NOT NULL"""
    )
    assert tasks < project.value("SELECT min(tasks) FROM evals")
    assert f"{before:.3f} before, {after:.3f} after (the {tasks} of 48 tasks" in shown

    assert "kept apart" in project.run("eval", "toy.yaml", *words, "sampler.eval_temperature=2")

    rows = re.findall(r"^\| (\d+) \| (\S+) \| (\d+) \|", card_of(project), re.MULTILINE)
    assert rows == [("0", f"{before:.3f}", str(tasks)), ("4", f"{after:.3f}", str(tasks))]
    status = json.loads(project.run("status", "--json"))
    assert [point["reward"] for point in status["held_out_reward"]] == pytest.approx(
        [before, after]
    )
    assert [json.loads(line["settings"])["temperature"] for line in status["other_evals"]] == [2]
    events = EventAccumulator("runs/toy/tensorboard").Reload()
    curves = [
        [float(make_ndarray(event.tensor_proto)) for event in events.Tensors(name)]
        for name in sorted(events.Tags()["tensors"])
        if re.fullmatch(r"eval/reward(_\d)?", name)
    ]
    assert [each for each in curves if len(each) > 1] == [pytest.approx([before, after])]


def test_settings_that_train_nothing_are_refused_and_the_card_has_the_rest_by_step(project):
    project.write_tasks("few.jsonl", [{"prompt": f"Task {i}"} for i in range(3)])
    words = [*SMALL, "data.train=few.jsonl", "data.epochs=1", "objective.drop_zero_advantage=false"]
    project.train(*words)
    for more in ([], ["learner.max_steps=9"]):  # the second has no task left
        message = project.refusal("train", "toy.yaml", *words, *more, "learner.learning_rate=0.5")
        assert "learner.learning_rate 0.005 → 0.5" in message
        assert ("the tasks are used up" if more else "reached learner.max_steps") in message
    project.refusal("train", "toy.yaml", *words, "learner.max_steps=9", "sampler.temperature=0.5")
    [(settings,)] = project.sql("SELECT DISTINCT settings FROM evals WHERE on_curve = 1")
    assert json.loads(settings)["temperature"] == 1
    [(status, config)] = project.sql("SELECT status, config FROM runs")
    assert (status, json.loads(config)["learner"]["learning_rate"]) == ("finished", 0.005)
    assert "Training ended" in project.train(*words, "sampler.replicas=2")

    longer = ["learner.max_steps=2", "data.epochs=2", "learner.learning_rate=0.002"]
    project.train(*words, *longer, "sampler.max_new_tokens=6")

    card = card_of(project)
    assert re.findall(r"^(Step .*):$|learning_rate: (.*)", card, re.MULTILINE) == [
        ("Step 1", ""),
        ("", "0.005"),
        ("Step 2 changed these", ""),
        ("", "0.002"),
    ]
    # Shorter replies begin a new curve, with a start of its own and the best step so far.
    assert project.sql("SELECT step FROM evals WHERE on_curve = 1 ORDER BY 1") == [(0,), (1,), (2,)]
    assert "0.002" not in card_of(project, "--step", 1).partition("## Settings")[2]


def test_an_adapter_is_not_merged_into_a_base_that_has_changed(project, tiny_model):
    base = shutil.copytree(tiny_model, project.folder / "base")
    project.train(*SMALL[:1], "data.eval=null", "model.name=./base", "model.use_peft=true")
    weights = load_file(base / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * 2
    save_file(weights, base / "model.safetensors.new", {"format": "pt"})
    (base / "model.safetensors.new").replace(base / "model.safetensors")
    assert "other weights" in project.refusal("export", "merged", "--merge")
    assert "the adapter" in project.run("export", "adapter")

    shutil.copy(tiny_model / "model.safetensors", base)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert "another config.json" in project.refusal("export", "merged", "--merge")
    assert not (project.folder / "merged").exists()

    (base / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "another chat template" in project.refusal("export", "again")


def test_an_edited_estimator_needs_a_step_and_is_on_the_card(project):
    source = "def estimate(rewards):\n    return rewards - float(open('base.txt').read())\n"
    (project.folder / "own.py").write_text(source)
    (project.folder / "base.txt").write_text("0.1")
    words = [*SMALL[:1], "data.eval=null", "objective.advantage_estimator=own.py:estimate"]
    project.train(*words)
    (project.folder / "base.txt").write_text("0.2")
    assert "advantage_estimator has other content" in project.refusal("train", "toy.yaml", *words)
    project.train(*words, "learner.max_steps=2")
    assert "objective.advantage_estimator" in card_of(project).partition("Step 2 changed")[2]
