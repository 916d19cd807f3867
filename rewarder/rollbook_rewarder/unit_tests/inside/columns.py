"""A long sequence of numbers or text as a few strings of bytes, which is far quicker to copy.

The items of each type form a column, and one byte for each item says which column it is in.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_TYPES: tuple[type, ...] = (int, float, bool, str, type(None))
_CODES = {kind: code for code, kind in enumerate(_TYPES)}


def pack(items: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Return None unless all items are of those very types."""
    from itertools import compress

    try:
        codes = bytes(map(_CODES.__getitem__, map(type, items)))
    except (KeyError, TypeError):  # a class may have no hash
        return None
    if codes.count(codes[0]) == len(codes):
        return codes, ((codes[0], _packed(type(items[0]), items)),)
    columns = []
    for kind, code in _CODES.items():
        if code in codes:
            mask = codes.translate(bytes(each == code for each in range(256)))
            columns.append((code, _packed(kind, tuple(compress(items, mask)))))
    return codes, tuple(columns)


def unpack(codes: bytes, columns: tuple[tuple[int, Any], ...]) -> tuple[Any, ...]:
    from itertools import islice

    sources = {code: _unpacked(_TYPES[code], packed) for code, packed in columns}
    if len(sources) == 1:
        return tuple(islice(sources[codes[0]], len(codes)))
    return tuple(map(next, map(sources.__getitem__, codes)))


def _packed(kind: type, column: tuple[Any, ...]) -> tuple[Any, ...]:
    import struct

    if kind is str:
        return "".join(column), _packed(int, tuple(map(len, column)))
    if kind is type(None):
        return ()
    for letter in {int: "biq", float: "d", bool: "b"}[kind]:  # the narrowest that fits
        try:
            return letter, struct.pack(f"{len(column)}{letter}", *column)
        except struct.error:
            continue
    return "hex", ",".join(map(hex, column))


def _unpacked(kind: type, packed: tuple[Any, ...]) -> Iterator[Any]:
    from itertools import accumulate, pairwise, repeat

    if kind is type(None):
        return repeat(None)
    if kind is str:
        text, lengths = packed
        if type(text) is not str:
            raise ValueError("not text")
        ends = accumulate(_unpacked(int, lengths), initial=0)
        return (text[start:end] for start, end in pairwise(ends))
    letter, data = packed
    if letter == "hex":
        return map(int, str.split(data, ","), repeat(16))
    numbers = memoryview(data).cast(letter).tolist()
    return map(bool, numbers) if kind is bool else iter(numbers)
