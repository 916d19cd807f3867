"""Copying values between processes that do not trust each other.

A message is words, each a tag and a payload. Reading one builds only the types that are listed
here, so a subclass arrives as its base type, without an `__eq__` of its own. Pickle and marshal are
not safe to read. Whatever cannot be copied is left to `Objects`, which sends a reference.

Mutable objects are numbered in a table, and their contents follow the main value. So cycles and
long chains need no recursion. A reply goes on with its request's table, and thus refills the
caller's own arguments with what the call made of them.
"""

from __future__ import annotations

import sys

from rollbook_rewarder.unit_tests.inside.columns import pack, unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    Table = list[tuple[str, Any]]  # each mutable object, after its kind

# Tests ask these of text and sets with the expected value as the argument, so no function of the
# solution's may answer to them.
QUESTIONS = ("startswith", "endswith", "issubset", "issuperset", "isdisjoint")
_CONSTANTS: dict[str, object] = {"None": None, "True": True, "False": False, "Ellipsis": ...}
_TYPES = (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict, type(None))
_CONSTANTS |= {each.__name__: each for each in _TYPES}
_NAMES = {id(value): name for name, value in _CONSTANTS.items()}
_LONG = 200  # items, from which it pays to pack them
_MUTABLE = {"list": list, "set": set, "dict": dict, "bytearray": bytearray}
_COLLECTIONS = ("Counter", "OrderedDict", "defaultdict", "deque")
# By module and name: how to take a value apart, into the arguments that make it again.
_MADE_OF: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "builtins.complex": lambda x: (x.real, x.imag),
    "builtins.range": lambda x: (x.start, x.stop, x.step),
    "builtins.slice": lambda x: (x.start, x.stop, x.step),
    "array.array": lambda x: (x.typecode, tuple(x)),
    "decimal.Decimal": lambda x: (str(x),),
    "fractions.Fraction": lambda x: (x.numerator, x.denominator),
    "datetime.datetime": lambda x: (*x.timetuple()[:6], x.microsecond, _zone(x)),
    "datetime.date": lambda x: (x.year, x.month, x.day),
    "datetime.time": lambda x: (x.hour, x.minute, x.second, x.microsecond, _zone(x)),
    "datetime.timedelta": lambda x: (x.days, x.seconds, x.microseconds),
    "datetime.timezone": lambda x: (x.utcoffset(None),),
}
_VIEWS: dict[str, Callable[[Any], object]] = {
    "dict_keys": lambda items: dict.fromkeys(items).keys(),
    "dict_values": lambda items: dict(enumerate(items)).values(),
    "dict_items": lambda items: dict(items).items(),
}


class Objects:
    """What is neither plain data nor a container. As it stands, it allows none."""

    def shared_class(self, name: str) -> type | None:
        """Return this side's definition of a class that both sides have."""
        return None

    def describe(self, value: object) -> object:
        raise TypeError(f"{type(value).__name__} is not plain data")

    def resolve(self, description: Any) -> object:
        raise ValueError("only plain data was expected")


def encode(value: object, objects: Objects, table: Table) -> bytes:
    writer = _Writer(objects, table)
    writer.write(value)
    for kind, each in table:  # which grows meanwhile
        writer.write(_contents(kind, each))
    return " ".join(writer.words).encode()


def decode(message: bytes, objects: Objects, table: Table) -> Any:
    reader = _Reader(iter(message.decode().split(" ")), objects, table)
    value = reader.read()
    filled = [(kind, each, reader.read()) for kind, each in table]
    # An instance may need its attributes to be hashed into a set.
    for kind, each, contents in sorted(filled, key=lambda entry: not entry[0].startswith(".")):
        _fill(kind, each, contents)
    return value


class _Writer:
    def __init__(self, objects: Objects, table: Table) -> None:
        self.words: list[str] = []
        self._objects, self._table = objects, table
        self._numbers = {id(each): number for number, (_, each) in enumerate(table)}

    def write(self, value: Any) -> None:
        add, kind = self.words.append, type(value)
        if id(value) in _NAMES:
            add("c" + _NAMES[id(value)])
        elif issubclass(kind, int):
            add("i" + int.__format__(value, "x"))  # decimal has a limit on digits
        elif issubclass(kind, float):
            add("f" + float.hex(value))
        elif issubclass(kind, str):
            add("s" + str.encode(value, "utf-8", "surrogatepass").hex())
        elif issubclass(kind, bytes):
            add("b" + bytes.hex(value))
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
            pairs = tuple(zip(kind._fields, value, strict=True))
            self._write_made("namedtuple", (kind.__name__, pairs))
        elif kind is tuple and len(value) >= _LONG and (packed := pack(value)):
            self._write_made("columns", packed)
        elif issubclass(kind, tuple):
            add(f"t{len(value)}")
            for item in value:
                self.write(item)
        elif id(value) in self._numbers:
            add(f"@{self._numbers[id(value)]}")
        elif mutable := self._mutable_kind(value):
            self._numbers[id(value)] = len(self._table)
            self._table.append((mutable, value))
            add("+" + mutable)
        else:
            self._write_other(value)

    def _write_other(self, value: Any) -> None:
        kind = type(value)
        bases = [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]
        if known := next((name for name in bases if name in _MADE_OF), None):
            self._write_made(known, _MADE_OF[known](value))
        elif issubclass(kind, frozenset):
            self._write_made("frozenset", tuple(value))
        elif view := next((name for name in _VIEWS if f"builtins.{name}" in bases), None):
            self._write_made(view, tuple(value))
        elif "numpy.ndarray" in bases:
            is_plain = bases[0] == "numpy.ndarray" and value.dtype.kind in "biuf"
            items = tuple(value.ravel().tolist() if is_plain else value.flat)
            self._write_made("ndarray", (value.dtype.str, value.shape, items))
        elif "numpy.generic" in bases and type(value.item()) is not kind:
            self.write(value.item())
        else:
            self._write_made("object", self._objects.describe(value))

    def _write_made(self, kind: str, parts: object) -> None:
        self.words.append("m" + kind)
        self.write(parts)

    def _mutable_kind(self, value: object) -> str | None:
        kind = type(value)
        if kind not in (list, dict, set):
            if self._objects.shared_class(kind.__name__) and _is_plain_instance(value):
                return "." + kind.__name__
            for base in kind.__mro__:
                if base.__module__ == "collections" and base.__name__ in _COLLECTIONS:
                    return base.__name__
        return next((name for name, base in _MUTABLE.items() if issubclass(kind, base)), None)


