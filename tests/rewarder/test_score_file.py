"""`rollbook score`, on files of completions."""

import json

import pytest

from rollbook.cli import main


@pytest.fixture
def score(tmp_path, capsys):
    def run(rows, *arguments):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        status = main(["score", *map(str, arguments), str(tmp_path / "rows.jsonl")])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def test_score_prints_each_row_with_its_reward(score):
    rows = [
        {"id": 1, "completion": "It is 1,000 \ud800", "answer": "#### 1000"},
        {"Response": [{"role": "assistant", "content": "1"}], "ground_truth": 0},
    ]
    status, printed, err = score(rows, "--reward", "last_number")
    assert (status, printed) == (0, [rows[0] | {"reward": 1}, rows[1] | {"reward": 0}])
    assert "2 of 2 rows, mean reward 0.5" in err


def test_score_sums_weights_and_counts_a_metric_that_is_asked_for(score):
    rows = [{"completion": "<think>abcd</think><answer>1</answer>", "reward_error": "old"}]
    _, [row], _ = score(rows, "--reward", "format=0.5", "--reward", "reward_think_length")
    assert row["reward"] == 0.504
    assert row["reward_scores"] == {"format": 1, "reward_think_length": 0.004}
    assert "reward_error" not in row


def test_score_finds_groups_by_task_and_keeps_the_order(score):
    texts = [("p", "a b c d"), ("q", "z"), ("p", "a b x y"), ("p", "a b c d")]
    rows = [{"prompt": prompt, "completion": text} for prompt, text in texts]
    _, printed, _ = score(rows, "--reward", "diversity_reward_func")
    assert [row["reward"] for row in printed] == [0.25, 0, 0.5, 0.25]


CLICK = {"action_type": "click", "x": 1, "y": 2}
CLIP = {"video": "k.mp4", "duration": 9, "timestamp": [2, 8], "sentence": "A door opens."}
EXCHANGE = [{"from": "human", "value": "Next?"}, {"from": "gpt", "value": CLICK}]


@pytest.mark.parametrize(
    ("row", "completion", "reward"),
    [
        ({"question": "q", "answer": "9 * 200\n#### 1,800"}, "1800", "precision_match"),
        ({"prompt": "q", "reward_model": {"ground_truth": "18"}}, "18", "last_number"),
        (CLIP, "<answer>2 to 8</answer>", "iou_v2"),
        ({"image": "a.png", "conversations": EXCHANGE}, json.dumps(CLICK), "action_reward"),
        ({"Answer": 4, "Answer Schema": "boxed"}, "\\boxed{4} in 2 steps", "last_number"),
        ({"answer": 4, "final_answer": 5}, "4", "last_number"),
        ({"answers": '["Po", "Eridanus"]'}, "Po", "exact_match"),
    ],
)
def test_score_reads_a_task_as_a_run_does(score, row, completion, reward):
    rows = [row | {"completion": text} for text in (completion, "")]
    _, printed, _ = score(rows, "--reward", reward)
    assert printed == [rows[0] | {"reward": 1}, rows[1] | {"reward": 0}]


def test_score_gives_functions_each_rows_own_columns(score, plugin):
    group = plugin("def f(completions, level, **_): return level", "group.py")
    single = plugin("def f(completion, level, question): return level * len(question)", "one.py")
    rows = [{"question": "Why?", "completion": "a", "level": level} for level in (1, 2)]
    _, printed, _ = score(rows, "--reward", group, "--reward", single)
    assert [row["reward"] for row in printed] == [5, 10]


@pytest.mark.parametrize("more", [[], ["--reward=diversity_reward_func"]])
def test_score_reads_a_table_and_leaves_an_empty_cell_unscored(tmp_path, capsys, more):
    table = tmp_path / "rows.csv"
    table.write_bytes("Gold;Reply;Scorer\nRhône;;llm\nRhône;rhône;llm\n".encode("cp1252"))
    columns = [f"--column={pair}" for pair in ("answer=gold", "completion=reply", "score_funcs=")]
    flags = ["--reward=exact_match", "--encoding=cp1252", *columns, *more]
    assert main(["score", *flags, str(table)]) == 0
    empty, full = map(json.loads, capsys.readouterr().out.splitlines())
    assert (empty["reward"], full["reward"]) == (None, 1)
    assert "empty cell" in empty["reward_error"]


def test_score_takes_a_judge_from_a_config_and_fails_if_most_rows_do(score, judge, tmp_path):
    config = tmp_path / "judge.yaml"
    config.write_text(json.dumps({"rewards": ["llm"], "rewarder": {"judge": judge.settings()}}))
    judge.script = lambda body: "score: 1" if "dog" in str(body) else (500, {}, "down")
    rows = [{"completion": text, "answer": "cat"} for text in ("dog", "emu", "ox")]
    status, printed, err = score(rows, "--config", config)
    assert (status, [row["reward"] for row in printed]) == (1, [1, None, None])
    assert "HTTP 500: down" in printed[1]["reward_error"]
    assert "2 failed" in err


@pytest.mark.parametrize(
    ("row", "arguments", "message"),
    [
        ({"text": "1"}, ["--reward", "format"], "has no `completion`"),
        ({"completion": {"a": 1}}, ["--reward", "format"], "must be text"),
        ({"completion": "1"}, ["--reward", "last_number"], "rows.jsonl"),
        ({}, ["--reward", "format=much"], "must be a number"),
        ({}, ["--reward", "reward_model"], "--config"),
        ({"completion": "1", "scorer": "llm"}, ["--reward", "format"], "--column score_funcs="),
        ({}, [], "Name a reward"),
    ],
)
def test_score_explains_bad_input(score, row, arguments, message):
    status, printed, err = score([row], *arguments)
    assert (status, printed, message in err) == (1, [], True)
