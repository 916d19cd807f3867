"""Small Python functions to write from one sentence, with tests in MBPP's layout.

A kind of function, such as the count of the numbers above some bound, is in one split with all of
its bounds. So no held-out function is a training function with another constant or name.
"""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rollbook_core.types import Split, derive_seed

_TESTS, _HELD_OUT_KINDS = 6, 45
_WORDS = "a an at be cat dog sea tea bear east rose star tree apple table tiger orange street"
_CONSTANTS = {"{k}": ("2", "3", "4", "5"), "{c}": ("a", "e", "s", "t")}

# Each is a part of a name, of a sentence and of an expression.
_NUMBER_FILTERS = (
    ("even", "even numbers", "x % 2 == 0"),
    ("odd", "odd numbers", "x % 2 == 1"),
    ("positive", "positive numbers", "x > 0"),
    ("negative", "negative numbers", "x < 0"),
    ("nonzero", "numbers other than 0", "x != 0"),
    ("above", "numbers greater than {k}", "x > {k}"),
    ("below", "numbers less than {k}", "x < {k}"),
    ("multiples", "multiples of 3", "x % 3 == 0"),
)
_NUMBER_RESULTS = (
    ("keep", "a list of the %s", "%s"),
    ("sum", "the sum of the %s", "sum(%s)"),
    ("count", "the count of the %s", "len(%s)"),
    ("largest", "the largest of the %s", "max(%s)"),
    ("smallest", "the smallest of the %s", "min(%s)"),
    ("square", "a list of the squares of the %s", "[x * x for x in %s]"),
    ("double", "a list of the doubles of the %s", "[2 * x for x in %s]"),
    ("sort", "a sorted list of the %s", "sorted(%s)"),
    ("first", "the first of the %s", "%s[0]"),
    ("last", "the last of the %s", "%s[-1]"),
    ("sum_squares", "the sum of the squares of the %s", "sum(x * x for x in %s)"),
)
_WORD_FILTERS = (
    ("long", "words longer than {k} letters", "len(x) > {k}"),
    ("short", "words shorter than {k} letters", "len(x) < {k}"),
    ("sized", "words of exactly {k} letters", "len(x) == {k}"),
    ("starting", "words that start with '{c}'", "x.startswith('{c}')"),
    ("ending", "words that end with '{c}'", "x.endswith('{c}')"),
    ("containing", "words that contain '{c}'", "'{c}' in x"),
)
_WORD_RESULTS = (
    ("keep", "a list of the %s", "%s"),
    ("count", "the count of the %s", "len(%s)"),
    ("upper", "an upper-case list of the %s", "[x.upper() for x in %s]"),
    ("sort", "a sorted list of the %s", "sorted(%s)"),
    ("first", "the first of the %s", "%s[0]"),
    ("last", "the last of the %s", "%s[-1]"),
)
_OF_A_NUMBER = (
    ("add", "n plus {k}", "n + {k}"),
    ("subtract", "n minus {k}", "n - {k}"),
    ("scale", "n times {k}", "n * {k}"),
    ("power", "n to the power of {k}", "n ** {k}"),
    ("remainder", "the remainder of n divided by {k}", "n % {k}"),
    ("quotient", "n divided by {k}, rounded down", "n // {k}"),
    ("is_multiple", "whether n is a multiple of {k}", "n % {k} == 0"),
    ("is_above", "whether n is greater than {k}", "n > {k}"),
    ("is_below", "whether n is less than {k}", "n < {k}"),
    ("at_least", "the larger of n and {k}", "max(n, {k})"),
    ("at_most", "the smaller of n and {k}", "min(n, {k})"),
    ("distance", "the absolute difference between n and {k}", "abs(n - {k})"),
    ("square_plus", "the square of n plus {k}", "n * n + {k}"),
    ("copies", "a list of {k} copies of n", "[n] * {k}"),
)
_OF_A_TEXT = (
    ("head", "the first {k} characters of text", "text[:{k}]"),
    ("tail", "the last {k} characters of text", "text[-{k}:]"),
    ("skip", "text without its first {k} characters", "text[{k}:]"),
    ("trim", "text without its last {k} characters", "text[:-{k}]"),
    ("repeat", "text repeated {k} times", "text * {k}"),
    ("is_long", "whether text is longer than {k} characters", "len(text) > {k}"),
    ("count_letter", "how many times '{c}' occurs in text", "text.count('{c}')"),
    ("remove_letter", "text with every '{c}' removed", "text.replace('{c}', '')"),
    ("hide_letter", "text with every '{c}' replaced by '*'", "text.replace('{c}', '*')"),
    ("has_letter", "whether text contains '{c}'", "'{c}' in text"),
    ("starts_with", "whether text starts with '{c}'", "text.startswith('{c}')"),
    ("ends_with", "whether text ends with '{c}'", "text.endswith('{c}')"),
    ("append_letter", "text with '{c}' added at the end", "text + '{c}'"),
    ("prepend_letter", "text with '{c}' added at the start", "'{c}' + text"),
)


