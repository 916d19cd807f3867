"""Opening text: compression, encodings and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rollbook_core.data.rows import MAX_ROW_CHARS, BadRowError
from rollbook_core.errors import DataError, first_line

# Besides white space: the marks that joined files keep, and DOS's end-of-file character.
BLANK = " \t\n\r\f\v\xa0\ufeff\u200b\x1a"

_COMPRESSED: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_MARKS = {  # UTF-32's mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class TextFile:
    name: str  # as the user wrote it
    path: Path
    encoding: str | None = None

    def head(self) -> bytes:
        with self._bytes() as stream:
            return stream.read(4096)

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Undecodable bytes survive, so that `undecodable` can blame the row that holds them."""
        encoding = self._encoding()
        with self._bytes() as stream, io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
            yield text

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as stream:
                start = stream.read(8)
            openers = (opener for magic, opener in _COMPRESSED.items() if start.startswith(magic))
            with next(openers, open)(self.path, "rb") as stream:
                yield stream
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise DataError(f"{self.name}: cannot be read: {cause}.") from None

    def _encoding(self) -> str:
        head = self.head()
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return encoding
        if self.encoding:
            return self.encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if abs(even - odd) > len(head) / 16:  # ASCII in UTF-16 has a zero on one side
            return "utf-16-le" if odd > even else "utf-16-be"
        return "utf-8"


def bounded_lines(stream: IO[str]) -> Iterator[str | None]:
    """Yield each line, or None for one beyond the limit, which is never held whole."""
    while line := stream.readline(MAX_ROW_CHARS + 1):
        if len(line) <= MAX_ROW_CHARS or line[-1] == "\n":
            yield line
            continue
        yield None
        while (rest := stream.readline(MAX_ROW_CHARS)) and rest[-1] != "\n":
            pass


def undecodable(text: str) -> BadRowError | None:
    if text.isascii() or not (found := _UNDECODED.search(text)):
        return None
    return BadRowError(
        "the text is not UTF-8",
        f"it holds the byte 0x{ord(found[0]) & 0xFF:02X}. Save the file as UTF-8, or name its "
        "encoding in data.encoding (Excel on Western Windows writes cp1252)",
    )
