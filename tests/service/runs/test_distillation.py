"""Whole runs that learn from a teacher. What is stored is checked against plain passes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support import local_workers, sabotage
from tests.support.episodes import ids
from tests.support.models import load, make_model, make_tokenizer
from tests.support.teachers import ALONE, OPD, assert_scored_by

ROOT = Path(__file__).parents[3]
KL = "SELECT value FROM metrics WHERE name = 'teacher_kl' ORDER BY step"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It has a taste for letters, which the project's reward also has."""
    folder = make_model(tmp_path_factory.mktemp("teacher"), "qwen2", seed=1)
    model = load(folder)
    model.model.embed_tokens.weight.data[:, 0] = 100
    model.lm_head.weight.data[ids("abcdefgh"), 0] = 0.5
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("top_k", [0, 8])
def test_with_groups_of_one_and_rewards_that_only_evaluate(project, teacher, top_k):
    output = project.train(
        *OPD,
        f"objective.teacher_model={teacher}",
        f"objective.teacher_top_k={top_k}",
        "sampler.num_generations=1",
        "learner.groups_per_step=16",
        "learner.max_steps=8",
    )
    kls = [value for (value,) in project.sql(KL)]
    assert kls[-1] < 0.85 * kls[0]
    before, after = project.sql("SELECT reward FROM evals ORDER BY step")
    assert after[0] > before[0] + 0.04
    assert "teacher_kl" in output
    assert_scored_by(project, {"default": load(teacher)})
    assert "Every check holds" in project.run("verify")


def test_killed_workers_lose_nothing_and_a_resume_scores_nothing_again(
    project, teacher, monkeypatch
):
    words = (*ALONE, f"objective.teacher_model={teacher}", "learner.save_steps=3")
    local_workers.install(monkeypatch, sabotage.kill_each_role_once)
    assert "Replacing the teacher: its process died" in project.train(*words, "learner.max_steps=6")
    local_workers.install(monkeypatch)
    project.train(*words, "learner.max_steps=8", "teacher.replicas=2")

    assert "Every check holds" in project.run("verify")
    assert project.sql("SELECT DISTINCT counted, error FROM teacher_scores") == [(1, None)]
    assert project.sql("SELECT DISTINCT reward FROM trajectories") == [(None,)]
    assert "nothing to score with" in project.refusal("rescore", "toy.yaml", *words)
    project.train(*words, "learner.max_steps=8", "run.name=calm")
    for name in ("toy", "calm"):
        project.run("export", f"{name}-model", "--run", name)
    ours, calm = (load_file(f"{name}-model/model.safetensors") for name in ("toy", "calm"))
    torch.testing.assert_close(ours, calm, rtol=0, atol=1e-5)


def test_tasks_choose_their_teachers_who_alone_see_the_hint(project, teacher, tiny_model):
    rows = [
        {"prompt": f"Task {n}", "clue": "x" * n, "teacher": ["", "own"][n % 2]} for n in range(6)
    ]
    project.write_tasks("train.jsonl", rows)
    named = f"objective.teacher_model={{default: {teacher}, own: {tiny_model}}}"
    words = (*ALONE, named, "objective.teacher_hint='Clue: {clue}'")
    project.train(*words)

    def hinted(tokens, line):
        text, number = make_tokenizer().decode(tokens), int(line["prompt"][-1])
        end = len(ids(text[: text.index(line["prompt"])] + line["prompt"]))
        assert "Clue" not in text
        return [*tokens[:end], *ids(f"\n\nClue: {'x' * number}" * bool(number)), *tokens[end:]]

    assert_scored_by(project, {"default": load(teacher), "own": load(tiny_model)}, hinted)
    chosen = "SELECT teacher, count(*) FROM teacher_scores GROUP BY 1 ORDER BY 1"
    assert project.sql(chosen) == [("default", 6), ("own", 6)]

    for change, cause in (
        ({"clue": "", "teacher": "onw"}, "line 2: its `teacher` is 'onw', but"),
        ({}, "line 2: objective.teacher_hint needs `clue`"),
        ({"clue": ""}, "train.jsonl, a field that it names is empty"),
    ):
        project.write_tasks("train.jsonl", [rows[0], {"prompt": "More"} | change])
        assert cause in project.refusal("train", "toy.yaml", *words, "run.name=other")