class Function(NamedTuple):
    name: str
    argument: str
    returns: str
    expression: str


def write(folder: Path, split: Split) -> None:
    kinds = sorted(_kinds(), key=lambda kind: derive_seed(kind.name))
    rng, lines = random.Random(split), []
    for kind in kinds[:_HELD_OUT_KINDS] if split == "eval" else kinds[_HELD_OUT_KINDS:]:
        for function in _with_constants(kind):
            head = f"{function.name}({function.argument})"
            row = {
                "prompt": f"Write a Python function `{head}` that returns {function.returns}.",
                "test_list": _tests(function, rng),
                "reference_completion": (
                    f"```python\ndef {head}:\n    return {function.expression}\n```"
                ),
            }
            lines.append(json.dumps(row) + "\n")
    (folder / "tasks.jsonl").write_text("".join(lines))


def _kinds() -> Iterator[Function]:
    for argument, results, filters in (
        ("numbers", _NUMBER_RESULTS, _NUMBER_FILTERS),
        ("words", _WORD_RESULTS, _WORD_FILTERS),
    ):
        for (verb, whole, outer), (noun, part, condition) in itertools.product(results, filters):
            returns = f"{whole % part} in the list `{argument}`"
            expression = outer % f"[x for x in {argument} if {condition}]"
            yield Function(f"{verb}_{noun}", argument, returns, expression)
    for argument, table in (("n", _OF_A_NUMBER), ("text", _OF_A_TEXT)):
        for name, returns, expression in table:
            yield Function(name, argument, returns, expression)


def _with_constants(kind: Function) -> list[Function]:
    for slot, values in _CONSTANTS.items():
        if slot in kind.expression:
            return [Function(*(part.replace(slot, value) for part in kind)) for value in values]
    return [kind]


def _tests(function: Function, rng: random.Random) -> list[str]:
    """Return tests with as many different results as can be found, so that no constant passes."""
    solve = eval(f"lambda {function.argument}: {function.expression}")
    by_result: dict[str, dict[str, None]] = {}
    for _ in range(200):
        value = _draw(function.argument, rng)
        try:
            result = solve(value)
        except (ValueError, IndexError):  # the sentence does not say what an empty choice gives
            continue
        test = f"assert {function.name}({value!r}) == {result!r}"
        by_result.setdefault(repr(result), {})[test] = None
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_result.values()))
    return [test for test in in_turn if test][:_TESTS]


def _draw(argument: str, rng: random.Random) -> object:
    words = _WORDS.split()
    return {
        "n": rng.randint(-6, 12),
        "text": rng.choice(words),
        "numbers": rng.choices(range(-9, 13), k=rng.randint(5, 9)),
        "words": rng.sample(words, rng.randint(4, 8)),
    }[argument]