class _Reader:
    def __init__(self, words: Iterator[str], objects: Objects, table: Table) -> None:
        self._words, self._objects, self._table = words, objects, table

    def read(self) -> Any:
        word = next(self._words, "?")
        tag, payload = word[0], word[1:]
        if tag == "i":
            return int(payload, 16)
        if tag == "s":
            return bytes.fromhex(payload).decode("utf-8", "surrogatepass")
        if tag == "t":
            return tuple([self.read() for _ in range(int(payload))])
        if tag == "f":
            return float.fromhex(payload)
        if tag == "c":
            return _CONSTANTS[payload]
        if tag == "b":
            return bytes.fromhex(payload)
        if tag == "@":
            return self._table[int(payload)][1]
        if tag == "+":
            self._table.append((payload, self._empty(payload)))
            return self._table[-1][1]
        if tag == "m":
            return self._make(payload, self.read())
        raise ValueError("not a value")

    def _empty(self, kind: str) -> object:
        if kind in _COLLECTIONS:
            return getattr(__import__("collections"), kind)()
        if kind.startswith(".") and (shared := self._objects.shared_class(kind[1:])):
            return object.__new__(shared)
        return _MUTABLE[kind]()

    def _make(self, kind: str, parts: Any) -> object:
        if kind == "object":
            return self._objects.resolve(parts)
        if kind in _MADE_OF:
            module, _, name = kind.partition(".")
            return getattr(__import__(module), name)(*parts)
        if kind == "columns":
            return unpack(*parts)
        if kind == "frozenset":
            return frozenset(parts)
        if kind == "namedtuple":
            return _named_tuple(*parts)
        if kind == "ndarray":
            dtype, shape, items = parts
            return __import__("numpy").array(items, dtype).reshape(shape)
        return _VIEWS[kind](parts)


def _is_plain_instance(value: object) -> bool:
    is_builtin = isinstance(value, (BaseException, type, *_MUTABLE.values()))
    return hasattr(value, "__dict__") and not is_builtin and not hasattr(value, "_value_")


def _contents(kind: str, value: Any) -> tuple[Any, ...]:
    if kind.startswith("."):
        return tuple(vars(value).items())
    if kind == "defaultdict":
        return value.default_factory, tuple(value.items())
    if kind == "deque":
        return value.maxlen, tuple(value)
    return tuple(value.items() if isinstance(value, dict) else value)


def _fill(kind: str, value: Any, contents: Any) -> None:
    if kind.startswith("."):
        _refuse_hiding(type(value), contents := dict(contents))
        value = vars(value)
    elif kind == "defaultdict":
        value.default_factory, contents = contents
    elif kind == "deque":
        value.__init__((), contents[0])
        contents = contents[1]
    value.clear()
    if isinstance(value, dict):
        value.update(dict(contents))
    elif isinstance(value, set):
        value.update(contents)
    else:
        value.extend(contents)


def _zone(moment: Any) -> object:
    offset = moment.utcoffset()
    return None if offset is None else sys.modules["datetime"].timezone(offset)


def _refuse_hiding(owner: type, attributes: dict[str, object]) -> None:
    """An attribute may not stand in for a method that the tests rely on."""
    for name, value in attributes.items():
        if callable(value) and (name in QUESTIONS or callable(getattr(owner, name, None))):
            raise ValueError("an attribute hides a method")


_named_tuples: dict[object, Any] = {}


def _named_tuple(name: str, pairs: tuple[tuple[str, object], ...]) -> object:
    _refuse_hiding(tuple, items := dict(pairs))
    if not all(type(each) is str for each in (name, *items)):
        raise ValueError("not a name")
    fields = tuple(items)
    if (name, fields) not in _named_tuples:
        made = __import__("collections").namedtuple(name, fields, rename=True)
        _named_tuples[name, fields] = made
    return _named_tuples[name, fields](*items.values())
