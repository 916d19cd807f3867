"""The number or expression that a reply gives as its answer, with its unit.

One span of mathematics is the answer: the first after a cue such as "Answer:", or else the last in
the text. The words after it give its unit, and spans joined to it by "or" or "and" are part of it.
"""

import re
from dataclasses import dataclass, replace
from fractions import Fraction

from rollbook_rewarder.rules.extraction.numerals import (
    Number,
    as_latex,
    parse_number,
    words_to_digits,
)
from rollbook_rewarder.rules.extraction.passages import (
    SMALL_WORDS,
    MathSpan,
    formula_spans,
    math_spans,
)
from rollbook_rewarder.rules.extraction.statements import (
    Statement,
    first_sentence,
    statements,
    without_emphasis,
)
from rollbook_rewarder.rules.extraction.units import (
    CURRENCIES,
    Unit,
    is_unit,
    leading_unit,
    units_agree,
)

LONGEST_PASSAGE = 2000  # characters
EQUALS = re.compile(r"((?<![<>!])=|\\approx)")  # splits into sides, with the signs between them
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_FACTORS: dict[Unit, Fraction] = {("%",): Fraction(1, 100), ("dozen",): Fraction(12)}
_LABEL = re.compile(r"\A(?:\\text(?:bf)?\{ ?\([A-J]\) ?\}|\([A-J]\) )(?:\\ |[~ ])*(?=[-\d$\\])")
_CALCULATION = re.compile(r"(?<=\d)( [a-z]+)? \([\d$., ]+(?:[×*/][\d$., ]+)+\)(?=\.?\s*\Z)")
_LAST_VALUE = re.compile(r".*[\d$}½-¾⅐-⅞π∞]|.*\\[A-Za-z)\]]", re.DOTALL)
_CARRIED_ON = re.compile(r"\\|\$\$|\A\s*[Oo]r\b|\bnot\b")
_BOLD = re.compile(r"\*\*((?:\\\(|[-−$\\€£.]){0,3}\d[^*:\n]{0,40}?)\*\*")
_ASIDE = re.compile(r"(?<=[\w$%*]) \((?:[^()]*(?:(?<![\\\w])[a-z]{3}|=|≈)[^()]*|[^(),a-z+-]*)\)")

_DOUBT = r"(?:maybe|perhaps|possibly|(?:it )?(?:could|might) (?:also )?be|is it)"
_OR = re.compile(rf"(?:\S+ ){{0,3}}?\(?(?:or(?: {_DOUBT})?|(?:but )?{_DOUBT})", re.IGNORECASE)
_FILLER = re.compile(r"(?:(?:about|approximately|exactly|just|simply|therefore|indeed|is)\b ?)*")
_BOUND = re.compile(
    r"(?:(?:\bnot|cannot|n't)(?: be)?|(?:less|more|greater|fewer|rather) than|instead of"
    r"|at (?:least|most))\Z"
)
_LEADS_ON = re.compile(r"\b(?:is|are|equals?|gives|makes|plus|minus|times|divided by)\b")
_EXPLAINS = re.compile(r"\b(?:because|since|as|which|where|when|if|and|not)\b")
_CHECK = re.compile(r"(?i)\b(?:explanation|check|verif|confidence|reason)")
_GIVEN = re.compile(r" (?:(?:in|for|over|of|after) (?:the|all|these|those)|by \w+ing) \d+\b")
_NO_VALUE = re.compile(
    r"(?i)\W*(?:none|no\b|not |unknown|undefined|impossible|(?:i |it )?can(?:not|'t))"
)