def test_episodes_mix_the_teacher_with_rewards_by_turn(project, teacher):
    shutil.copy(ROOT / "tests/sampler/rollouts/toys.py", project.folder)
    Path("turns.py").write_text(
        "def late(completion, episode): return [None, 0, len(episode['messages'])]"
    )
    project.train(
        *OPD,
        f"objective.teacher_model={teacher}",
        *("sampler.environment=toys.py:Chatter", "sampler.max_turns=3", "data.eval=null"),
        f"sampler.stop_tokens={[*range(200, 320)]}",
        "rewards=[environment, {name: 'turns.py:late', weight: 0.5}]",
        *("objective.turn_credit=returns", "objective.gamma=0", "learner.max_steps=2"),
        "objective.advantage_estimator=mean",
    )
    assert_scored_by(project, {"default": load(teacher)})
    turns = project.sql(
        "SELECT t.advantage, t.reward - avg(t.reward) OVER (PARTITION BY group_id, turn) "
        "FROM turns t JOIN trajectories USING (trajectory_id)"
    )
    found, expected = np.array(turns).T
    np.testing.assert_allclose(found, expected, atol=1e-9)
    assert found.std() > 0.05
    late = "SELECT DISTINCT value, by_turn FROM scores WHERE function LIKE '%late'"
    assert [(value, json.loads(parts)) for value, parts in project.sql(late)] == [(6, [None, 0, 6])]
    assert "Every check holds" in project.run("verify")


def test_with_no_rewards_an_episode_that_broke_is_still_left_out(project, teacher):
    Path("frail.py").write_text(
        "class Frail:\n"
        "    def reset(self, level):\n        self.level = level\n"
        "    def step(self, action):\n        return 'Again.', 1 / self.level, True\n"
    )
    project.write_tasks("train.jsonl", [{"prompt": f"{n}", "level": n % 4} for n in range(40)])
    words = (*ALONE, f"objective.teacher_model={teacher}", "sampler.environment=frail.py:Frail")
    words += (f"sampler.stop_tokens={[*range(100, 320)]}",)
    project.train(*words)
    broken = "SELECT DISTINCT reason, trained_count FROM trajectories WHERE ending = 'failed_error'"
    assert project.sql(broken) == [("no_score", 0)]
    assert "Every check holds" in project.run("verify")
    strict = ("rewarder.max_failure_rate=0.05", "run.name=strict", "learner.max_steps=12")
    assert "ZeroDivisionError" in project.refusal("train", "toy.yaml", *words, *strict)


def test_a_model_that_sees_pictures_teaches_itself_only_what_the_hint_adds(project, tiny_vlm):
    rows = [{"prompt": "Colour?", "image": f"{c}.png", "answer": c} for c in ("red", "blue")]
    for row in rows:
        Image.new("RGB", (60, 60), row["answer"]).save(row["image"])
    project.write_tasks("train.jsonl", [rows[0], rows[1] | {"answer": ""}])
    hint = "objective.teacher_hint='It is {answer}.'"
    project.train(
        *ALONE, f"model.name={tiny_vlm()}", hint, "learner.max_steps=1", "learner.groups_per_step=2"
    )
    with_hint, without = project.sql(
        "SELECT abs(kl) FROM teacher_scores JOIN trajectories USING (trajectory_id) "
        "ORDER BY task_id"
    )
    assert without[0] < 1e-5 < 1e-3 < with_hint[0]


