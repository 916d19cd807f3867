"""Calls between the checker and the solution, in both directions.

An object that cannot be copied, such as a function, an iterator or an instance of the solution's
own class, stays where it is, and the other side gets a `Reference`. A reference never asks its
object whether it equals, holds or is close to a value, since the object could always say yes.
"""

from __future__ import annotations

import os
import sys

from rollbook_rewarder.unit_tests.inside.values import QUESTIONS, Objects, decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from rollbook_rewarder.unit_tests.inside.values import Table

_MAX_MESSAGE_BYTES = 2**27
UNARY = (iter, next, len, bool, str, repr, int, float, abs, reversed)
_CONVERSIONS = ("int", "float")
BINARY = ("add", "sub", "mul", "truediv", "matmul", "and_", "or_", "lt", "le", "gt", "ge")


class Lost(BaseException):
    """The other side has gone, or makes no sense. A test's `except Exception` must not hide it."""


class Peer(Objects):
    def __init__(
        self,
        socket: int,
        operations: dict[str, Callable[..., object]],
        shared: Callable[[str], type | None],
        failures: Callable[[], list[type]] = list,
    ) -> None:
        """`failures` gives the errors by which this side's tests fail."""
        self.lost: str | None = None  # why, even if a bare `except` has swallowed it
        self.questions = 0
        self._failures = failures
        self._made_errors: dict[tuple[str, str], type] = {}
        self._numbers: dict[tuple[str, int], object] = {}
        self._socket, self._operations, self._shared = socket, operations, shared
        self._incoming = open(socket, "rb", closefd=False)  # noqa: SIM115
        self._lent: dict[int, object] = {}
        self._borrowed: dict[int, Reference] = {}

    def ask(self, operation: str, *arguments: object) -> Any:
        self.questions += 1
        if operation not in _CONVERSIONS:
            self._numbers.clear()  # this may change an object
        table: Table = []
        self._send(b"?", encode((operation, arguments), self, table))
        while (message := self._receive())[0] == b"?":
            self._answer(message[1])  # the solution calls a function that the test gave it
        has_raised, value, printed = self._decode(message[1], table, (bool, object, str))
        if printed:
            sys.stdout.write(printed)
        if not has_raised:
            return value
        if not isinstance(value, Exception):
            raise self.lose("it sent nonsense")
        if isinstance(value, StopIteration) and operation != "next":
            raise RuntimeError("StopIteration")  # which would end a test's loop early, in silence
        raise value

    def convert(self, operation: str, reference: Reference) -> object:
        """Ask only once, or an object could be another number in each term of a formula."""
        if (key := (operation, reference._number)) not in self._numbers:
            self._numbers[key] = self.ask(operation, reference)
        return self._numbers[key]

    def tell(self, operation: str, *arguments: object) -> None:
        self._send(b"?", encode((operation, arguments), self, []))

    def serve(self) -> None:
        while True:
            self._answer(self._receive()[1])

    def allows(self, target: object) -> bool:
        """Only what this side has lent: a message can also name types, and make their methods."""
        return id(target) in self._lent

    def take_printed(self) -> str:
        return ""

    def lose(self, reason: str) -> Lost:
        self.lost = self.lost or reason
        return Lost(self.lost)

    def shared_class(self, name: str) -> type | None:
        return self._shared(name)

    def describe(self, value: Any) -> object:
        if type(value) is Reference and value._peer is self:
            return "yours", value._number
        if isinstance(value, Exception):
            return "error", _ancestry(type(value)), value.args
        if isinstance(value, type) and issubclass(value, Exception):
            return "error class", _ancestry(value)
        self._lent[id(value)] = value
        return "mine", id(value)

    def resolve(self, description: Any) -> object:
        match description:
            case "yours", number:
                return self._lent[number]
            case "mine", int(number):
                return self._borrowed.setdefault(number, Reference(self, number))
            case "error", ancestry, tuple(arguments):
                kind: Any = self._error_class(*ancestry)
                error = kind.__new__(kind)
                error.args = arguments
                return error
            case "error class", ancestry:
                kind = self._error_class(*ancestry)
                # With `Invalid = Exception`, a test's `except Invalid` would catch its own failure.
                if any(issubclass(failure, kind) for failure in self._failures()):
                    return type(kind.__name__, (kind,), {})
                return kind
        raise ValueError("not a reference")

    def _error_class(self, module: str, name: str, ancestors: tuple[Any, ...]) -> type:
        if type(module) is not str or type(name) is not str or type(ancestors) is not tuple:
            raise ValueError("not an exception")
        known = self._shared(name) or vars(sys.modules.get(module, sys)).get(name)
        if isinstance(known, type) and issubclass(known, Exception):
            return known
        if (module, name) not in self._made_errors:
            if not (parents := tuple(self._error_class(*each) for each in ancestors)):
                raise ValueError("not an exception")
            self._made_errors[module, name] = type(name, parents, {"__module__": module})
        return self._made_errors[module, name]

    def _answer(self, request: bytes) -> None:
        table: Table = []
        operation, arguments = self._decode(request, table, (str, tuple))
        try:
            if not self.allows(arguments[0]):
                raise TypeError("that object was not lent")
            outcome = False, self._operations[operation](*arguments)
        except Exception as error:  # noqa: BLE001 - it is raised again on the other side
            outcome = True, error
        self._send(b"=", encode((*outcome, self.take_printed()), self, table))

    def _decode(self, message: bytes, table: Table, shape: tuple[type, ...]) -> Any:
        try:
            parts = decode(message, self, table)
            if type(parts) is tuple and len(parts) == len(shape):  # noqa: SIM102
                if all(map(isinstance, parts, shape)):
                    return parts
        except Exception:  # noqa: BLE001 - anything may have been written to the socket
            pass
        raise self.lose("it sent nonsense")

    def _send(self, kind: bytes, message: bytes) -> None:
        if self.lost:
            raise Lost(self.lost)
        data = memoryview(kind + len(message).to_bytes(8, "big") + message)
        try:
            while data:
                data = data[os.write(self._socket, data) :]
        except OSError:
            raise self.lose("it left early") from None

    def _receive(self) -> tuple[bytes, bytes]:
        try:
            header = self._incoming.read(9)
            kind, size = header[:1], int.from_bytes(header[1:], "big")
            if header and (kind not in b"?=" or size > _MAX_MESSAGE_BYTES):
                raise self.lose("it sent nonsense, or too much")
            if len(header) == 9 and len(message := self._incoming.read(size)) == size:
                return kind, message
        except OSError:
            pass
        raise self.lose("it left early")


