"""Holding a reply to a grammar, with llguidance.

A grammar allows some tokens in each place, and the token is drawn from those alone. The masks are
stored with the reply, so the learner applies the very same ones and needs no grammar itself.
`GrammarWriter` spells the pieces of one in llguidance's Lark syntax.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from rollbook_core.errors import GrammarError
from rollbook_core.types import FORCED, Row, TokenMasks

# JSON is on one line. Given free whitespace, a weak model writes it until its tokens run out.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}
_ANYTHING = "(?s:.*)"


class Grammar:
    def __init__(self, vocabulary: LLTokenizer, lark: str) -> None:
        self.source = LLMatcher.grammar_from_lark(lark)
        limits = LLParserLimits(verbose_errors=False)
        self._start = LLMatcher(vocabulary, self.source, log_level=0, limits=limits)
        _next_mask(self.start())

    def start(self) -> LLMatcher:
        """Return a matcher for one reply. If it fails, it allows nothing but EOS."""
        return self._start.deep_copy()

    def recorded(self, row: Row) -> Row:
        """Add the masks to a row whose spans are one reply that followed this grammar."""
        matcher, spans = self.start(), []
        for span in row.spans:
            distinct: dict[bytes, int] = {}
            lines = []
            for token in row.tokens[span.start : span.stop].tolist():
                mask = _next_mask(matcher)
                bits = int.from_bytes(mask, "little")
                if not bits >> token & 1:
                    raise GrammarError(f"the engine drew token {token}, which is not allowed")
                is_forced = bits.bit_count() == 1
                lines.append(FORCED if is_forced else distinct.setdefault(mask, len(distinct)))
                matcher.consume_token(token)
                _check(matcher)
            masks = np.frombuffer(b"".join(distinct), np.uint8).reshape(-1, len(mask))
            spans.append(replace(span, allowed=TokenMasks(masks, np.array(lines, np.int32))))
        return replace(row, spans=tuple(spans))


def _next_mask(matcher: LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    _check(matcher)
    return mask


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # What follows the cause quotes the grammar, which the agent has never seen.
        cause = re.split(r"\n\s*\d+ \||<non-verbose/>", matcher.get_error())[0]
        raise GrammarError(" ".join(re.sub(r"^at \d+\(\d+\): ", "", cause).split())[:300])


class GrammarWriter:
    """Each method returns an expression, and may define the rules that it refers to."""

    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._definitions: list[str] = []

    def compile(self, start: str) -> Grammar:
        return Grammar(self._vocabulary, "\n".join([f"start: {start}", *self._definitions]))

    def rule(self, expression: str) -> str:
        return self._define("rule", expression)

    def any_of(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expressions))

    def text(self, text: str) -> str:
        """Text from outside. Were it to spell a control token, llguidance would force that."""
        if any(isinstance(piece, int) for piece in self._pieces(text)):
            raise GrammarError(f"{text[:50]!r} holds one of the model's control tokens")
        return self._piece(text)

    def markup(self, text: str) -> str:
        """The model's own markup, in which a control token is that token."""
        return " ".join(map(self._piece, self._pieces(text))) or '""'

    def end(self, token: int) -> str:
        """The token that ends the reply. llguidance adds its own EOS where a grammar is done."""
        return '""' if token == self._vocabulary.eos_token else self._piece(token)

    def json(self, schema: Mapping[str, object], *, strict: bool = False) -> str:
        """It must be `enforceable`. Unless `strict`, unknown keywords are passed over."""
        for constant in _constants(schema):
            self.text(constant)
        options = {"x-guidance": _JSON_OPTIONS | {"lenient": not strict}}
        return self.rule(f"%json {json.dumps({**schema, **options})}")

    def text_until(
        self, closing: str, without: Sequence[str], shortest: int = 0, longest: int | None = None
    ) -> str:
        """Any text that holds none of `without`, and then the markup that closes it."""
        pieces = self._pieces(closing)
        # The lexer never goes back, so closing characters must be part of the text's terminal.
        characters = self._piece(pieces.pop(0)) if isinstance(pieces[0], str) else ""
        length = f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"
        barred = "|".join(map(_escaped, without))
        text = self._define(
            "TEXT", f"({length} & ~/{_ANYTHING}({barred}){_ANYTHING}/) {characters}"
        )
        return " ".join([text, *map(self._piece, pieces)])

    def _define(self, kind: str, expression: str) -> str:
        name = f"{kind}_{len(self._definitions)}"
        self._definitions.append(f"{name}: {expression}")
        return name

    def _pieces(self, markup: str) -> list[str | int]:
        """Split it into control tokens and the text between them."""
        pieces: list[str | int] = []
        for token in self._vocabulary.tokenize_str(markup, parse_special=True):
            if self._vocabulary.is_special_token(token):
                before, _, markup = markup.partition(self._vocabulary.decode_str([token]))
                pieces += [before, token]
        return [piece for piece in [*pieces, markup] if piece != ""]

    def _piece(self, piece: str | int) -> str:
        return f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)


def _constants(schema: object) -> Iterator[str]:
    """Yield the keys and the values that a schema can force."""
    if isinstance(schema, Mapping):
        for key, value in schema.items():
            yield key
            if key in ("const", "enum"):
                yield json.dumps(value, ensure_ascii=False)
            else:
                yield from _constants(value)
    elif isinstance(schema, list):
        for each in schema:
            yield from _constants(each)


def _escaped(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)
