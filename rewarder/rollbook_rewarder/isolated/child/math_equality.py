"""Comparing two LaTeX expressions with math-verify, inside a reward process.

math-verify takes numbers within an absolute distance for equal, so 3e-7 would equal 1e-7. Here
decimals become exact fractions first, and its precision is raised to suit the numbers at hand.
"""

import logging
import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import TypeAlias

import math_verify
import sympy

from rollbook_core.errors import DataError
from rollbook_rewarder.isolated.child.main import RewardHandler
from rollbook_rewarder.isolated.protocol import Result
from rollbook_rewarder.rules.extraction.numerals import Number, parse_number

_SPARE_DIGITS = 30
_BASE = re.compile(r"\d+_\{?(\d+)\}?")
_CLOCK = re.compile(r"\d\d?:[0-5]\d")
_PAIR = re.compile(r"((?:\A|(?<![\w}]))(?:[(\[]|\\\{)-?\d+),(?=\d+(?:[)\]]|\\\}))")
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)")
# Its own handling of units would strip the variables from 2ab, 3t or 4\pi h.
_LATEX = math_verify.LatexExtractionConfig(
    normalization_config=math_verify.LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="last"
    )
)

Expression: TypeAlias = sympy.Basic


class Handler(RewardHandler):
    """A call is an answer and a reference."""

    def __init__(self) -> None:
        # Its own time limits are off: they cannot stop C code, and they turn a timeout into a 0.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        equal("\\frac{2}{2}", "1")  # the parser's slow first use is no call's fault

    def __call__(self, calls: list[tuple[str, str]]) -> list[list[Result]]:
        return [[float(equal(answer, reference))] for answer, reference in calls]


def equal(answer: str, reference: str) -> bool:
    if (wanted := _parse(reference)) is None:
        raise DataError(f"math-verify finds no answer in the reference {reference[:80]!r}")
    if (given := _parse(answer)) is None or _differ_as_written(answer, reference):
        return False
    if isinstance(given, str) or isinstance(wanted, str):  # what it cannot parse, it leaves as text
        return str(given).replace(" ", "") == str(wanted).replace(" ", "")
    if (
        isinstance(wanted, sympy.Union)
        and isinstance(given, sympy.FiniteSet)
        and len(given.free_symbols) == 1
        and all(part.is_Relational for part in given.args)
    ):
        given = sympy.Or(*given.args).as_set()  # x < 2 or x > 3
    given = _unrounded(given, wanted)
    given, wanted = _exact(given), _exact(_unrounded(wanted, given))
    digits = sum(map(_magnitude, (*_numbers(given), *_numbers(wanted))))
    return bool(
        math_verify.verify(
            wanted,
            given,
            numeric_precision=digits + _SPARE_DIGITS,
            allow_set_relation_comp=True,
            timeout_seconds=None,
        )
    )


@lru_cache(maxsize=1024)
def _parse(text: str) -> Expression | str | None:
    if text.count("{") != text.count("}"):
        return None
    text = _E_NOTATION.sub(r"(\1\\times10^{\2})", text).replace("**", "^").replace("°", "^\\circ")
    text = _PAIR.sub(r"\1, ", text).replace("\\varnothing", "\\emptyset")  # (1,200) is not 1200
    text = re.sub(r"\\?sqrt ?\(([^()]*)\)", r"\\sqrt{\1}", text)
    text = re.sub(r"(?<![\\A-Za-z])(?=(?:pi|sqrt|sin|cos|tan|ln|log)\b)", r"\\", text)
    found = math_verify.parse(
        f"\\boxed{{{text}}}", [_LATEX], extraction_mode="first_match", parsing_timeout=None
    )
    if not found:
        return None
    return sympy.ImmutableMatrix(found[0]) if isinstance(found[0], sympy.MatrixBase) else found[0]


def _differ_as_written(*texts: str) -> bool:
    """Find the differences that math-verify overlooks."""
    bases = {base[1] for text in texts if (base := _BASE.fullmatch(text))}  # 11_2 and 11_3
    # R and r are two variables, but a constant of integration is C or c.
    ones, others = (set(re.findall("[ABD-Zabd-z]", re.sub(r"\\\w+", "", text))) for text in texts)
    is_recased = ones != others and set(map(str.lower, ones)) == set(map(str.lower, others))
    # As ratios, 4:30 would equal 2:15.
    times = {text.lstrip("0") for text in texts if _CLOCK.fullmatch(text)}
    is_set_and_tuple = set(map(_brackets, texts)) == {"{", "("}
    return len(bases) > 1 or is_recased or len(times) > 1 or is_set_and_tuple


def _brackets(text: str) -> str:
    if re.fullmatch(r"\\\{[^|:]*,[^|:]*\\\}", text) and "\\mid" not in text:
        return "{"
    return "(" if re.fullmatch(r"[(\[][^()\[\]]*,[^()\[\]]*[)\]]", text) else ""


def _numbers(expression: Expression) -> Iterator[Expression]:
    """Yield the largest parts that are numbers."""
    if isinstance(expression, sympy.Expr) and expression.is_number:
        yield expression
    else:
        for part in getattr(expression, "args", ()):
            yield from _numbers(part)


def _magnitude(number: Expression) -> int:
    """Return how many digits lie between a number and the decimal point."""
    size = abs(number.evalf(5))
    return int(abs(sympy.log(size, 10).evalf(5))) + 1 if size.is_Float and size > 0 else 0


def _unrounded(expression: Expression, other: Expression) -> Expression:
    """Replace each decimal by the number in `other` of which it is a rounding."""
    exact = {}
    for number in _numbers(expression):
        if (written := _rounded(number)) is None:
            continue
        for candidate in _numbers(other):
            value = _exact(candidate).doit()
            if not value.is_Rational:
                value = value.evalf(2 * _SPARE_DIGITS)
            if value.is_Rational or value.is_Float:
                target = Number(Fraction(*map(int, sympy.Rational(value).as_numer_denom())))
                if written.equals(target):
                    exact[number] = candidate
    return _replaced(expression, exact)


def _rounded(number: Expression) -> Number | None:
    """Return a decimal, or one times a power of ten, if it is long enough to be a rounding."""
    decimals = [part for part in sympy.Mul.make_args(number) if part.is_Float]
    if len(decimals) != 1 or not (written := parse_number(_digits(decimals[0]))):
        return None
    if not written.margin:
        return None
    factor = (_exact(number) / _exact(decimals[0])).doit()
    return written.times(Fraction(factor.p, factor.q)) if factor.is_Rational else None


def _exact(expression: Expression) -> Expression:
    decimals = expression.atoms(sympy.Float)
    return _replaced(expression, {each: sympy.Rational(_digits(each)) for each in decimals})


def _digits(decimal: Expression) -> str:
    return str(sympy.sstr(decimal, full_prec=False))


def _replaced(expression: Expression, parts: dict[Expression, Expression]) -> Expression:
    if not parts:
        return expression
    with sympy.evaluate(False):  # or 0.5 + 1 = 1.5 would become True
        return expression.xreplace(parts)
