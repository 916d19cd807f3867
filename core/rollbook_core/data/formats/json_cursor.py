"""Stepping through a JSON document that may be larger than memory.

The standard library parses every row. This module only steps over the brackets and commas between
rows, and counts lines. ijson cannot take its place: it reports no lines, stops at the NaN that
pandas writes, and turns half a surrogate pair into `?`.
"""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, NoReturn

from rollbook_core.data.formats.text import BLANK
from rollbook_core.data.rows import MAX_ROW_CHARS, bad_json, json_constant, too_long
from rollbook_core.errors import DataError
from rollbook_core.parsing import MAX_DEPTH, DuplicateKeyError, TooDeepError, json_decoder

_DECODER = json_decoder(parse_constant=json_constant)
_CHUNK = 2**16
_CONTENT = re.compile(f"[^{BLANK}]")
_COMMENT_MARKS = "/#`"  # begins a comment or a Markdown fence, which ends with its line
_LONGEST_TOKEN = 16  # an error this near the buffer's end may only be a token cut in two


class JsonCursor:
    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._name = stream, name
        self._buffer, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """Move to the next character that matters and return it; "" at the end."""
        while not (found := _CONTENT.search(self._buffer, self._at)) or found[0] in _COMMENT_MARKS:
            if found and (end := self._buffer.find("\n", found.start())) >= 0:
                self._advance(end)
                continue
            self._advance(found.start() if found else len(self._buffer))
            if not self._fill():
                return ""
        self._advance(found.start())
        return found[0]

    def value(self) -> tuple[Any, str]:
        """Return the next value and its text. One that repeats a key comes as a BadRowError."""
        self.peek()
        try:
            value, end = self._decode(_DECODER)
        except DuplicateKeyError as error:
            # Its end must still be found, so that the rows after it can be read.
            value, end = bad_json(error), self._decode(json_decoder(allow_duplicate_keys=True))[1]
        text = self._buffer[self._at : end]
        self._advance(end)
        return value, text

    def items(self) -> Iterator[None]:
        """Stop before each item of an array or object. The caller consumes the item."""
        closer = "]" if self.peek() == "[" else "}"
        self._at += 1
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._take(",", f"expected `,` or `{closer}`")
        self._at += 1

    def keys(self) -> Iterator[str]:
        for _ in self.items():
            if self.peek() != '"':
                self.fail("expected a key in double quotes")
            key = self.value()[0]
            self._take(":", "expected `:`")
            yield key

    def fail(self, problem: str) -> NoReturn:
        if self.peek():
            problem += f" at {self._buffer[self._at : self._at + 20].splitlines()[0]!r}"
        else:
            problem = "the file ends too early"
        raise DataError(f"{self._name}, line {self.line}: not valid JSON: {problem}.")

    def _decode(self, decoder: json.JSONDecoder) -> tuple[Any, int]:
        while True:
            try:
                value, end = decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = len(self._buffer) - error.pos < _LONGEST_TOKEN or "Unterminated" in error.msg
                if cut and self._fill():
                    continue
                self._advance(error.pos)
                self.fail(error.msg.removesuffix(" at"))
            except RecursionError:
                too_deep = bad_json(TooDeepError(MAX_DEPTH))
                raise too_deep.at(f"{self._name}, line {self.line}") from None
            except DuplicateKeyError:
                raise
            except ValueError:
                self.fail("a number has too many digits")
            if len(self._buffer) - end >= _LONGEST_TOKEN or not self._fill():
                return value, end

    def _fill(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_CHARS + _LONGEST_TOKEN:
            raise too_long().at(f"{self._name}, line {self.line}")
        # Doubling keeps the retries on one long value linear in all.
        more = self._stream.read(max(_CHUNK, held))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _take(self, character: str, problem: str) -> None:
        if self.peek() != character:
            self.fail(problem)
        self._at += 1

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to
