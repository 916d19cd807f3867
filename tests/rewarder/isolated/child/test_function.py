"""What a user's function may return or raise, and what makes it unusable."""

import re
from pathlib import Path

import pytest

from rollbook_core.errors import ConfigError
from rollbook_rewarder.scorer import task_checker
from tests.rewarder.support import (
    entries,
    outcomes,
    rewards,
    scorer_of,
    verdicts,
)

EXAMPLES = Path(__file__).parents[4] / "examples" / "rewards"


def test_what_is_not_a_number_is_a_failure_and_spares_the_rest(plugin, capfd):
    name = plugin("""
        import os, sys
        print("loaded")
        def f(completion): return eval(completion)
    """)
    expected = {
        "1 / 0": "ZeroDivisionError: division by zero (<string>, line 1)",
        "float('nan')": "returned nan, not a number",
        "'1'": "returned '1', not a number",
        "[1]": "returned [1.0], not a number. Only an episode takes one for each turn",
        "sys.exit(2)": "SystemExit: 2 (<string>, line 1)",
        "os._exit(3)": "its process died (exit code 3)",
        "None": None,
        "print('noise') or 0.5": 0.5,
    }
    with scorer_of(name) as scorer:
        assert outcomes(scorer, list(expected)) == list(expected.values())
    assert capfd.readouterr().out == ""


def test_the_wrong_number_of_scores_fails_the_group(plugin):
    with scorer_of(plugin("def f(completions): return [1]")) as scorer:
        assert outcomes(scorer, ["a", "b"]) == ["returned 1 scores for 2 completions"] * 2


def test_an_error_comes_with_its_traceback_and_cause_but_no_source(plugin):
    source = """
def lookup(text):
    return {"sk-written-in-the-file": 1}[text]

def down(depth):
    return up(depth - 1) if depth else lookup("absent")

def up(depth):
    return down(depth)

def f(completion):
    try:
        return down(int(completion))
    except KeyError as error:
        raise ValueError("cannot grade") from error
"""
    with scorer_of(plugin(source)) as scorer:
        short, long = (each.scores[0] for each in verdicts(scorer, ["0", "200"]))
    assert short.message == long.message == "ValueError: cannot grade (mine.py, line 15)"
    assert re.findall(r'mine.py", line (\d+), in (\w+)', short.error) == [
        ("13", "f"),
        ("6", "down"),
        ("3", "lookup"),
        ("15", "f"),
    ]
    assert "KeyError: 'absent'" in short.error
    assert "sk-written" not in short.error
    assert len(long.error.splitlines()) < 30
    assert "line 13, in f" in long.error
    assert "in lookup" in long.error


def test_options_and_secrets_are_passed_and_secrets_never_quoted(plugin):
    name = plugin(
        "def f(completion, scale, key): return scale * len(key) if completion else int(key)"
    )
    with scorer_of(
        {"name": name, "options": {"scale": 2}, "secrets": {"key": "hunter2"}}
    ) as scorer:
        good, bad = outcomes(scorer, ["a", ""], scale=100)
    assert good == 14
    assert "'***' (mine.py, line 1)" in bad


@pytest.mark.parametrize(
    ("source", "entry", "message"),
    [
        ("def g(completion): ...", {}, "has no function 'f'"),
        ("import absent_library", {}, "No module named 'absent_library'"),
        ("import os; os._exit(4)", {}, r"while loading: its process died \(exit code 4\)"),
        ("def f(text, gold): ...", {}, "must take `completion` or `completions`"),
        ("def f(completion, /): ...", {}, "by position only"),
        ("def f(completion, scale=1): ...", {"options": {"scal": 2}}, "Did you mean scale"),
        ("def f(completion): ...", {"conversational": True}, "conversational has no effect"),
    ],
)
def test_an_unusable_function_is_refused_at_once(plugin, source, entry, message):
    with pytest.raises(ConfigError, match=message):
        task_checker(entries({"name": plugin(source)} | entry))


def test_the_examples_work():
    listed = [f"{EXAMPLES / 'functions.py'}:{name}" for name in ("brevity", "agreement", "parses")]
    with scorer_of(*listed) as scorer:
        found = rewards(scorer, ["x = 1", "x = 1", "x ="])
    assert found == pytest.approx([0.995 + 0.5 + 1, 0.995 + 0.5 + 1, 0.997])


def test_what_a_call_does_to_its_arguments_stays_with_it(plugin):
    name = plugin("""
        async def f(completion, tests, spare): return tests.pop() + spare.pop()
        def g(completions, tests, spare): return [each.pop() + len(spare) for each in tests]
    """)
    rewards = [{"name": name[:-1] + each, "options": {"spare": [1]}} for each in "fg"]
    with scorer_of(*rewards, processes=1) as scorer:
        for _ in range(2):
            assert outcomes(scorer, ["a", "b", "c"], tests=[1, 2]) == [6] * 3


def test_an_error_quotes_no_option(plugin):
    name = plugin("def f(completion, service): return service['word'] * 2")
    options = {"service": {"word": "open\\sesame-0123456789-0123456789"}}
    with scorer_of({"name": name, "options": options}) as scorer:
        assert outcomes(scorer, ["a"]) == ["returned '******', not a number"]
