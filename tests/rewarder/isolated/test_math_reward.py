"""The `math` reward. Its longer tables are in `rules/test_extraction.py`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rewarder.support import (
    outcomes,
    rewards,
    scorer_of,
)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("so $\\boxed{\\frac{1}{2}}$", 0.5, 1),
        ("$\\sqrt{12}$", "2\\sqrt{3}", 1),
        ("It is 2", "2\\sqrt{3}", 0),
        ("She makes 1000 dollars.", "It is $2 * 500 = $1,000\n#### 1,000", 1),
        ("0.00001", 1e-5, 1),
        pytest.param("\\boxed{7}" + " and so on" * 100_000, "Thus $\\boxed{7}$.", 1, id="long"),
        ("", "7", 0),
        ("7", "}", "math-verify finds no answer in the reference '}'"),
    ],
)
def test_math_gives_the_right_score_off_the_main_thread(math_scorer, completion, answer, expected):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(outcomes, math_scorer, [completion], answer).result() == [expected]


def test_an_expression_that_cannot_be_compared_in_time_is_no_score():
    with scorer_of({"name": "math", "timeout": 0.2}, processes=1) as scorer:
        found = outcomes(scorer, ["\\boxed{9^{9^{9^9}}}"], "7")
    assert found == ["no result in 0.2 s; its process was killed"]


def test_math_reads_bare_expressions_and_prose_with_or_without_tags(math_scorer):
    cases = [
        ("2\\sqrt{3}", "2\\sqrt{3}", 1),
        ("2\\sqrt{3}", "2", 0),
        ("1 + x^2", "x^2 + 1", 1),
        ("\\$18.00", "18", 1),
        ("$18", "18", 1),
        ("18.", "18", 1),
        ("**18**", "18", 1),
        ("#### 18", "18", 1),
        ("A: 18", "18", 1),
        ("So 18", "18", 1),
        ("18 eggs", "18", 1),
        ("18€", "18", 1),
        ("18!", "18", 1),
        ("(1, 2)", "(1,2)", 1),
        ("50%", "50", 1),
        ("9 * 2 = 18", "18", 1),
        ("The answer is 18", "18", 1),
        ("\\text{no solution}", "\\text{no solution}", 1),
        ("I cannot say.", "18", 0),
        ("", "18", 0),
    ]
    for text, answer, expected in cases:
        texts = [text, f"<think>\\boxed{{2}}</think><answer>{text}</answer>"]
        assert rewards(math_scorer, texts, answer) == [expected] * 2, text
        assert rewards(math_scorer, texts, answer, answer_schema="answer") == [0, expected], text
