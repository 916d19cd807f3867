"""Short answers: `last_number`, `precision_match` and `exact_match`.

`exact_match` ignores case, articles and punctuation, as question-answering benchmarks do, but keeps
the signs that change a meaning, such as those of -3, 1.5 and C++.
"""

import math
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from rollbook_core.models.replies import final_answer
from rollbook_core.types import Task
from rollbook_rewarder.rules.extraction.numerals import as_latex, parse_number
from rollbook_rewarder.rules.extraction.quantities import Quantity, extract_quantities
from rollbook_rewarder.rules.extraction.restatement import (
    asked_expressions,
    is_whole_division,
    without_restatements,
)
from rollbook_rewarder.rules.extraction.statements import (
    first_sentence,
    statements,
    without_emphasis,
    without_fonts,
)
from rollbook_rewarder.rules.extraction.units import CURRENCIES, is_unit, leading_unit
from rollbook_rewarder.rules.references import given_answers, malformed, read_schema, read_texts

_TRUTH = {"true": "yes", "false": "no"}
_QUOTES = str.maketrans("‘’“”«»", '\'\'""""')
_ENCLOSED = re.compile(r"""\$([^$]+)\$|\\\((.+)\\\)|\\\[(.+)\\\]|"([^"]+)"|'(.+)'""", re.DOTALL)
# The A of "hepatitis A virus", "A major" and "A B" is no article.
_ARTICLE = re.compile(
    r"(?<![^\s(\"'])(?:an|the|(?<!hepatitis )(?<!vitamin )(?<!type )(?<!group )(?<!class )"
    r"a(?! (?:major|minor|flat|sharp)\Z| \w(?!\S))) (?=[\"']?[^\W_])(?!(?:and|or)\b)"
)
_PAIR = re.compile(r"\A([(\[]-?\d+),(?=\d+[)\]]\.?\Z)")  # (1,200) has no thousands
_FORMULA = re.compile(r"[+*/^=<>\\]|\b\w - \w\b|[(\[{].*,")
_LONG_WORD = re.compile(r"(?<![\\a-z])[^\W\d_]{3}")
_NUMERAL = re.compile(
    r"(?<![\w.,])(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d*|0|(?=\.\d))(?:\.\d+)?(?![.,]?\d)"
)
# Punctuation that means something where it stands, or else any other sign.
_SIGN = re.compile(
    r"""
    (?P<meant> (?<=\d)[-.,:/](?=\d) | (?<!\w)-(?=[\w.$€£]) | (?<=\b\w)-(?=\w\b)
      | (?<=\w)-(?!\S|\s\w) | (?<!\S)-(?=-\w) | (?<=\w)[(\[](?!s\)) | (?<=\d)[!'"]
      | (?<=\b[a-z])'(?!\w) | != | (?<!\S)\.(?=\w) | [%‰§\#@*\\] )
    | [^\w\s] | _
    """,
    re.VERBOSE,
)
_EXPLANATION = re.compile(r",? (?:because|since|which)\b|, as\b| [-–—] | \((?!or\b)")
_LEADING_BOLD = re.compile(r"(?:[Tt]he )?\*\*(.+?)\*\*(?!.*(?:\*\*|\bor\b))(?!,? and\b)")
_MEASURE = re.compile(
    rf"(-?)([{CURRENCIES}]?) ?(-?(?!0\d)[\d,.]*\d(?:[eE][-+]?\d+)?)(?!s\b) ?(.*?)\.?"
)
_SPARE_CHARACTERS = 1000


class TextReference(NamedTuple):
    accepted: list[str]
    schema: str | None  # the tag or box in which the answer must stand


class NumberReference(NamedTuple):
    accepted: list[Quantity]
    asked: set[str]  # the expressions in the question
    schema: str | None


def read_number(task: Task) -> NumberReference:
    accepted = [_reference_number(task, answer) for answer in given_answers(task)]
    if not accepted:
        raise malformed(task, "a number, or text that ends with one")
    return NumberReference(accepted, asked_expressions(task, accepted), read_schema(task))


def _reference_number(task: Task, answer: object) -> Quantity:
    found = []
    if type(answer) is int or (type(answer) is float and math.isfinite(answer)):
        found = [Quantity(str(Decimal(str(answer))))]
    elif isinstance(answer, str):
        found = extract_quantities(answer.rpartition("####")[2])
    if not any(re.search(r"\d", each.text) for each in found):
        raise malformed(task, "a number, or text that ends with one")
    if len(found) > 1 or found[0].number is None:
        raise malformed(task, "one plain number such as 1234.5 (`math` compares expressions)")
    return found[0]


