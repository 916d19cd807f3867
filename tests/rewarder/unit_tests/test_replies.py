"""The code that is run is the final answer's solution, however the reply lays it out."""

import pytest

from tests.rewarder.support import outcomes
from tests.support.sandboxes import needs_bubblewrap

pytestmark = needs_bubblewrap

F = "def f(x):\n    y = x + 1\n    return y"
WRONG = "def f(x):\n    return 0"
PROGRAM = "x = int(input())\nprint(x + 1)"


def blocks(*codes, language="python"):
    return "And:\n".join(f"```{language}\n{code}\n```\n" for code in codes)


FUNCTIONS = {
    "after reasoning": (f"<think>{blocks(WRONG)}</think>{blocks(F)}", 1),
    "unfinished reasoning": (f"<think>{blocks(F)}", 0),
    "answer tags": (f"<answer>\n{F}\n</answer>", 1),
    "nothing": (" \n", 0),
    "a correction": (blocks(WRONG, F, "print(f(1))") + blocks("2", language=""), 1),
    "no second try": (blocks(F, WRONG), 0),
    "no second try after an error": (blocks(F, "import nothing\n" + WRONG), 0),
    "explained": (
        blocks(F, "def f(x):", "def f(x):\n    y = x + 1", "def f(x): ...", "return y"),
        1,
    ),
    "a second version cut off": (blocks(F) + "```python\ndef f(x):\n    z = x", 1),
    "in a list": ("1. Write:\n   ```Python\n   f = lambda x: 2\r\n   ```", 1),
    "left open": (f"```bash\nls\n```\nHere: ```python\n{F}", 1),
    "a title": (f"```python title=f.py\n{F}\n```", 1),
    "a fence in a string": (f"{F}\nfence = '```'", 1),
    "a fence in a docstring": (blocks(f'"""Use:\n```\nf(1)\n```\n"""\n{F}'), 1),
    "text beside the fences": (f"```python {F}\n``` That's all.", 1),
    "opened by the prompt": (f"# Add.\n@(lambda g: g)\n{F}\n```\nSo:\n{blocks('f(1)')}", 1),
    "under a heading": (f"# Solution\n{blocks(F, language='')}", 1),
    "spread out": (
        blocks(
            "import pandas\nONE = 1\nT = []\nfor n in range(3): T.append(n)\nprint(T); exit()",
            "from __future__ import annotations\ndef f(x: Number): return g(T[x])",
            "def g(x): return operator.add(x, ONE)",
            "import operator",
        ),
        1,
    ),
    "an example that fails": (blocks(F + "\nassert f(int(input())) == 0"), 1),
    "an example that leaves": (blocks(F + "\nraise SystemExit"), 0),
}
PROGRAMS = {
    "explained": blocks(PROGRAM, "x = int(input())", "print(x + 1)  # output", "# Sample input"),
    "a sample": blocks(PROGRAM, "input:\n1\noutput:\n2", "2", language=""),
    "called apart": blocks(
        "def main(): print(int(input()) + 1)", "if __name__ == '__main__': main()"
    ),
    "in steps": blocks(*PROGRAM.split("\n")),
    "a helper's example": blocks(F + "\nprint(f(5))", "print(f(int(input())))", "print(f(7))"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_found(scorer, name):
    reply, score = FUNCTIONS[name]
    assert outcomes(scorer, [reply], test_list=["assert f(1) == 2"]) == [score]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_found(scorer, name):
    assert outcomes(scorer, [PROGRAMS[name]], input_output={"inputs": ["1"], "outputs": ["2"]}) == [
        1
    ]


def test_a_function_replaces_a_draft_that_was_a_method(scorer):
    reply = blocks("class Solution:\n    def f(self, x): return 0", F)
    cases = {"fn_name": "f", "inputs": [[1]], "outputs": [2]}
    assert outcomes(scorer, [reply], input_output=cases) == [1]


def test_a_body_is_told_from_what_follows_it(scorer):
    replies = [
        blocks("    return x + 1", "print(f(1))"),
        '    return x + 1\n\ndef g():\n    """Cut',
    ]
    columns = {"entry_point": "f", "test": "def check(candidate): assert candidate(1) == 2"}
    assert outcomes(scorer, replies, None, 'def f(x):\n    """Add."""\n', **columns) == [1, 1]
