"""Opening a text file, whatever its compression, encoding and line ends."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rollbook_core.data.rows import MAX_ROW_CHARS, BadRowError
from rollbook_core.errors import DataError, first_line

# Besides white space: the marks that joined files keep, and DOS's end-of-file character.
BLANK = " \t\n\r\f\v\xa0\ufeff\u200b\x1a"

_OPENERS: dict[str, Callable[..., object]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class TextFile:
    name: str  # as the user wrote it
    path: Path
    encoding: str | None = None

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Undecodable bytes survive, so that `undecodable` can blame the row that holds them."""
        try:
            with _OPENERS.get(self.path.suffix.lower(), open)(self.path, "rb") as stream:
                encoding: str = json.detect_encoding(stream.peek(4)[:4])
                # One data.encoding serves all of a run's files, so a file's own BOM outranks it.
                if self.encoding and encoding not in _ENCODINGS_WITH_BOM:
                    encoding = self.encoding
                with io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
                    yield text
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise DataError(f"{self.name}: cannot be read: {cause}.") from None

    def start(self, size: int) -> str:
        with self.open() as stream:
            return stream.read(size)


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