@dataclass(frozen=True)
class Quantity:
    text: str  # LaTeX
    unit: Unit = ()
    nouns: frozenset[str] = frozenset()  # what it counts, if that is no known unit
    is_exclaimed: bool = False  # a "!" follows, which may be a factorial

    @property
    def number(self) -> Number | None:
        """Return its value, if it is a plain number or a calculation that ends in one."""
        if re.search(r"=.*(?:, |;|,[A-Za-z]).*=", self.text):  # x = 1, y = 2
            return None
        sides = [side.strip() for side in EQUALS.split(self.text)[::2]]
        numbers = (  # (1,200) is a pair
            parse_number(re.sub(r"\A[(\[{]([^,]*)[)\]}]\Z", r"\1", side)) for side in sides[::-1]
        )
        if re.search(r"(?<![\\A-Za-z])[A-Za-z]", sides[-1]):  # 72 = 2x gives no number
            return next(numbers)
        return next(filter(None, numbers), None)

    def has_compatible_unit(self, other: "Quantity") -> bool:
        """Return whether the two are of the same unit, so far as they name one."""
        if self.unit and other.unit:
            return units_agree(self.unit, other.unit)
        if self.nouns and other.nouns:
            return not self.nouns.isdisjoint(other.nouns)
        return True

    def scales(self, other: "Quantity") -> list[Fraction]:
        """Return the factors by which its value may be read: 50% is 50, or 0.5."""
        if self.unit in _FACTORS and not other.unit:
            return [Fraction(1), _FACTORS[self.unit]]
        if other.unit in _FACTORS and not self.unit:
            return [Fraction(1), 1 / _FACTORS[other.unit]]
        return [Fraction(1)]

    def equals(self, other: "Quantity") -> bool:
        """Compare two plain numbers."""
        mine, theirs = self.number, other.number
        if mine is None or theirs is None or not self.has_compatible_unit(other):
            return False
        return any(mine.times(scale).equals(theirs) for scale in self.scales(other))


def extract_quantities(completion: str, schema: str | None = None) -> list[Quantity]:
    """Return the final answer: one quantity, several if it lists or hedges, or none."""
    for statement in statements(completion, schema):
        if (found := _quantities(statement)) is not None:
            return found if statement.mark == "box" else list(map(_without_exclamation, found))
    return []


def parse_quantities(text: str) -> list[Quantity]:
    """Read text that is all answer, as a box's content or a bare reference is."""
    if not text.strip() or len(text) > LONGEST_PASSAGE:
        return []
    spans = formula_spans(text)
    if (
        spans
        and len(listed := _joined_with(spans, 0)) == len(spans)
        and not _BOUND.search(spans[0].before)
    ):
        return listed
    return [Quantity(as_latex(text))]


def _without_exclamation(quantity: Quantity) -> Quantity:
    if re.search(r"(?:\A|= ?)[-\d.,]+!+\Z", quantity.text):
        return replace(quantity, text=quantity.text.rstrip("!"), is_exclaimed=True)
    return quantity


def _quantities(statement: Statement) -> list[Quantity] | None:
    """Return None if the statement says nothing of a value, so that an earlier one may."""
    text = _LABEL.sub("", statement.text)
    if statement.mark == "box":
        found = parse_quantities(text)
        if len(found) == 1 and not found[0].unit:
            after = re.sub(r"\A(?:\$|\\\))", "", statement.after.partition("\n")[0])
            spans = math_spans(f"1 {after}")
            if spans[0].text == "1":
                return [replace(found[0], unit=_quantity(spans[0]).unit)]
        return found
    if statement.mark == "cue":
        return _after_cue(text)
    if statement.mark == "correction":
        return _last_in(text) or None
    is_one_sentence = statement.mark == "tag" and first_sentence(text) == text.rstrip(".")
    if is_one_sentence and (cued := _after_cue(text)):
        return cued
    return _last_in(text) or parse_quantities(text if re.fullmatch(r"\S+", text) else "")


def _after_cue(text: str) -> list[Quantity] | None:
    sentence = first_sentence(text[: 2 * LONGEST_PASSAGE])
    if len(sentence) > LONGEST_PASSAGE:
        return None
    if sentence == "1" and re.match(r"1\. .*\n+2\. ", text):  # the steps of a worked solution
        return _last_in(text)
    rest = _CHECK.split(text[len(sentence) :], maxsplit=1)[0]
    if not re.search(r"\d", sentence) and len(sentence.split()) < 3:
        sentence = words_to_digits(without_emphasis(sentence))
    if re.fullmatch(r"[A-Za-z]{1,3}", sentence) and not _NO_VALUE.match(sentence):
        return [Quantity(sentence)]
    shown = _ASIDE.sub(lambda aside: aside[0] if aside[0][2:5] == "or " else "", sentence)
    if not (spans := math_spans(shown) or math_spans(sentence)):
        return [] if _NO_VALUE.match(sentence) else None
    goes_on = re.search(r"\d", rest)
    if not _FILLER.fullmatch(spans[0].before):
        # "Answer:" may also open a worked solution, whose result is at its end.
        if goes_on and not _BOLD.search(sentence):
            return _last_in(text)
        return _last_in(_GIVEN.sub("", shown) if len(spans) > 1 else shown)
    index = 0
    while index + 1 < len(spans):
        between = spans[index + 1].before
        if _EXPLAINS.search(between) or not _LEADS_ON.search(between):
            break
        index += 1
    if "=" in spans[index].text and spans[0].text[0].isdigit() and "=" in rest:
        return _last_in(text)
    return _joined_with(spans, index, ranges=True)


