"""Each rule's values, and the references that it refuses."""

import json
import math
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.errors import DataError
from rollbook_rewarder.rules import RULES
from rollbook_rewarder.scorer import task_checker
from tests.rewarder.support import (
    entries,
    rewards,
    scorer_of,
    task_of,
    value,
)

CLICK = {"action_type": "click", "bbox": [10, 10, 50, 30]}
T1 = "<timestep>1 to 2</timestep>"
T2 = "I notice a door.\n\nWait, because it opens.\nDone."
ANSWERS = {
    "single_choice": "B",
    "mqa_answer_reward": "B",
    "action_reward": CLICK,
    "iou": [10, 20],
    "iou_v2": [10, 20],
    "one_box_iou": [0, 0, 10, 10],
}


def columns_for(name):
    return {"duration": 50, "task_type": "mqa" if name == "mqa_answer_reward" else "tg"}


def action(kind, **fields):
    return f"<answer>{json.dumps({'action_type': kind} | fields)}</answer>"


@pytest.mark.parametrize(
    ("name", "completion", "answer", "expected"),
    [
        ("action_reward", '[Plan] ```{"action_type": "wait"}```', {"action_type": "wait"}, 1),
        ("format_reward", "ok <answer></answer>", None, 1),
        ("format_reward", "<answer>x", None, 0),
        ("format_reward", "</answer><answer>", None, 0),
        ("format", "<think>a</think> <answer>b</answer>", None, 1),
        ("format", " <think>a\nb</think>\n<answer>b</answer>\n", None, 1),
        ("format", "so <think>a</think><answer>b</answer>", None, 0),
        ("format", "<think>a</think><answer>b</answer><answer>c</answer>", None, 0),
        ("one_box_format", "at [5,0,15,10]", None, 1),
        ("one_box_format", "[5, 0, 15, 10] [1,2,3,4]", None, 0),
        ("one_box_format", "[0.0,0,10,10]", None, 0),
        ("one_box_format", "[ 0,0,10,10]", None, 0),
        ("one_box_iou", "[0,0,10,10]", [0, 0, 10, 10], 1 - 1e-8),
        ("one_box_iou", "[5,0,15,10]", "[0,0,10,10]", 50 / (150 + 1e-6)),
        ("one_box_iou", "[10,10,0,0]", [0, 0, 10, 10], 0),
        ("one_box_iou", "nothing", [0, 0, 10, 10], 0),
        ("one_box_iou", f"[0,0,{'9' * 400},0]", [0, 0, 10, 10], 0),
        ("precision_match", " Cat ", "cat", 1),
        ("precision_match", "cat.", "cat", 0),
        ("precision_match", "0", 0, 1),
        ("exact_match", "The Po!", "po", 1),
        ("exact_match", "Nile", ["Po", "the  Nile"], 1),
        ("exact_match", "Yes.", True, 1),
        ("exact_match", "False", "no", 1),
        ("exact_match", "True.", "TRUE", 1),
        ("exact_match", "true", True, 1),
        ("exact_match", "false", True, 0),
        ("precision_match", "a\n#### Notes\nb", "a\n#### Notes\nb", 1),
        ("exact_match", "<think>Nile?</think><answer>Po</answer>", "Po", 1),
        ("exact_match", "18", 18.0, 1),
        ("exact_match", "1,000.", "So it is.\n#### 1000", 1),
        ("exact_match", "15", "1.5", 0),
        ("exact_match", "3", -3, 0),
        ("exact_match", "a.", "A", 1),
        ("exact_match", "", "A", 0),
        ("exact_match", "-", "+", 0),
        ("action_reward", action("click", x=50, y=30), CLICK, 1),
        ("action_reward", '{"action_type": "click", "x": "20", "y": 20}', CLICK, 1),
        ("action_reward", '```json\n{"action_type":"click","x":20,"y":20}\n```', CLICK, 1),
        ("action_reward", action("click", x=51, y=30), CLICK, 0),
        ("action_reward", action("long_press", x=20, y=20), CLICK, 0),
        ("action_reward", "<answer>[20, 20]</answer>", CLICK, 0),
        ("action_reward", action("Click", x=20, y=20), json.dumps(CLICK), 1),
        ("action_reward", action("click", x=[20], y=math.nan), CLICK, 0),
        ("action_reward", action("click", x=3, y=4), action("click", x=3, y=4), 1),
        ("action_reward", action("click", x=3, y=5), action("click", x=3, y=4), 0),
        ("action_reward", action("scroll", direction=" UP "), action("scroll", direction="up"), 1),
        ("action_reward", action("scroll"), action("scroll", direction="up"), 0),
        ("action_reward", action("input_text", text="a\nb"), action("input_text", text="a\nb"), 1),
        ("action_reward", action("input_text", text="ab"), action("input_text", text="a\nb"), 0),
        ("action_reward", action("open_app", app_name="x"), action("open_app", app_name="X"), 1),
        ("action_reward", action("wait"), {"action_type": "wait"}, 1),
    ],
)
def test_a_rule_gives_its_documented_value(name, completion, answer, expected):
    assert value(name, completion, answer) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("It makes 1,000 eggs.", 1000, 1),
        ("$18.00", "She has 9 * 2 = 18.\n#### 18", 1),
        ("-3", "-3", 1),
        ("3", "-3", 0),
        ("a loss: -$5", -5, 1),
        ("−5", -5, 1),
        ("#### 72", 72.0, 1),
        ("so 16-3", 3, 0),
        ("1,2,3", 3, 0),
        ("1,2345", 2345, 0),
        ("about .5", 0.5, 1),
        ("well...5", 5, 1),
        ("\\boxed{12{,}500}", "12,500", 1),
        ("1e-5", 0.00001, 1),
        ("0", 0, 1),
        ("5", "Half is 10/2 = <<10/2=5>>5 eggs.", 1),
        ("-5", "In 2020 -5", 1),
        ("18", "\\boxed{18}", 1),
        ("none", 0, 0),
        ("18, or 19", 18, 0),
        ("12345678901234567891", 12345678901234567890, 0),
    ],
)
def test_last_number_reads_what_people_write(completion, answer, expected):
    assert value("last_number", completion, answer) == expected


