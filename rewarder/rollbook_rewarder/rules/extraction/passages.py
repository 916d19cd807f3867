"""Splitting a passage into spans of mathematics and the words between them.

Markup is first reduced to plain LaTeX with spaces between its tokens. Each token is then taken for
mathematics or a word by its look and its neighbours, and adjacent mathematical tokens form a span.
"""

import re
from dataclasses import dataclass
from itertools import groupby

from rollbook_rewarder.rules.extraction.numerals import as_latex
from rollbook_rewarder.rules.extraction.statements import without_emphasis
from rollbook_rewarder.rules.extraction.units import CURRENCIES, is_unit

_MATH = "\0"  # marks letters that stood between math delimiters, and so are not a word
_UPRIGHT = "\1"  # marks letters that stood in \text{}, and so are not a variable
_FUNCTIONS = ["sqrt", "sin", "cos", "tan", "cot", "log", "ln", "exp", "pi"]
_SMALL_WORDS = """a an and are as at be because but by each exactly for from i if in is it more of
    on or per since so that the then to total was we when where which will with"""
SMALL_WORDS = frozenset(_SMALL_WORDS.split())

_DELIMITED = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|(?<!\\)\\\((.+?)\\\)"
    r"|(?<![\\\d])\$(?![\d,.]+ [a-z]{2,}\b[^$\\]*\s\$)((?:\\\$|[^$\n])+?)(?<!\\)\$(?!\d)",
    re.DOTALL,
)
_TEXT = re.compile(r"(?<!_)(?<!_\{)\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox) ?\{([^{}]*)\}")
_SHORT_WORD = re.compile(rf"{_TEXT.pattern}|(?<!\S)([A-Za-z]{{1,3}})(?![^\s,])")
_SPACING = re.compile(r"(?<!\\)\\[,;: ]|~|\\q?quad|\\displaystyle|\\(?:left|right)(?![a-z])|\\!")
_PRICE = re.compile(rf"\\?([{CURRENCIES}]) ?(-?[\d.](?:[\d,.]*\d)?)")
_GLUED_UNIT = re.compile(r"(?<=[\d}])(?:[%°€£¢]|[A-Za-zμ]{2,}\b|[a-z]/[a-z]\b)")
_WORD = re.compile(r"[(\"'“]*[^\W\d_]+(?:[-'’./][^\W\d_]+)*[)\"'”.,;:!?]*")
_NAME = re.compile(r"[A-Z]\d+[A-Z][A-Z\d]*|[A-Z]{2,}-?\d+")  # H2O, CO2, COVID-19
_VARIABLE = re.compile(r"[A-Za-z](?:\^\S+)?")
_OPERATOR = re.compile(r"[-+*/^=<>]|\\(?:times|cdot|div|approx|pm|le|ge)q?")
_HAS_VALUE = re.compile(rf"\d|\\[A-Za-z]|{_MATH}|[A-Za-z)] ?[-+*/^=<>] ?[A-Za-z(]")
_VARIABLES = re.compile(r"[α-ω]|[xyz]{2,3}|abc?d?|[a-z]-[a-z]|[a-z]/[a-gi-rt-z]")
_TABLE_ROW = re.compile(r"^\|.* \| .*\|$", re.MULTILINE)
# Words that change a number, and layout that only surrounds one.
_PHRASES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?:\b[Nn]egative|\A[Mm]inus|\bis minus) (?=\d)", " -"),
        (r"(?<=\d) plus +(?=-?\d)", " + "),
        (r"(?<=\d) minus +(?=-?\d)", " - "),
        (r"(?<=\d) (?:times|multiplied by) +(?=-?\d)", r" \\times "),
        (r"(?<=\d) divided by +(?=-?\d)", " / "),
        (r"(?<=\d) ?万", r" \\times 10^{4} "),
        (r"(?<=\d) ?亿", r" \\times 10^{8} "),
        (r"\\mu ?\\(?:text|mathrm)\{ ?|\\(?:text|mathrm)\{ ?\\mu ?", r"\\text{μ"),
        (r"\\(?:text)?color\{\w+\}|\\boldsymbol|\\bm\b", ""),
        (r"(?<=\d) and a half\b", " 1/2"),
        (r"(?<=\d) squared\b", "^2"),
        (r"(?<=\d) cubed\b", "^3"),
        (r"\b[Ii]nfinity\b", r"\\infty"),
        (r"\^\{?(?:\\(?:text|mathrm)\{)?(?:st|nd|rd|th)\}+", ""),
        (r"(?<=\d)(?:st|nd|rd|th)\b", ""),
        (r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|&(?= ?=)", " "),
        (r"[\u2600-\u27bf\U0001f300-\U0001faff\ufe0f]|(?<=\bA):(?=\S)", " "),
    ]
]


@dataclass
class MathSpan:
    before: str  # the words since the previous span
    text: str
    after: str = ""


def formula_spans(text: str) -> list[MathSpan]:
    """Split text that is all mathematics, in which short words are products of variables."""
    bare = _DELIMITED.sub(lambda found: found[found.lastindex or 0], text)
    return math_spans(f"\\[{bare}\\]")