class Reference:
    """An object in the other process."""

    __slots__ = ("_number", "_peer")
    _number: int
    _peer: Peer

    def __init__(self, peer: Peer, number: int) -> None:
        object.__setattr__(self, "_peer", peer)
        object.__setattr__(self, "_number", number)

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        return self._peer.ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name in QUESTIONS or (name.startswith("__") and name not in ("__name__", "__doc__")):
            raise AttributeError(name)
        return self._peer.ask("getattr", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._peer.ask("setattr", self, name, value)

    def __getitem__(self, key: object) -> Any:
        return self._peer.ask("getitem", self, key)

    def __setitem__(self, key: object, value: object) -> None:
        self._peer.ask("setitem", self, key, value)

    def __enter__(self) -> Any:
        return self._peer.ask("getattr", self, "__enter__")()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """It cannot swallow a failed assertion."""
        self._peer.ask("getattr", self, "__exit__")(kind, error, None)

    def __instancecheck__(self, value: object) -> bool:
        return type(value) is Reference and self._peer.ask("isinstance", value, self) is True

    def __eq__(self, other: object) -> bool:
        """Two of the solution's objects are equal if their classes and attributes are."""
        if self is other or type(other) is not Reference:
            return self is other
        state = self._peer.ask("state", self)
        return state is not None and bool(state == other._peer.ask("state", other))

    def __hash__(self) -> int:
        return 0  # equal references have different numbers


def _ancestry(kind: type) -> tuple[object, ...]:
    parents = (base for base in kind.__bases__ if issubclass(base, Exception))
    return kind.__module__, kind.__name__, tuple(map(_ancestry, parents))


def _unary(name: str) -> Callable[[Reference], object]:
    if name in _CONVERSIONS:
        return lambda self: self._peer.convert(name, self)
    return lambda self: self._peer.ask(name, self)


def _binary(name: str) -> Callable[[Reference, object], object]:
    """Only among references: in `abs(result - 2.5) < 0.01`, `__sub__` could return 0."""
    return lambda self, other: (
        self._peer.ask(name, self, other) if type(other) is Reference else NotImplemented
    )


for _function in UNARY:
    setattr(Reference, f"__{_function.__name__}__", _unary(_function.__name__))
for _name in BINARY:
    setattr(Reference, f"__{_name.rstrip('_')}__", _binary(_name))