@pytest.mark.parametrize(
    ("completion", "schema", "expected"),
    [
        ("<answer>4</answer> in 2 steps", "answer", 1),
        ("4", "answer", 0),
        ("<think><answer>4</answer></think> unsure", "answer", 0),
        ("<final>3</final><final>4</final>", "final", 1),
        ("\\boxed{3}, no: \\boxed{\\text{is} 4} by rule 9", "boxed", 1),
        ("\\fbox{4} 9", "boxed", 1),
        ("\\boxed{4", "boxed", 0),
    ],
)
def test_an_answer_schema_says_where_the_answer_must_be(completion, schema, expected):
    assert value("last_number", completion, 4, answer_schema=schema) == expected


@pytest.mark.parametrize(
    ("completion", "iou", "iou_v2"),
    [
        ("<answer>10 to 20</answer>", 1, 1),
        ("<answer>15 to 25</answer>", 1 / 3, 0.27),
        ("<answer>1 to 2, no: 12.5 AND 17.5</answer>", 0.5, 0.45125),
        ("<answer>1 to 2</answer><answer>-10 to 20</answer>", 1, 1),
        ("<answer>20 to 10</answer>", 0, 0),
        ("<answer>10-20</answer>", 0, 0),
        ("<answer>10s to 20s</answer>", 0, 0),
        ("10 to 20", 0, 0),
        ("<answer>10 to 200</answer>", 10 / 190, 0),
    ],
)
def test_temporal_overlap(completion, iou, iou_v2):
    assert value("iou", completion, [10, 20]) == pytest.approx(iou)
    assert value("iou_v2", completion, [10, 20], duration=50) == pytest.approx(iou_v2)


@pytest.mark.parametrize(
    ("completion", "letters"),
    [
        *(
            (text, "B")
            for text in ["The answer is B", "B. a dog", "b", "A cat? OPTION：B", "选B吧"]
        ),
        *((text, "C") for text in ["Answer: (C)", "(c)", "The answer seems to be C", "I think C"]),
        ("It is a cat, so D", "D"),
        ("no idea", ""),
    ],
)
def test_single_choice_finds_one_letter(completion, letters):
    assert "".join(x for x in "ABCDISN" if value("single_choice", completion, x.lower())) == letters


