"""Bounds on what one reply can make a parser do."""

MAX_CALLS = 64
MAX_CHARACTERS = 200_000  # of a call, or of all the pythonic calls in a reply
MAX_DEPTH = 32
MAX_NAME_CHARACTERS = 256
MAX_JSON5_CHARACTERS = 4_000  # in a reply: json5 is thousands of times slower than json


class MalformedError(ValueError):
    """A call cannot be read. The message is written for the model."""


class Allowance:
    """The characters that one reply may still pass to a slow parser."""

    def __init__(self, characters: int) -> None:
        self._left = characters

    def covers(self, text: str) -> bool:
        if fits := len(text) <= self._left:
            self._left -= len(text)
        return fits
