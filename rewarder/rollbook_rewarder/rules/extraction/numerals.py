"""Numbers as people write them, and when two of them are equal."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

# A decimal with this many significant digits stands for the values that round to it.
_FEWEST_ROUNDED_DIGITS = 5
# A float that was printed in full is wrong beyond this many.
_TRUSTED_DIGITS = 14

_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?:[ ]\d{3})+|\d+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d*)?|\.\d+)"
_POWER = r"10[ ]?(?:\^|\*\*)[ ]?[{(]?[ ]?(?P<power>[-+]?\d{1,4})[ ]?[})]?"
_NUMBER = re.compile(
    rf"""
    (?P<sign>[-+])? [ ]?
    (?: (?:(?P<whole>\d+)[ ]?)? \\[dtc]?frac [ ]?
            (?:\{{(?P<top>-?{_DECIMAL})\}}|(?P<top1>\d)) [ ]?
            (?:\{{(?P<bottom>-?{_DECIMAL})\}}|(?P<bottom1>\d))
      | (?:(?P<whole2>\d+)[ ])? (?P<top2>{_DECIMAL}) [ ]?/[ ]? (?P<bottom2>{_DECIMAL})
      | (?:(?P<mantissa>{_DECIMAL}) [ ]?(?:\\times|\\cdot|[x*])[ ]?)? {_POWER}
      | (?P<start>\d*\.\d*) \\overline\{{(?P<period>\d+)\}}
      | (?P<decimal>{_DECIMAL}) (?:[eE](?P<exponent>[-+]?\d{{1,4}}))? )
    """,
    re.VERBOSE,
)
_SYMBOLS = {
    **dict.fromkeys("−–‐‑﹣－", "-"),
    **dict.fromkeys("\xa0\u2009\u202f", " "),
    **dict.fromkeys("·⋅", "\\cdot "),
    "×": "\\times ", "÷": "/", "⁄": "/", "π": "\\pi ", "∞": "\\infty ", "±": "\\pm ",
    "≤": "\\le ", "≥": "\\ge ", "≠": "\\ne ", "≈": "\\approx ", "∪": "\\cup ", "∈": "\\in ",
    "♯": "#", "℃": "°C", "℉": "°F", "º": "°", "µ": "μ", "％": "%", "．": ".",
    **{wide: str(digit) for digit, wide in enumerate("０１２３４５６７８９")},
    **{
        each: "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", each).split("⁄"))
        for each in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅐⅛⅜⅝⅞⅑⅒"
    },
}  # fmt: skip
_TO_LATEX = str.maketrans(_SYMBOLS)
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+")
_LOWERED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
_ROOT = re.compile(r"[√∛] ?(?:\(([^()√]*)\)|\{([^{}√]*)\}|(\d+(?:\.\d+)?|\w))")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|\\,|,\\! ?)(?=\d{3}(?!\d))")
_DEGREES = re.compile(r"(?:\{\})?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\(?:text)?degree\b")
_UNDER_TWENTY = """zero one two three four five six seven eight nine ten eleven twelve thirteen
    fourteen fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_COUNTS = {word: n for n, word in enumerate(_UNDER_TWENTY.split())}
_COUNTS |= {word: 20 + 10 * n for n, word in enumerate(_TENS.split())}


@dataclass(frozen=True)
class Number:
    value: Fraction
    margin: Fraction = Fraction(0)  # how far from it a value that was rounded to it may lie

    def times(self, factor: Fraction) -> "Number":
        return Number(self.value * factor, self.margin * abs(factor))

    def equals(self, other: "Number") -> bool:
        return self.value == other.value or self._rounds(other) or other._rounds(self)

    def _rounds(self, other: "Number") -> bool:
        gap = abs(self.value - other.value)
        if other.value.denominator == 1 and not other.margin:
            # A whole number is exact. Only a float's own error, as in 2.9999999999999996, passes.
            noise = abs(self.value) / 10 ** (_TRUSTED_DIGITS - 1)
            return gap < self.margin <= min(noise, Fraction(1, 10**6))
        return gap < self.margin


def as_latex(text: str) -> str:
    """Give one spelling to symbols that have several, in Unicode or in LaTeX."""
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{found[0].translate(_LOWERED)}}}", text)
    text = _ROOT.sub(_root, text).translate(_TO_LATEX)
    return _DEGREES.sub("°", _THOUSANDS.sub(",", text)).replace("\\%", "%")


def _root(found: re.Match[str]) -> str:
    return found.expand(r"\\sqrt{\1\2\3}" if found[0][0] == "√" else r"\\sqrt[3]{\1\2\3}")


def words_to_digits(text: str) -> str:
    """Turn the words for a number under a hundred, with which text begins, into digits."""
    words = text.lower().replace("-", " ").split()
    if not words or words[0] not in _COUNTS:
        return text
    number = _COUNTS[words.pop(0)]
    if number >= 20 and words and _COUNTS.get(words[0], 10) < 10:
        number += _COUNTS[words.pop(0)]
    is_fraction = words and re.fullmatch(r"half|halves|(?:third|quarter|\w+th)s?", words[0])
    return text if is_fraction and "month" not in words[0] else " ".join([str(number), *words])


def parse_number(text: str) -> Number | None:
    """Return the value of an integer, a decimal, a fraction or scientific notation, read whole."""
    if not (found := _NUMBER.fullmatch(" ".join(text.split()))):
        return None
    if top := found["top"] or found["top1"] or found["top2"]:
        bottom = _decimal(found["bottom"] or found["bottom1"] or found["bottom2"]).value
        if not bottom:
            return None
        number = Number(int(found["whole"] or found["whole2"] or 0) + _decimal(top).value / bottom)
    elif period := found["period"]:
        places = len(found["start"].partition(".")[2])
        tail = Fraction(int(period), (10 ** len(period) - 1) * 10**places)
        number = Number(Fraction(f"0{found['start']}0") + tail)
    else:
        power = int(found["power"] or found["exponent"] or 0)
        number = _decimal(found["decimal"] or found["mantissa"] or "1").times(Fraction(10) ** power)
    return number.times(Fraction(-1)) if found["sign"] == "-" else number


def _decimal(text: str) -> Number:
    written = Decimal(text.replace(",", "").replace(" ", ""))
    value, digits = Fraction(written), len(written.as_tuple().digits)
    if value.denominator == 1 or digits < _FEWEST_ROUNDED_DIGITS:
        return Number(value)
    if written.adjusted() < _TRUSTED_DIGITS - _FEWEST_ROUNDED_DIGITS:
        digits = min(digits, _TRUSTED_DIGITS)
    return Number(value, Fraction(10) ** (written.adjusted() - digits + 1))