def test_mqa_applies_only_to_its_task_type():
    completions = ["<answer>(B) Dog</answer>", "<answer>Answer: B</answer>", "B"]
    with scorer_of("mqa_answer_reward") as scorer:
        assert rewards(scorer, completions, "B", task_type="mqa") == [1, 1, 0]
        assert rewards(scorer, completions, [1, 2], task_type="tg") == [None] * 3


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("reward_timestep_pair", [0.2, 0, 0.2, 0]),
        ("reward_think_length", [0.027, 0.047, 0.5, 0]),
        ("reward_keyword_usage", [0, 0.2, 0.2, 0]),
        ("reward_paragraph_structure", [0.05, 0.1, 0.1, 0]),
    ],
)
def test_reasoning_metrics(name, expected):
    texts = [f"<think>no</think><think> {t} </think>" for t in (T1, T2, (T1 + T2) * 9)] + [T2]
    assert [value(name, text) for text in texts] == pytest.approx(expected)


def test_diversity_compares_each_completion_with_its_group():
    with scorer_of("diversity_reward_func") as scorer:
        assert rewards(scorer, ["a b c d", "a b x y", "a b c d"]) == [0.25, 0.5, 0.25]
        assert rewards(scorer, ["Running dogs!", "run dog"]) == [0, 0]
        assert rewards(scorer, ["", ""]) == [0, 0]
        assert rewards(scorer, ["alone"]) == [0]


@pytest.mark.parametrize(
    ("name", "answer", "columns"),
    [
        *((name, None, columns_for(name)) for name, rule in RULES.items() if rule.read),
        *(("last_number", answer, {}) for answer in ["many", "1 or 2", "1/0", True, math.nan]),
        *(
            ("last_number", answer, {})
            for answer in [
                "12,5",
                "1.234,56",
                "2\\pi",
                "10:30",
            ]
        ),
        ("last_number", "It is 3.\n####", {}),
        ("last_number", 3, {"answer_schema": 5}),
        ("exact_match", " ", {}),
        ("exact_match", {"a": 1}, {}),
        ("math", [], {}),
        ("single_choice", "BC", {}),
        *(("iou", answer, {}) for answer in [[20, 10], [1], [1, "x"], "soon"]),
        ("iou_v2", [1, 2], {}),
        ("iou_v2", [1, 2], {"duration": 0}),
        ("one_box_iou", [5, 5, 1, 1], {}),
        ("action_reward", {"action_type": "dance"}, {}),
        ("action_reward", {"action_type": "click"}, {}),
        ("action_reward", {"action_type": "click", "bbox": [9, 9, 1, 1]}, {}),
        ("action_reward", {"action_type": "scroll"}, {}),
        ("action_reward", {"action_type": "input_text", "text": ["a"]}, {}),
    ],
)
def test_a_malformed_reference_is_refused_with_its_line(name, answer, columns):
    with pytest.raises(DataError, match=rf"tasks.jsonl:8: {name} needs"):
        task_checker(entries(name))(task_of(answer, **columns))


PIECES = ["<answer>", "</answer>", "<think>", "</think>", " to ", "[", "]", "{", '"', ",", "-", "."]


@given(
    st.lists(st.sampled_from([*PIECES, "1", "٣", "e9", "9" * 400, "\ud800"]) | st.text(max_size=4))
)
def test_any_completion_gets_a_value_from_0_to_1(pieces):
    for name in RULES:
        answer = ANSWERS.get(name, "4")
        assert 0 <= value(name, "".join(pieces), answer, **columns_for(name)) <= 1


@pytest.mark.parametrize("piece", ["1", "1,", " ", "<answer>", "[", "</think>"])
def test_a_degenerate_completion_is_scored_in_linear_time(piece):
    body = piece * (60_000 // len(piece))
    text = f"<think><timestep>{body}</think><answer>answer{body}</answer>"
    for name in RULES:
        began = time.thread_time()
        assert value(name, text, ANSWERS.get(name, "4"), **columns_for(name)) <= 1
        assert time.thread_time() - began < 2, name  # a quadratic rule takes far longer


def test_rules_load_no_heavy_library():
    code = """if True:
        import sys
        from rollbook_rewarder.score_file import score_rows
        from rollbook_rewarder.scorer import Scorer
        from rollbook_rewarder.settings import RewardSettings
        with Scorer([RewardSettings(name="last_number")]) as scorer:
            print(next(score_rows(scorer, [("", {"completion": "1", "answer": 1})]))[1].reward)
        print({"torch", "openai", "sympy", "fastapi", "sqlalchemy", "ray"} & set(sys.modules))"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["1.0", "set()"]
