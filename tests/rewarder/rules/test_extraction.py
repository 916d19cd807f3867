"""The rules grade replies as a careful person would."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.data.builtin.arithmetic import arithmetic_tasks
from tests.rewarder.rules.labelled_replies import (
    CHOICES,
    EXPRESSIONS,
    NO_ANSWER,
    NO_CHOICE,
    NUMBERS,
    STYLES,
    TEXTS,
)
from tests.rewarder.support import rewards, scorer_of, value


@pytest.fixture(scope="module")
def scorers(math_scorer):
    with (
        scorer_of("last_number") as last_number,
        scorer_of("exact_match") as exact_match,
        scorer_of("single_choice") as single_choice,
    ):
        yield {
            "math": math_scorer,
            "last_number": last_number,
            "exact_match": exact_match,
            "single_choice": single_choice,
        }


def misgraded(scorer, table, prompt="Why?"):
    return [
        (reference, reply, score)
        for reference, *kinds in table
        for replies, expected in zip(kinds, (1, 0), strict=True)
        for reply, score in zip(replies, rewards(scorer, replies, reference, prompt), strict=True)
        if score != expected
    ]


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("last_number", "18", "19"),
        ("last_number", "-1,250.5", "1,250.5"),
        ("math", "18", "19"),
        ("math", "5\\sqrt{7}", "5"),
        ("math", "(2, -6)", "(-6, 2)"),
        ("math", "x^2 + 2x", "x^2"),
        ("exact_match", "Paris", "Lyon"),
        ("exact_match", "St. Louis", "Louis"),
        ("single_choice", "A", "C"),
        ("single_choice", "I", "J"),
    ],
)
def test_every_rule_finds_the_final_answer_in_every_style(scorers, name, right, wrong):
    styles = [each for each in STYLES if "\\text" not in each or not set(right) & set("\\^")]
    stated = [style.format(right) for style in styles]
    others = [style.format(wrong) for style in styles] + [s.format(right, wrong) for s in NO_ANSWER]
    assert misgraded(scorers[name], [(right, stated, others)]) == []


@pytest.mark.parametrize("name", ["last_number", "math"])
def test_a_number_is_read_whole_with_its_unit(scorers, name):
    assert misgraded(scorers[name], NUMBERS) == []


@pytest.mark.parametrize(
    ("names", "prompt", "reference", "right", "wrong"),
    [
        (
            ["last_number", "math"],
            "What is 96 / 2?",
            "48",
            ["96 / 2 = 48", "48 = 96/2", "$\\frac{96}{2} = 48$", "96 / 2 is 48."],
            [
                *("96 / 2", "To solve 96 / 2, we need", "96 ÷ 2 =", "The answer is (96/2)."),
                *("\\boxed{\\dfrac{96}{2}}", "96 / 2 = 47", "47 = 96/2", "96 / 2 = 27.6%||"),
            ],
        ),
        (
            ["last_number", "math"],
            "What is 100 / 10?",
            "10",
            ["100 divided by 10 equals 10.", "Answer: 100 divided by 10 is 10"],
            ["Twenty is 100 divided by 10.", "To find 100 divided by 10, we need"],
        ),
        (["last_number", "math"], "What is 8 - 4?", "4", ["8 minus 4 is 4"], ["Take 8 minus 4."]),
        (["last_number", "math"], "What is 0 + 7?", "7", ["0 plus 7 = 7"], ["It is 0 plus 7"]),
        (["last_number", "math"], "What is 1 * 9?", "9", ["9 times"], ["1 multiplied by 9"]),
        (["last_number", "math"], "7 divided by 2 = ?", "3.5", ["3 1/2", "3.50"], ["7/2"]),
        (["last_number", "math"], "Calculate: 10^3", "1000", ["10^3 = 1,000"], ["10^{3}", "10³"]),
        (["last_number", "math"], "Simplify the fraction 6/8.", "3/4", ["0.75"], ["6/8"]),
        (["last_number", "math"], "Simplify 3/4.", "\\frac{3}{4}", ["3/4"], ["4/3"]),
        (["last_number", "math"], "Heads has chance 1/2. And tails?", "0.5", ["1/2"], ["2"]),
        (["last_number", "math"], "What is 1/2 of 1?", "0.5", ["1/2"], ["1"]),
        (["last_number"], "Halve 96.", "48", ["96/2 = 48"], ["96/2", "Answer: 48/1"]),
        (["last_number"], "Write 2 in thirds.", "6/3", ["6/3"], ["5/3"]),
        (
            ["math"],
            "What is 12 times 4?",
            "48",
            ["12 x 4 = 48"],
            ["For '12 * 4', first", "$12 \\times 4$"],
        ),
        (["math"], "Factor $x^2 - 1$.", "(x-1)(x+1)", ["x^2-1 = (x+1)(x-1)"], ["x^{2} - 1"]),
        (["math"], "Solve $2x + 3 = 7$.", "x = 2", ["x = 2", "2"], ["2x + 3 = 7"]),
        (["math"], "Find $x + y$.", "x + y = 5", ["x + y = 5"], ["x + y = 6"]),
    ],
)
def test_repeating_the_question_is_no_answer(scorers, names, prompt, reference, right, wrong):
    for name in names:
        assert misgraded(scorers[name], [(reference, right, wrong)], prompt) == []


@pytest.mark.parametrize("name", ["last_number", "math"])
def test_no_task_of_the_quickstart_is_answered_by_its_own_question(scorers, name):
    for task in arithmetic_tasks("eval"):
        replies = [task.prompt, f"{task.prompt[8:-1]} = {task.answer}"]
        assert rewards(scorers[name], replies, task.answer, task.prompt) == [0, 1], task.prompt


def test_math_compares_whole_expressions(scorers):
    assert misgraded(scorers["math"], EXPRESSIONS) == []


def test_exact_match_keeps_the_signs_that_mean_something(scorers):
    assert misgraded(scorers["exact_match"], TEXTS) == []


@pytest.mark.parametrize(("replies", "meant"), [(CHOICES, "D"), (NO_CHOICE, "")])
def test_the_choice_is_the_one_that_a_reply_settles_on(scorers, replies, meant):
    table = [(x, replies, []) if x == meant else (x, [], replies) for x in "ABCDI"]
    assert misgraded(scorers["single_choice"], table) == []


def test_a_choice_may_be_named_by_its_text_in_the_prompt(scorers):
    prompt = [{"role": "user", "content": "Which?\nA. Lyon\nB. Paris\nC. 12 N\nAnswer:"}]
    table = [
        ("B", ["Paris", "The answer is Paris.", "B, as with K"], ["Lyon", "Answer: Paris or Lyon"]),
        ("(C)", ["\\boxed{12\\text{ N}}"], ["12"]),
    ]
    assert misgraded(scorers["single_choice"], table, prompt) == []


@pytest.mark.parametrize(
    ("name", "reference", "right", "wrong"),
    [
        ("precision_match", "cat", "Cat", "dog"),
        ("mqa_answer_reward", "J", "J", "B"),
        ("one_box_iou", [0, 0, 9, 9], "[0, 0, 9, 9]", "[20, 20, 30, 30]"),
        ("iou", [10, 20], "10 to 20", "30 to 40"),
        ("action_reward", {"action_type": "wait"}, '{"action_type": "wait"}', "{}"),
    ],
)
def test_the_other_rules_read_only_the_final_answer(name, reference, right, wrong):
    def score(reply):
        task_type = "mqa" if name == "mqa_answer_reward" else "tg"
        return round(value(name, reply.format(right, wrong), reference, task_type=task_type))

    assert score("<think><answer>{1}</answer></think><answer>{0}</answer>") == 1
    assert score("<answer>{1}</answer> No: <answer>{0}</answer>") == 1
    assert score("<think><answer>{0}</answer>") == 0
    assert score("<answer>{0}</answer></think>Unsure.") == 0
    assert score("<answer>{1} or {0}</answer>") == 0


def test_reasoning_does_not_count_towards_a_format():
    assert value("format_reward", "<think>I will write <answer>…</answer>") == 0
    assert value("one_box_format", "<think>[1,1,2,2]?</think>[0,0,9,9]") == 1
    assert value("one_box_format", "<think>[1,1,2,2]") == 0


def test_part_of_a_clock_time_is_not_seconds():
    assert value("iou", "<answer>1:10 to 20</answer>", [10, 20]) == 0


def test_reasoning_that_the_prompt_opened_is_measured():
    assert value("reward_think_length", "abcd</think>7") == 0.004


@given(st.integers(-(10**30), 10**30), st.sampled_from(STYLES), st.sampled_from(["{}", "{:,}"]))
def test_an_integer_equals_itself_and_not_its_neighbour(scorers, number, style, spelling):
    replies = [style.format(spelling.format(each)) for each in (number, number + 1)]
    for name in ("last_number", "math", "exact_match"):
        assert rewards(scorers[name], replies, number) == [1, 0]


@given(st.integers(101, 998), st.integers(-60, 60))
def test_equality_does_not_depend_on_the_scale(scorers, digits, power):
    replies = [f"\\boxed{{{each / 100} \\times 10^{{{power}}}}}" for each in (digits, digits + 1)]
    for name in ("last_number", "math"):
        assert rewards(scorers[name], replies, f"{digits}e{power - 2}") == [1, 0]


@given(st.lists(st.sampled_from([*STYLES, *NO_ANSWER]), max_size=4), st.sampled_from(STYLES))
def test_reasoning_never_changes_a_score(scorers, thoughts, style):
    for name, right, wrong in [("last_number", "18", "19"), ("single_choice", "B", "C")]:
        thought = " ".join(each.format(right, wrong) for each in thoughts if "</" not in each)
        replies = [f"<think>{thought}</think>{style.format(each)}" for each in (right, wrong)]
        assert rewards(scorers[name], [*replies, f"<think>{thought}"], right) == [1, 0, 0]


@given(st.integers(-(10**15), 10**15), st.sampled_from(["{}", "{:,}", "${:,}.00", "#### {}."]))
def test_last_number_reads_any_spelling_of_the_last_of_several_numbers(scorers, number, spelling):
    replies = [f"First 7, then {spelling.format(each)}" for each in (number, number + 1)]
    assert rewards(scorers["last_number"], replies, number) == [1, 0]