def test_another_runs_result_teaches_and_a_new_teacher_is_a_new_version(trained, project, teacher):
    trained()
    words = (*ALONE, "run.name=student")
    project.train(*words, "objective.teacher_model=run:toy", "learner.max_steps=2")
    shutil.rmtree("runs/toy")
    project.train(*words, "objective.teacher_model=run:toy", "learner.max_steps=3")
    branch = ("run.name=branch", "run.parent=student", "run.parent_step=3")
    project.train(*ALONE, "objective.teacher_model=run:toy", *branch)
    version = "SELECT DISTINCT version FROM teacher_scores"
    assert project.sql(version, run="branch") == project.sql(version, run="student")
    project.train(*words, f"objective.teacher_model={teacher}")
    versions = "SELECT count(*) FROM teacher_scores GROUP BY version ORDER BY min(trajectory_id)"
    assert project.sql(versions, run="student") == [(9,), (3,)]
    assert "Every check holds" in project.run("verify", "--run", "student")


def test_a_teacher_that_fails_gives_null_and_stops_the_run_only_if_it_mostly_does(
    project, tmp_path
):
    short = make_model(tmp_path / "short", max_position_embeddings=60)
    project.write_tasks(
        "train.jsonl", [{"prompt": f"{n}" + "." * 80 * (n % 4 == 0)} for n in range(40)]
    )
    words = (*ALONE, f"objective.teacher_model={short}")
    project.train(*words)
    failed = project.sql(
        "SELECT DISTINCT s.logprob, kl, token_logprobs, reason, trained_count "
        "FROM teacher_scores s JOIN trajectories USING (trajectory_id) "
        "WHERE s.error LIKE '%context of 60'"
    )
    assert failed == [(None, None, None, "no_teacher_score", 0)]
    assert "Every check holds" in project.run("verify")
    strict = ("teacher.max_failure_rate=0.1", "run.name=strict", "learner.max_steps=9")
    assert "do not fit the teacher's context" in project.refusal(
        "train", "toy.yaml", *words, *strict
    )


def test_a_teacher_with_another_vocabulary_is_refused_at_the_start(project, teacher):
    file = shutil.copytree(teacher, Path("other")) / "tokenizer.json"
    content = json.loads(file.read_text())
    known = content["model"]["vocab"]
    known["a"], known["b"] = known["b"], known["a"]
    file.write_text(json.dumps(content))
    message = project.refusal("train", "toy.yaml", *ALONE, "objective.teacher_model=other")
    assert "objective.teacher_model: other has another tokenizer than the policy" in message
    assert message.strip().removeprefix("error: ") in project.failure(
        "doctor", "toy.yaml", *ALONE, "objective.teacher_model=other"
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("objective.loss=OPD", "OPD needs teacher_model"),
        ("objective.teacher_model=a", "teacher_model has no effect unless loss is"),
        ("teacher.replicas=2", "teacher.replicas has no effect unless objective.loss is OPD"),
        (
            "{} sampler.num_generations=1 objective.reward_weight=1",
            "set objective.reward_weight to 0",
        ),
        ("{} objective.shift_mask=0.2 sampler.top_k=9", "the effect of sampler.top_k for a drift"),
        ("{} objective.teacher_model=http://127.0.0.1:port/v1", "is not a valid URL"),
        ("{} objective.teacher_model=http://[::1/v1", "is not a valid URL"),
        ("{} rewards=[] objective.reward_weight=1", "but rewards is empty"),
        ("{} objective.epsilon=0.1", "epsilon has no effect"),
        ("{} teacher.timeout=5", "unless a teacher is a server's URL"),
        ("objective.turn_credit=gigpo", "unless the run samples episodes"),
        ("objective.multi_objective_aggregation=normalize_then_sum", "two rewards have a weight"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(project, words, cause):
    words = words.format("objective.loss=OPD objective.teacher_model=a").split()
    assert cause in project.refusal("train", "toy.yaml", *words)
