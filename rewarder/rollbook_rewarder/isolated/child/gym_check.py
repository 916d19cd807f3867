"""Whether an answer solves a reasoning-gym task, inside a reward process.

The generator's own scorer decides, since many tasks have several solutions, and only its full marks
count. Two things stand in front of it.

Several scorers hand the answer to `eval`, themselves or through sympy. An audit hook stops that,
for any generator. It lets through only formulas: answers to the tasks that ask for one, which have
been found to hold nothing but numbers, variables, arithmetic and a few named functions.

Some scorers give full marks to wrong answers, which a policy would find. `_ALSO_NEEDS` has what
each of those fails to check.
"""

import ast
import json
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import create_dataset

from rollbook_rewarder.isolated.child.main import RewardHandler
from rollbook_rewarder.isolated.protocol import Result

Entry = dict[str, Any]
Call = tuple[str, dict[str, object], Entry, tuple[str, ...]]

_FULL_MARKS = 1 - 1e-9  # some scorers add up shares
_MAX_FORMULA_CHARS, _MAX_EXPONENT = 2000, 1000
_FOUR_OPERATIONS = re.compile(r"(?!.*(?:\*\s*\*|//))[0-9\s()+*/-]+", re.DOTALL)
_FUNCTIONS = {
    *("sqrt", "exp", "log", "ln", "Abs", "sin", "cos", "tan", "sec", "csc", "cot"),
    *("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
}
_SIGNS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.UAdd, ast.USub)
_ASK_FOR_A_FORMULA = {
    *("countdown", "puzzle24", "polynomial_multiplication"),
    *("simple_integration", "intermediate_integration"),
}
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")

_may_evaluate: Callable[[str], bool] | None = None  # while a scorer runs


class Handler(RewardHandler):
    """A call is a generator, its options, an entry, and the spellings of one answer."""

    def __init__(self) -> None:
        warnings.simplefilter("ignore")  # of NumPy and the parser, about nonsense
        sys.addaudithook(_refuse_to_evaluate)

    def __call__(self, calls: list[Call]) -> list[list[Result]]:
        return [[float(_solves(*call))] for call in calls]


def _solves(name: str, options: dict[str, object], entry: Entry, answers: tuple[str, ...]) -> bool:
    dataset = _dataset(name, json.dumps(options))
    if name in ("arc_agi", "rearc"):  # these compare tuples, which JSON has made lists
        entry["metadata"]["output"] = tuple(map(tuple, entry["metadata"]["output"]))
    return any(_is_accepted(name, dataset, entry, answer) for answer in answers)


@lru_cache(maxsize=256)
def _dataset(name: str, options: str) -> ProceduralDataset:
    return create_dataset(name, seed=0, size=1, **json.loads(options))


def _is_accepted(name: str, dataset: ProceduralDataset, entry: Entry, answer: str) -> bool:
    is_checked = name in _ASK_FOR_A_FORMULA
    if is_checked and not is_formula(answer):
        return False
    own = [entry["answer"], entry["metadata"].get("problem")]  # two scorers evaluate these
    try:
        if name in _ALSO_NEEDS and not _ALSO_NEEDS[name](answer, entry):
            return False
        with _evaluating_only(lambda source: is_checked or source in own):
            return bool(dataset.score_answer(answer, entry) >= _FULL_MARKS)
    except MemoryError:
        raise
    except Exception:  # noqa: BLE001 - scorers raise whatever their parsing of nonsense raises
        return False


@contextmanager
def _evaluating_only(is_allowed: Callable[[str], bool]) -> Iterator[None]:
    global _may_evaluate
    _may_evaluate = is_allowed
    try:
        yield
    finally:
        _may_evaluate = None


def _refuse_to_evaluate(event: str, arguments: tuple[Any, ...]) -> None:
    """`eval` and `exec` compile their text first. So do imports, which must go on working."""
    if event != "compile" or _may_evaluate is None:
        return
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if caller.startswith(("reasoning_gym", "sympy.parsing")):
        source = arguments[0]
        if not _may_evaluate(source.decode() if isinstance(source, bytes) else source):
            raise PermissionError("an answer is never run")