def _last_in(text: str) -> list[Quantity]:
    """Return the last value in prose, or the one in bold in its last sentence that has a value."""
    if not (last := _LAST_VALUE.match(text)):
        spans = math_spans(text) if len(text) <= LONGEST_PASSAGE else []
        return _joined_with(spans, len(spans) - 1) if spans else []
    end = last.end() + 80
    passage = text[max(0, end - LONGEST_PASSAGE) : end]
    if end > LONGEST_PASSAGE:  # its first word may be the end of a longer number
        passage = "".join(passage.split(maxsplit=1)[1:])
    line = text[max(0, text.rfind("\n", 0, last.end())) : end]
    if len(line) < len(passage) and re.search(r"\d", line) and not _CARRIED_ON.search(line):
        passage = line  # the usual case, and much the quicker
    bold = list(_BOLD.finditer(passage))
    if bold and _last_bold_is_the_answer(passage, bold):
        end = bold[-1].end()
        passage = passage[:end] + re.split(r"\S*\d", passage[end:])[0]
    spans = math_spans(_CALCULATION.sub(r"\1", passage))
    while spans and _BOUND.search(spans[-1].before):  # "6, not 5"
        spans.pop()
    if not spans:
        return []
    # In "on day 3, 18 remain" and "in 2020 -5", only the second number is meant.
    pair = re.fullmatch(r"[\d.]+(?:, (?=\d)| (?=-\d))(-?[\d.,]+)", spans[-1].text)
    if pair and spans[-1].before and (spans[-1].after[:1].isalpha() or pair[1][0] == "-"):
        spans[-1].text = pair[1]
    return _joined_with(spans, len(spans) - 1)


def _last_bold_is_the_answer(passage: str, bold: list[re.Match[str]]) -> bool:
    """It is, if it is its sentence's only bold value and no later value supersedes it."""
    if re.search(r"[.!?]\s.*\d|\n.*\d|=|\bor\b", passage[bold[-1].end() - 3 :], re.DOTALL):
        return False
    if len(bold) == 1:
        return True
    return bool(re.search(r"[.:]\s|\n", passage[bold[-2].end() : bold[-1].start()]))


def _joined_with(spans: list[MathSpan], index: int, ranges: bool = False) -> list[Quantity]:
    """Return the quantity of one span, with those that are listed together with it."""

    def is_joined(later: int) -> bool:
        words = spans[later].before
        if words == "and" or _OR.fullmatch(words) or (ranges and words in ("to", ";", "out of")):
            return True
        if words == ", and":
            return "," in spans[later - 1].text
        # The parts of "3 hours 20 minutes" and of "30°, 60°" belong together.
        first = words.removesuffix("and").strip(" ,")
        return is_unit(first) and first[-1] != "." and bool(leading_unit(spans[later].after))

    start, stop = index, index + 1
    while start > 0 and is_joined(start):
        start -= 1
    while stop < len(spans) and is_joined(stop):
        stop += 1
    return [_quantity(span) for span in spans[start:stop]]


def _quantity(span: MathSpan) -> Quantity:
    text = span.text
    words = re.split(r"[,;:\n]|\.(?:\s|\Z)", span.after.replace("sq.", "sq"))[0].split()
    currency = [words.pop(0)] if words and words[0] in CURRENCIES else []
    if words and (power := _SCALES.get(words[0].lower())):
        text, words = f"{text} \\times 10^{{{power}}}", words[1:]
    if unit := leading_unit(" ".join(currency or words)):
        return Quantity(text, unit)
    nouns = []
    for word in map(str.lower, words[:3]):
        if word in SMALL_WORDS:
            break
        nouns.append(re.sub(r"(?:ies|e?s|[ey])\Z", "", word))
    return Quantity(text, nouns=frozenset(nouns))
