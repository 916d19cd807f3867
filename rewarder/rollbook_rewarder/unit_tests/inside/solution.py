"""The process that runs the model's code. Nothing here is trusted once that code has started."""

from __future__ import annotations

import _operator
import builtins
import io
import os
import resource
import sys

from rollbook_rewarder.unit_tests.inside.assembly import Readings, assemble
from rollbook_rewarder.unit_tests.inside.peer import BINARY, UNARY, Peer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType
    from typing import Any

_MAX_PRINTED_BYTES = 2**16  # of one call, for tests that capture what it prints
# Judges of the LeetCode kind import these beforehand, and starter code counts on it.
_USUAL_MODULES = ("typing", "collections", "itertools", "functools", "heapq", "bisect", "math")
_USUAL_NAMES = (*_USUAL_MODULES, "operator", "random", "re", "string", "sys")


class _Printed(io.RawIOBase):
    name = "<stdout>"

    def __init__(self) -> None:
        self.data = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.data += data[: _MAX_PRINTED_BYTES - len(self.data)]
        return len(data)

    def fileno(self) -> int:
        return 1


class _Solution(Peer):
    def __init__(self, socket: int) -> None:
        operations: dict[str, Callable[..., object]] = {
            "load": self._load,
            "load function": self._load_function,
            "run": self._run,
            "call": lambda function, arguments, keywords: function(*arguments, **keywords),
            "state": _state,
            **{each.__name__: each for each in (*UNARY, getattr, setattr, isinstance)},
            **{name: getattr(_operator, name) for name in (*BINARY, "getitem", "setitem")},
        }
        super().__init__(socket, operations, self._class)
        self._names: dict[str, Any] = {}
        self._shared_names: tuple[str, ...] = ()
        self._printed = _Printed()
        self._stdout = io.TextIOWrapper(self._printed, "utf-8", "replace", write_through=True)

    def allows(self, target: object) -> bool:
        return True

    def take_printed(self) -> str:
        text = self._printed.data.decode(errors="replace")
        self._printed.data.clear()
        return text

    def _class(self, name: str) -> type | None:
        return self._names.get(name) if name in self._shared_names else None

    def _load(
        self,
        reply: list[Readings],
        names: list[str],
        preamble: str,
        shared: list[str],
        wanted: list[str],
    ) -> dict[str, object]:
        self._open_module("solution")
        self._shared_names, sys.stdout = tuple(shared), self._stdout
        exec(compile(preamble, "<preamble>", "exec", dont_inherit=True), self._names)
        self._define(*assemble(reply, names, wanted), names)
        return {name: self._names[name] for name in wanted if name in self._names}

    def _load_function(self, reply: list[Readings], names: list[str], name: str) -> object:
        self._open_module("solution")
        sys.stdout = self._stdout
        borrowed, code = assemble(reply, names)
        used = {each for part in (*borrowed, code) for each in _names_in(part)}
        self._names.update(_usual_imports(used))
        self._define(borrowed, code, names)
        if hasattr(owner := self._names.get("Solution"), name) and owner:
            return lambda *arguments: getattr(owner(), name)(*arguments)
        if name not in self._names:
            raise NameError(f"{name} is not defined")
        return self._names[name]

    def _run(self, reply: list[Readings], max_file_bytes: int) -> None:
        """Leave through `SystemExit`, so that Python waits for threads and flushes its files."""
        self._open_module("__main__")
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
        # This stream was made for a pipe, and would refuse to seek.
        sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", closefd=False)  # type: ignore[misc]  # noqa: SIM115
        try:
            self._execute(*assemble(reply, []))
        except Exception as error:  # noqa: BLE001 - it is the model's code
            os.write(
                self._socket, f"{type(error).__name__}: {error}"[:200].encode(errors="replace")
            )
            sys.exit(1)
        sys.exit(0)

    def _define(self, borrowed: list[CodeType], code: CodeType, names: list[str]) -> None:
        """An example after the definitions may fail, as one that asks for input does."""
        before = [self._names.get(name) for name in names]
        try:
            self._execute(borrowed, code)
        except Exception as error:
            after = map(self._names.get, names)
            if isinstance(error, MemoryError) or all(map(_operator.is_, before, after)):
                raise

    def _execute(self, borrowed: list[CodeType], code: CodeType) -> None:
        for statement in borrowed:
            try:  # noqa: SIM105 - contextlib is slow to import
                exec(statement, self._names)
            except Exception:  # noqa: BLE001 - if the solution does need it, that fails in turn
                pass
        exec(code, self._names)

    def _open_module(self, name: str) -> None:
        sys.modules[name] = module = type(sys)(name)
        sys.argv = ["solution.py"]
        module.__file__ = os.path.abspath("solution.py")
        self._names = vars(module)


def serve(socket: int) -> None:
    _Solution(socket).serve()


def _state(value: object) -> object:
    """Return what makes two instances equal, or None if only being the same one does."""
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ or kind.__module__ == "builtins":
        return None
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    held = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    state = held | getattr(value, "__dict__", {})
    return (id(kind), state) if state else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, type(code)):
            yield from _names_in(constant)


def _usual_imports(names: set[str]) -> dict[str, object]:
    names -= vars(builtins).keys()
    found: dict[str, object] = {}
    for module in map(__import__, _USUAL_MODULES):
        found |= {name: getattr(module, name) for name in names & vars(module).keys()}
    found = {name: value for name, value in found.items() if not name.startswith("_")}
    return found | {name: __import__(name) for name in names.intersection(_USUAL_NAMES)}