def is_formula(text: str) -> bool:
    if len(text) > _MAX_FORMULA_CHARS or not text.isascii() or "#" in text:
        return False
    try:
        return _is_arithmetic(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _is_arithmetic(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) in (int, float)
        case ast.Name(name):
            return len(name) == 1 or name == "pi"
        case ast.UnaryOp(sign, operand):
            return isinstance(sign, _SIGNS) and _is_arithmetic(operand)
        case ast.BinOp(_, ast.Pow(), exponent) if _is_huge(exponent):
            return False
        case ast.BinOp(left, sign, right):
            return isinstance(sign, _SIGNS) and _is_arithmetic(left) and _is_arithmetic(right)
        case ast.Call(ast.Name(name), [argument], []):
            return name in _FUNCTIONS and _is_arithmetic(argument)
    return False


def _is_huge(exponent: ast.expr) -> bool:
    """No task's answer has a tower of numbers, and one would only use up the time limit."""
    for node in ast.walk(exponent):
        match node:
            case ast.BinOp(ast.Constant(), ast.Pow(), _):
                return True
            case ast.Constant(int(value) | float(value)) if value > _MAX_EXPONENT:
                return True
    return False


def _uses_the_numbers(answer: str, entry: Entry) -> bool:
    used = sorted(map(int, re.findall(r"\d+", answer)))
    return bool(_FOUR_OPERATIONS.fullmatch(answer)) and used == sorted(entry["metadata"]["numbers"])


def _makes_24(answer: str, entry: Entry) -> bool:
    return _uses_the_numbers(answer, entry) and sympy.parse_expr(answer) == 24


def _has_the_same_numbers(answer: str, entry: Entry) -> bool:
    def numbers(text: str) -> list[float]:
        return [float(each.replace(",", "")) for each in _NUMBER.findall(text)]

    return numbers(answer) == numbers(entry["answer"])


def _is_the_number(answer: str, entry: Entry) -> bool:
    return bool(_NUMBER.fullmatch(answer.rstrip("%"))) and _has_the_same_numbers(answer, entry)


def _is_the_same_text(answer: str, entry: Entry) -> bool:
    return answer.replace(" ", "").lower() == entry["answer"].strip().replace(" ", "").lower()


def _is_the_probability(answer: str, entry: Entry) -> bool:
    right = Fraction(entry["answer"])
    return "e" not in answer.lower() and abs(Fraction(answer) - right) <= min(
        1e-4, float(right) / 100
    )


def _lists_only_numbers(answer: str, entry: Entry) -> bool:
    return all(math.isfinite(float(each)) for each in answer.split(","))


# Each comment is what the generator's scorer takes for right.
_ALSO_NEEDS: dict[str, Callable[[str, Entry], bool]] = {
    "coin_flip": _is_the_probability,  # any beginning of the answer, such as 0
    "complex_arithmetic": lambda answer, _: "nan" not in answer.lower(),  # nan
    "countdown": _uses_the_numbers,  # other operations, such as powers
    "figlet_font": _is_the_same_text,  # any ten right letters
    "fraction_simplification": _has_the_same_numbers,  # a list of guesses
    "game_of_life": _has_the_same_numbers,  # a board with more cells
    "game_of_life_halting": _is_the_same_text,  # any text
    "gsm_symbolic": _is_the_number,  # any text whose first number it is, whatever its sign
    "letter_jumble": _is_the_same_text,  # more words after the right ones
    "number_format": _has_the_same_numbers,  # another candidate within 0.01
    "number_sorting": _has_the_same_numbers,  # numbers that are off by up to 1
    "polynomial_equations": _lists_only_numbers,  # words among the roots
    "puzzle24": _makes_24,  # any four numbers, and 24.9
    "spell_backward": _is_the_same_text,  # more letters after the right ones
    "time_intervals": _has_the_same_numbers,  # a list of guesses
}
