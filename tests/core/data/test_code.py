"""Rows in the layouts of MBPP, HumanEval and APPS, and the built-in functions."""

import pytest

from rollbook_core.data import DataSettings, read_tasks

TESTS = ["assert add_one(1) == 2", "assert add_one(5) == 6"]
EXAMPLE = "\n\nIt must pass tests such as this one:\nassert add_one(1) == 2"
STUB = 'def add_one(x):\n    """Add one."""\n'


def tasks_of(source, split="train", **settings):
    return list(read_tasks(DataSettings(train=source, eval=source, **settings), split, 0))


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (
            {"text": "Write the following function.", "code": STUB, "test_list": TESTS},
            "Write the following function." + EXAMPLE,
        ),
        (
            {"prompt": "Fix this code.", "code": STUB, "answer": "x", "test_list": str(TESTS)},
            "Fix this code." + EXAMPLE,
        ),
        ({"text": "Write add_one.", "test_list": TESTS}, "Write add_one."),
        ({"prompt": STUB, "canonical_solution": "    return x + 1", "test": "..."}, STUB),
        (
            {"question": "Add one.", "solutions": "[]", "input_output": "{}", "starter_code": STUB},
            f"Add one.\n\n{STUB.rstrip()}",
        ),
    ],
)
def test_the_prompt_names_the_function_and_never_shows_the_solution(write, row, prompt):
    [task] = tasks_of(write([row]))
    assert task.prompt == prompt


def test_a_prompt_that_the_user_chose_is_final(write):
    [task] = tasks_of(write([{"text": "Add.", "test_list": TESTS}]), columns={"prompt": "text"})
    assert task.prompt == "Add."


def test_no_training_function_passes_a_held_out_tasks_tests(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    functions, cases = {}, {}
    for split in ("train", "eval"):
        functions[split], cases[split] = [], []
        for task in tasks_of("builtin:functions", split):
            exec(task.reply.strip("`").removeprefix("python"), names := {})
            name, function = names.popitem()
            calls = (test.removeprefix(f"assert {name}") for test in task.columns["test_list"])
            pairs = eval("[(" + "), (".join(calls).replace(" == ", ", ") + ")]")
            assert all(function(given) == result for given, result in pairs)
            assert len({repr(result) for _, result in pairs}) > 1  # so no constant passes
            functions[split].append(function)
            cases[split].append(pairs)

    def passes(function, pairs):
        try:
            return all(function(given) == result for given, result in pairs)
        except (TypeError, ValueError, IndexError, AttributeError):
            return False

    assert not [pairs for pairs in cases["eval"] for f in functions["train"] if passes(f, pairs)]