def math_spans(passage: str) -> list[MathSpan]:
    tokens = re.findall(r"[^\s]+|\n", _without_markup(passage))
    spans: list[MathSpan] = []
    words: list[str] = []
    classified = zip(_are_math(tokens), tokens, strict=True)
    for is_math, group in groupby(classified, lambda pair: pair[0]):
        parts = [token.removeprefix(_UPRIGHT) for _, token in group]
        text = " ".join(parts)
        if not is_math or not _HAS_VALUE.search(text):
            words += parts
            continue
        between, words = " ".join(words), []
        if spans and _OPERATOR.fullmatch(parts[0]) and re.fullmatch(r"[^.,:;\n]{1,30}", between):
            spans[-1].text += f" {text}"  # 3 apples + 4 apples = 7 apples
        else:
            if spans:
                spans[-1].after = between
            spans.append(MathSpan(between, text))
        if spans[-1].text.endswith((",", " -")):
            spans[-1].text, words = spans[-1].text[:-1], [","]
    if spans:
        spans[-1].after = " ".join(words)
    for span in spans:
        span.text = _trimmed(span.text.replace(_MATH, ""))
    return [span for span in spans if span.text]


def _without_markup(passage: str) -> str:
    """Return a passage without markup, and with white space between mathematics and words."""
    text = re.sub(f"[{_MATH}{_UPRIGHT}]", "", passage)
    text = re.sub(r"<<[^<>]*>>|<[A-Za-z_]{3,}>|</\w+>|<\|\w+\|>", "", text)
    text = as_latex(without_emphasis(re.sub(r"\n *[-*•] ", "\n", text)))
    text = _DELIMITED.sub(_without_delimiters, re.sub(r"\bUS(?=\\?\$)", "", text))
    text = _TABLE_ROW.sub(lambda row: row[0].replace("|", " ; "), text)
    for pattern, replacement in _PHRASES:
        text = pattern.sub(replacement, text)
    text = re.sub(rf"\\frac\{{{_TEXT.pattern}\}}\{{{_TEXT.pattern}\}}", r" \1/\2", text)
    text = _TEXT.sub(_upright, _TEXT.sub(_upright, _SPACING.sub(" ", text)))
    text = _PRICE.sub(lambda price: f"{price[2]} {price[1].replace('$', '＄')} ", text)
    text = re.sub(r"\\?\$", "", text).replace("＄", "$")
    text = _GLUED_UNIT.sub(lambda end: f" {end[0]}" if is_unit(end[0]) else end[0], text)
    text = re.sub(r"(?<=[A-Za-z]) *(?:\\cdot|/) +(?=[A-Za-z])", _joined_units, text)
    text = text.replace("\\Omega", " Ω")
    text = re.sub(r"(?<=\d)-(?=[a-z]{3})|(?<=[a-z]{3})[:=](?=\S)|\.{2,}|[—\"“”]", " ", text)
    text = re.sub(r"[\u3000-\u9fff，：]+", r" \g<0> ", text)
    return re.sub(r"(?<=\S)[.?:;](?=\s|\Z)", r" \g<0>", text)


def _upright(found: re.Match[str]) -> str:
    is_letter = len(found[1].strip()) == 1 and is_unit(found[1].strip())
    return f" {_UPRIGHT}{found[1].lstrip()}" if is_letter else f" {found[1]}"


def _joined_units(joint: re.Match[str]) -> str:
    return "/" if "/" in joint[0] else "*"


def _without_delimiters(found: re.Match[str]) -> str:
    def marked(word: re.Match[str]) -> str:
        is_word = not word[2] or word[2] in ("or", "and") or is_unit(word[2])
        return word[0] if is_word else _MATH + word[0]

    content = " ".join(found[found.lastindex or 0].split())
    return _SHORT_WORD.sub(marked, content)


def _are_math(tokens: list[str]) -> list[bool]:
    kinds = []
    depth = 0  # of braces, within which all is mathematics
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        kinds.append(token != "\n" and (depth > 0 or _is_math(before, token, after)))
        depth = 0 if token == "\n" else max(0, depth + token.count("{") - token.count("}"))
    return kinds


def _is_math(before: str, token: str, after: str) -> bool:
    word = token.strip(",()")
    is_operand = bool(_OPERATOR.fullmatch(before) or _OPERATOR.fullmatch(after))
    if token in ".?:;" or token.startswith(_UPRIGHT) or _NAME.fullmatch(word):
        return False
    if word in _FUNCTIONS or _VARIABLES.fullmatch(word):
        return True
    if is_unit(word):
        is_measure = not is_operand and _may_be_measured(before, after)
        if is_measure or not _VARIABLE.fullmatch(word):
            return False
    if not _WORD.fullmatch(token):
        is_sign = token.isascii() and bool(token.strip("!#'`"))
        return is_sign or bool(re.search(r"\d", token))
    if len(word) == 1 and word.isascii():
        return is_operand or after.startswith("\\") or word not in "aAI"
    return is_operand and len(word) == 2 and word.isascii() and word.lower() not in SMALL_WORDS


def _may_be_measured(before: str, after: str) -> bool:
    """Tell the m of "8 m" from those of "\\pi m" and "2 m v^2"."""
    follows_number = re.fullmatch(r"[-(=]?[\d.,/]*\d(?:e-?\d+)?|.*10\^\S+", before)
    if not follows_number and not is_unit(before):
        return False
    return is_unit(after) or not _VARIABLE.fullmatch(after) or after == "a"


def _trimmed(text: str) -> str:
    """Remove what belongs to the sentence: a leading "=", and a bracket that has no partner."""
    text = re.sub(r"\A(?:=|\\approx)", "", text.strip()).strip()
    unclosed = sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
    if unclosed > 0:
        return text.removeprefix("(").strip()
    if unclosed < 0 and not re.search(r"[(\[{]", text):
        return text.rstrip(")}").strip()
    return text
