"""Small Python functions to write from one sentence, with tests in MBPP's layout.

A kind of function, such as the count of the numbers above some bound, is in one split with all of
its bounds. So no held-out function is a training function with another constant or name. The tests
of each are chosen so that the others fail them.
"""

import ast
import itertools
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rollbook_core.types import Split, derive_seed

_TESTS, _VALUES, _HELD_OUT_KINDS = 8, 100, 28
_ARGUMENTS = ("n", "text", "numbers", "words")
_WORDS = (
    "a i an at be is cat dog egg sea tea yes bear east rose star tree apple grass table tiger "
    "orange street"
)
_CONSTANTS = {"{k}": ("2", "3", "4", "5"), "{c}": ("a", "e", "s", "t")}
# These differ only in a constant.
_SAME_KIND = {"positive": "above", "negative": "below", "odd": "even", "multiples": "even"}
_SAME_KIND |= {"subtract": "add"}
_TRIVIAL = ("largest above", "smallest below")  # the condition changes nothing

# Each is a part of a name, of a sentence and of an expression.
_NUMBER_FILTERS = (
    ("even", "even numbers", "x % 2 == 0"),
    ("odd", "odd numbers", "x % 2 == 1"),
    ("positive", "positive numbers", "x > 0"),
    ("negative", "negative numbers", "x < 0"),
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
    kind: str
    name: str
    argument: str
    returns: str
    expression: str


def write(folder: Path, split: Split) -> None:
    functions = [each for template in _templates() for each in _with_constants(template)]
    asked = [function for function in functions if function.returns]
    held_out = sorted({function.kind for function in asked}, key=derive_seed)[:_HELD_OUT_KINDS]
    examples = {argument: Examples(argument, functions) for argument in _ARGUMENTS}
    rng, lines = random.Random(split), []
    for function in asked:
        if (function.kind in held_out) == (split == "eval"):
            head = f"{function.name}({function.argument})"
            row = {
                "prompt": f"Write a Python function `{head}` that returns {function.returns}.",
                "test_list": examples[function.argument].tests(function, rng),
                "reference_completion": (
                    f"```python\ndef {head}:\n    return {function.expression}\n```"
                ),
            }
            lines.append(json.dumps(row) + "\n")
    (folder / "tasks.jsonl").write_text("".join(lines))


class Examples:
    """What each function of one argument returns for the same random values."""

    def __init__(self, argument: str, functions: list[Function]) -> None:
        rng = random.Random(argument)
        values = list(dict.fromkeys(repr(_draw(argument, rng)) for _ in range(_VALUES)))
        parsed = {value: ast.literal_eval(value) for value in values}
        self._results: dict[Function, dict[str, str]] = {}
        self._agreeing: defaultdict[tuple[str, str], set[Function]] = defaultdict(set)
        for function in (each for each in functions if each.argument == argument):
            solve = eval(f"lambda {argument}: {function.expression}")
            results = self._results[function] = {}
            for value in values:
                # A sentence does not say what the first of no numbers is, so no test asks.
                with suppress(ValueError, IndexError):
                    results[value] = repr(solve(parsed[value]))
                    self._agreeing[value, results[value]].add(function)

    def tests(self, function: Function, rng: random.Random) -> list[str]:
        """Choose each test to fail the most other functions, and then to have a new result."""
        cases = list(self._results[function].items())
        rng.shuffle(cases)
        passing, chosen = set(self._results), dict[str, str]()
        for _ in range(_TESTS):
            value, result = min(
                (case for case in cases if case[0] not in chosen),
                key=lambda case: (len(passing & self._agreeing[case]), case[1] in chosen.values()),
            )
            passing &= self._agreeing[value, result]
            chosen[value] = result
        return [f"assert {function.name}({value}) == {result}" for value, result in chosen.items()]


def _templates() -> Iterator[Function]:
    """Those with no sentence are likely mistakes, which the tests must tell from the others."""
    for argument, results, filters in (
        ("numbers", _NUMBER_RESULTS, _NUMBER_FILTERS),
        ("words", _WORD_RESULTS, _WORD_FILTERS),
    ):
        for (verb, whole, outer), (noun, part, condition) in itertools.product(results, filters):
            kind = f"{verb} {_SAME_KIND.get(noun, noun)}"
            chosen = f"[x for x in {argument} if {condition}]"
            returns = "" if kind in _TRIVIAL else f"{whole % part} in the list `{argument}`"
            yield Function(kind, f"{verb}_{noun}", argument, returns, outer % chosen)
        for verb, _, outer in results:
            yield Function(verb, verb, argument, "", outer % argument)
    for argument, table in (("n", _OF_A_NUMBER), ("text", _OF_A_TEXT)):
        for name, returns, expression in table:
            yield Function(_SAME_KIND.get(name, name), name, argument, returns, expression)


def _with_constants(template: Function) -> list[Function]:
    for slot, values in _CONSTANTS.items():
        if slot in template.expression:
            return [Function(*(part.replace(slot, x) for part in template)) for x in values]
    return [template]


def _draw(argument: str, rng: random.Random) -> object:
    words = _WORDS.split()
    return {
        "n": rng.randint(-6, 12),
        "text": rng.choice(words),
        "numbers": rng.choices(range(-9, 13), k=rng.randint(5, 9)),
        "words": rng.sample(words, rng.randint(4, 8)),
    }[argument]
