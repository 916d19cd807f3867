"""The reward `reasoning_gym`, on the real package's tasks as JSON gives them back."""

import json
from functools import cache

import pytest
import reasoning_gym

from rollbook_core.errors import DataError
from tests.rewarder.support import outcomes, scorer_of, task_of

# Their scorers give the answer to `eval`, or to sympy, which does.
EVALUATING = (
    *("binary_matrix", "spiral_matrix", "string_insertion", "n_queens", "countdown", "puzzle24"),
    *("polynomial_multiplication", "simple_integration", "intermediate_integration"),
)


@pytest.fixture(scope="module")
def scorer():
    with scorer_of({"name": "reasoning_gym", "timeout": 120}, processes=1) as started:
        yield started


@cache
def entry_of(name):
    options = {"n": 4, "max_remove": 2} if name == "n_queens" else {}
    return json.dumps(reasoning_gym.create_dataset(name, seed=1, size=1, **options)[0])


def scores(scorer, name, replies, reference=None, **metadata):
    entry = json.loads(entry_of(name))
    origin = {"generator": name, "options": {}, "metadata": entry["metadata"] | metadata}
    return outcomes(scorer, replies, reference or entry["answer"], reasoning_gym=origin)


def test_only_the_whole_final_answer_counts(scorer):
    right = ["12", "So <answer> 12 </answer>", r"\boxed{12}", "The answer is **12**. Any more?"]
    wrong = ["112", "12 or 13", "11, 12, 13", "not 12", "<think>12", "", "<answer></answer>12"]
    for name in ("gcd", "chain_sum", "gsm_symbolic"):
        assert scores(scorer, name, right + wrong, "12") == [1] * len(right) + [0] * len(wrong)


def test_a_verdicts_case_and_a_numbers_commas_do_not_count(scorer):
    assert scores(scorer, "ransom_note", ["true", "TRUE.", "false"], "True") == [1, 1, 0]
    assert scores(scorer, "basic_arithmetic", ["15,996", "1,5996"], "15996") == [1, 0]


def test_any_solution_counts_where_there_are_many(scorer):
    replies = ["(8 - 2) * 4 * 1", "4*(8-2)/1", "8 + 2 + 4 + 1"]
    assert scores(scorer, "puzzle24", replies, numbers=[1, 2, 4, 8]) == [1, 1, 0]
    replies = ["x**2 + C", "(x - 1)*(x + 1)", "x**3", "integrate(2*x)"]
    assert scores(scorer, "simple_integration", replies, integrand="2*x", variable="x") == [
        1,
        1,
        0,
        0,
    ]
    colours = json.loads(entry_of("graph_color"))["metadata"]["possible_answer"]
    replies = [json.dumps(colours), json.dumps(dict.fromkeys(colours, 1))]
    assert scores(scorer, "graph_color", replies) == [1, 0]


@pytest.mark.parametrize("name", ["rearc", "number_sorting", "bitwise_arithmetic"])
def test_a_scorer_that_needs_tuples_or_evaluates_its_own_task_still_works(scorer, name):
    answer = json.loads(entry_of(name))["answer"]
    respelt = answer.upper() if name == "bitwise_arithmetic" else answer.replace(" ", "  ")
    assert respelt != answer
    assert scores(scorer, name, [respelt]) == [1]


@pytest.mark.parametrize(
    ("name", "reference", "reply", "metadata"),
    [
        ("coin_flip", "0.25", "0", {}),
        ("coin_flip", "0.00006103515625", "0", {}),
        ("complex_arithmetic", None, "nan", {}),
        ("countdown", None, "2**3", {"numbers": [2, 3], "target": 8}),
        ("figlet_font", "abcdefghijk", "abcdefghijz", {}),
        ("fraction_simplification", "1/2", r"\frac{1}{2} or \frac{1}{3}", {}),
        ("game_of_life", "[[1]]", "[[1, 0]]", {}),
        ("game_of_life_halting", "True", "False", {}),
        ("gsm_symbolic", "5", "-5", {}),
        ("letter_jumble", "a cat", "a cat act", {}),
        ("number_format", "1.001", "1.002", {"solution": 1.001}),
        ("number_sorting", "[1, 2]", "[1.5, 2.5]", {"direction": "ascending"}),
        ("polynomial_equations", "1.0", "1.0, maybe", {}),
        ("puzzle24", None, "6+6+6+6", {"numbers": [1, 2, 4, 8]}),
        ("spell_backward", "abcdef", "abcdefg", {}),
        ("time_intervals", "3 days", "3 or 4", {"task_type": "date"}),
    ],
)
def test_a_wrong_answer_that_the_package_takes_for_right_scores_zero(
    scorer, name, reference, reply, metadata
):
    if name == "fraction_simplification":
        metadata = {"simplified_numerator": 1, "simplified_denominator": 2}
    entry = json.loads(entry_of(name))
    entry = {"answer": reference or entry["answer"], "metadata": entry["metadata"] | metadata}
    assert reasoning_gym.get_score_answer_fn(name)(reply, entry) == pytest.approx(1)
    assert scores(scorer, name, [reply], reference, **metadata) == [0]


@pytest.mark.parametrize("name", ["color_cube_rotation", "prime_factorization", "rubiks_cube"])
def test_nonsense_gets_no_consolation_and_is_no_failure(scorer, name):
    assert scores(scorer, name, ["junk words"]) == [0]


@pytest.mark.parametrize("name", EVALUATING)
def test_an_answer_is_never_run(scorer, name, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    replies = [code, f"sin({code!r})", "9**9**9**9", "entry['answer']"]
    assert scores(scorer, name, replies) == [0] * len(replies)
    assert not (tmp_path / "ran").exists()
    reasoning_gym.get_score_answer_fn(name)(code, json.loads(entry_of(name)))
    assert (tmp_path / "ran").exists()  # as it would have been without the reward's guard


def test_an_answer_that_takes_for_ever_has_no_score():
    with scorer_of({"name": "reasoning_gym", "timeout": 0.3}) as hasty:
        [error] = scores(hasty, "polynomial_multiplication", ["((99**999)**999)**99"])
    assert "no result in 0.3 s" in error


def test_other_tasks_are_left_to_other_rewards_and_a_damaged_one_is_refused(scorer):
    assert not scorer.check(task_of("12"))
    with pytest.raises(DataError, match=":8: reasoning_gym needs `reasoning_gym` to"):
        scorer.check(task_of("12", reasoning_gym="gcd"))