def last_number(completion: str, reference: NumberReference) -> bool:
    accepted, asked, schema = reference
    stated = extract_quantities(completion, schema)
    if not all(any(each.text == other.text for other in accepted) for each in stated):
        stated = without_restatements(stated, lambda side: side in asked or is_whole_division(side))
    return bool(stated) and all(any(map(each.equals, accepted)) for each in stated)


def read_lowercase(task: Task) -> list[str]:
    return [text.lower() for text in read_texts(task)]


def precision_match(completion: str, accepted: list[str]) -> bool:
    return any(text.lower() in accepted for text in _candidates(completion, None))


def read_accepted(task: Task) -> TextReference:
    return TextReference(read_texts(task), read_schema(task))


def exact_match(completion: str, reference: TextReference) -> bool:
    accepted, schema = reference
    longest = 2 * max(map(len, accepted)) + _SPARE_CHARACTERS
    candidates = {
        _normalize(text) for text in _candidates(completion, schema) if len(text) <= longest
    }
    candidates |= {text.rstrip("!") for text in candidates}  # an exclamation, and not a factorial
    return any(_are_equal(text, _normalize(each)) for text in candidates for each in accepted)


def _candidates(completion: str, schema: str | None) -> Iterator[str]:
    """Yield the final answer, with and without what may be only a remark after it."""
    if (final := next(statements(completion, schema), None)) is None:
        return
    whole = final_answer(completion, schema)
    if final.text in whole:  # a long reference may itself hold a box or a cue
        yield whole
    yield final.text
    if final.mark == "box":
        yield without_fonts(final.text).strip()
    if final.mark in ("cue", "correction"):
        sentence = first_sentence(final.text[:_SPARE_CHARACTERS])
        yield without_emphasis(sentence)
        if not re.search(r"\bor\b", sentence):
            yield _EXPLANATION.split(sentence)[0]
        if bold := _LEADING_BOLD.match(sentence):
            yield bold[1]


def _normalize(text: str) -> str:
    text = without_fonts(without_emphasis(text)).translate(_QUOTES).strip()
    if enclosed := _ENCLOSED.fullmatch(text.removesuffix(".")):
        text = enclosed[enclosed.lastindex or 0]
    text = unicodedata.normalize("NFKC", as_latex(_PAIR.sub(r"\1, ", text)))
    text = re.sub(r"\\[,;: ]|\\(?=[$&#_])|\\(?:left|right)\b", " ", text)
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text)
    return " ".join(re.sub(r"(?<!\w)- (?=\d+/)", "-", text).split())


def _are_equal(answer: str, reference: str) -> bool:
    given, expected = _measure(answer), _measure(reference)
    if given and expected:
        units = {given.unit, expected.unit}
        is_price = () in units and all(name in CURRENCIES for unit in units for name in unit)
        return (len(units) == 1 or is_price) and given.number == expected.number
    return any(_words(answer, hyphen) == _words(reference, hyphen) for hyphen in ("", " "))


def _measure(text: str) -> Quantity | None:
    """Read text that is one number and at most a unit. `007`, `1990s` and `1/2` stay text."""
    found = _MEASURE.fullmatch(text)
    if not found or parse_number(number := found[1] + found[3]) is None:
        return None
    unit = f"{found[2]} {found[4]}"
    return Quantity(number, leading_unit(unit)) if all(map(is_unit, unit.split())) else None


def _words(text: str, hyphen: str) -> list[str]:
    """Return the words and the signs that mean something. `hyphen` replaces one within a word."""

    def spelled(sign: re.Match[str]) -> str:
        category = unicodedata.category(sign[0][0])
        if category[0] == "M":  # a vowel sign is part of its word
            return sign[0]
        if sign["meant"] or category[0] == "S":
            return f" {sign[0]} "
        if sign[0] == "'":
            return ""
        return hyphen if sign[0] in "-." else " "

    text = _NUMERAL.sub(_plain_numeral, text.casefold().replace("&", " and "))
    if _FORMULA.search(text) and not _LONG_WORD.search(text):
        return [re.sub(r"\^\{(\w+)\}", r"^\1", "".join(text.removesuffix(".").split()))]
    words = _SIGN.sub(spelled, _ARTICLE.sub("", text)).split()
    if len(words) == 1 and words[0] in _TRUTH:
        return [_TRUTH[words[0]]]
    # An answer such as "?" must not shrink to nothing, which silence would match.
    return words or text.split()


def _plain_numeral(found: re.Match[str]) -> str:
    digits = found[0].replace(",", "")
    return f"0{digits}" if digits.startswith(".") else digits
