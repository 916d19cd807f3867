"""Whole runs, where task files, rewards and rescoring meet."""

import pytest
import yaml

FUNCTIONS = """
def as_in_trl(prompts, completions, completion_ids, solution, level, **columns):
    assert prompts[0][-1]["role"] == "user" and solution[0].endswith("#### 1,200")
    assert [reply["role"] for [reply] in completions] == ["assistant"] * len(prompts)
    return [len(ids) if n % 2 else None for ids, n in zip(completion_ids, level, strict=True)]

def digits(completion):
    return sum(c.isascii() and c.isdigit() for c in completion) + len(completion) / 100
"""
NEW = "rewards=[more.py:digits]"
VALUE = "(SELECT value FROM scores s WHERE s.trajectory_id = t.trajectory_id AND function = '{}')"
SCORED = "FROM trajectories t WHERE reward IS NOT NULL"


@pytest.fixture
def project(project):
    (project.folder / "more.py").write_text(FUNCTIONS)
    return project


def test_a_run_sums_weighted_rewards_with_a_function_written_for_trl(project):
    rows = [
        {"messages": [{"role": "user", "content": f"Task {n}"}], "level": n}
        | {"answer": "48 * 25\n#### 1,200"}
        for n in range(40)
    ]
    project.write_tasks("train.jsonl", rows)
    rewards = (
        "[{name: mine.py:letters, weight: 2}, {name: more.py:as_in_trl, weight: -0.5, label: trl},"
        " last_number, {name: mine.py:broken, weight: 0}]"
    )
    project.train(f"rewards={rewards}", "data.eval=null", "data.shuffle=false")

    values = ", ".join(map(VALUE.format, ("mine.py:letters", "trl", "last_number")))
    scored = project.sql(f"SELECT reward, completion_tokens, {values} {SCORED}")
    assert {trl is None for *_, trl, _ in scored} == {True, False}
    for reward, tokens, letters, trl, right in scored:
        assert trl in (None, tokens)
        assert reward == pytest.approx(2 * letters - 0.5 * (trl or 0) + right)
    failed = project.sql("SELECT DISTINCT function FROM scores WHERE error IS NOT NULL")
    assert failed == [("mine.py:broken",)]
    assert project.value("SELECT count(*) FROM steps") == 4


def test_a_mixture_chooses_among_the_configured_rewards(project):
    entries = [
        {"json_path": file, "mapper": "auto", "sampling_strategy": "first:6", "score_funcs": name}
        for file, name in (("train.jsonl", "digits"), ("eval.jsonl", "letters"))
    ]
    (project.folder / "mix.yaml").write_text(yaml.safe_dump({"datasets": entries}))
    data = ["data.train=mix.yaml", "data.eval=null"]
    message = project.refusal("train", "toy.yaml", *data)
    assert "train.jsonl, line 1: score_funcs names 'digits', which is not in `rewards`" in message

    project.train(*data, "rewards=[mine.py:letters,more.py:digits]")
    applied = project.sql(
        "SELECT DISTINCT substr(key, 1, 4), function FROM tasks JOIN trajectories USING (task_id) "
        "JOIN scores USING (trajectory_id) WHERE value IS NOT NULL ORDER BY 1"
    )
    assert applied == [("eval", "mine.py:letters"), ("trai", "more.py:digits")]


def test_a_rescored_run_resumes_with_the_new_rewards(project, trained):
    trained()
    history = project.sql("SELECT step, reward, loss FROM steps ORDER BY step")
    old = project.sql(f"SELECT trajectory_id, reward {SCORED} ORDER BY 1")
    assert "rewards was" in project.refusal("train", "toy.yaml", NEW, "learner.max_steps=6")

    assert "Stored." in project.run("rescore", "toy.yaml", NEW)
    assert "rewards was" in project.refusal("train", "toy.yaml", "learner.max_steps=6")
    project.train(NEW, "learner.max_steps=6")

    steps = project.sql("SELECT step, reward, loss FROM steps ORDER BY step")
    assert (len(steps), steps[:4]) == (6, history)
    assert (
        project.sql("SELECT trajectory_id, value FROM scores WHERE counted = 0 ORDER BY 1") == old
    )
    now = project.sql(f"SELECT reward, {VALUE.format('more.py:digits')} {SCORED}")
    assert len(now) > len(old)
    assert all(reward == value for reward, value in now)


def test_another_run_trains_offline_on_the_new_scores(project, trained):
    trained()
    rewards = f"SELECT completion, reward {SCORED} AND split = 'train' ORDER BY 1, 2"
    old = project.sql(rewards)
    project.run("rescore", "toy.yaml", NEW)
    offline = ["run.name=offline", "data.train=run:toy", "sampler.enable_sampling=false", NEW]
    project.train(*offline, "data.epochs=1", "learner.max_steps=99")

    assert project.sql(rewards, run="offline") == project.sql(rewards) != old
    advantages = project.sql(
        "SELECT advantage, "
        "reward - (SELECT avg(reward) FROM trajectories WHERE group_id = t.group_id) "
        "FROM trajectories t WHERE trained_count > 0 AND abs(advantage) > 1e-4",
        run="offline",
    )
    assert advantages
    assert all(advantage * above_mean > 0 for advantage, above_mean in advantages)
    assert "Rescore that" in project.refusal("rescore", "toy.yaml", *offline)
