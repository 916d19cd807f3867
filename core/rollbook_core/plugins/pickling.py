"""Sending a callable to other processes, and telling whether it is the same one as last time.

cloudpickle does the sending: by name what another process can import, and the rest by value. Its
bytes cannot serve as a version, since they vary with hash seeds, line numbers and addresses.
`contents_of` therefore walks the same objects, and digests only what could change a result.
"""

import dis
import functools
import hashlib
import inspect
import io
import marshal
import os
import pickle
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import PurePath
from tokenize import TokenError
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from rollbook_core.errors import ConfigError, first_line
from rollbook_core.redaction import is_key, without_keys

_CACHED = type(functools.cache(len))
# What `from random import choice` binds belongs to its process. A copy would repeat its draws.
_HAVE_PROCESS_STATE = ("random", "numpy.random", "os", "sys")
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{16,}|\S{32,}")
# Python and libraries keep caches, positions and addresses under these names of a class.
_BOOKKEEPING = re.compile(
    r"_abc_impl|__(dict|weakref|doc|module|slotnames|firstlineno|signature|annotate_func)__"
    r"|__pydantic_(?!fields__)\w+"
)
_HASH_OF_A_CONFIG = "_original_object_hash"  # in Transformers' models; it varies with the hash seed


def dumps(value: object) -> bytes:
    with io.BytesIO() as file:
        _Pickler(file).dump(value)
        return file.getvalue()


def is_importable(value: object) -> bool:
    """Whether another process gets this function, class or module by importing it."""
    if isinstance(value, ModuleType):
        return sys.modules.get(value.__name__) is value and _can_be_found(value)
    found = module = sys.modules.get(getattr(value, "__module__", None) or "")
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value and module is not None and _can_be_found(module)


def _can_be_found(module: ModuleType) -> bool:
    spec = getattr(module, "__spec__", None)
    # A module that is still being imported is the one that makes this call, and would run again.
    if module.__name__ == "__main__" or getattr(spec, "_initializing", False):
        return False
    top = module.__name__.partition(".")[0]
    if top in sys.stdlib_module_names or PathFinder.find_spec(top):
        return True
    finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
    return any(each.find_spec(top, None) for each in finders)  # as of an editable install


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if place := _place_of_process_state(value):
            return getattr, place
        if isinstance(value, CodeType):  # cloudpickle would drop the file name of tracebacks
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is functools.cached_property:  # which holds a lock in Python 3.11
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, _CACHED) and not is_importable(value):
            return _cached, (value.cache_parameters(),), value.__wrapped__, None, None, _wrap
        if not isinstance(value, FunctionType | type | ModuleType) or is_importable(value):
            return super().reducer_override(value)
        if isinstance(value, FunctionType):
            reduced = self._dynamic_function_reduce(value)
            _, slots = reduced[2]
            slots["__globals__"] |= _globals_of(value)
            return reduced
        if isinstance(value, ModuleType):
            if value.__name__ == "__main__":
                raise TypeError("the whole module __main__ cannot be sent")
            return ModuleType, (value.__name__,), _members(value)
        if value.__module__ in sys.stdlib_module_names - {"abc", "types"}:
            return super().reducer_override(value)
        return cloudpickle.cloudpickle._dynamic_class_reduce(value)


def _cached(parameters: dict[str, Any]) -> Any:
    """The function comes later, as it may call itself."""

    def call(*args: object, **kwargs: object) -> object:
        return cached.__wrapped__(*args, **kwargs)

    cached = functools.lru_cache(**parameters)(call)
    return cached


def _wrap(cached: Any, function: FunctionType) -> None:
    functools.update_wrapper(cached, function)


def _place_of_process_state(value: object) -> tuple[ModuleType, str] | None:
    names: list[Any] = ["environ", "stdout", "stderr"]
    if inspect.isroutine(value) and not isinstance(getattr(value, "__self__", os), ModuleType):
        names = [getattr(value, "__name__", "")]
    for module in filter(None, map(sys.modules.get, _HAVE_PROCESS_STATE)):
        for name in names:
            if vars(module).get(name, module) is value is not module:
                return module, name
    return None


def _members(module: ModuleType) -> dict[str, object]:
    return {name: each for name, each in vars(module).items() if not name.startswith("__")}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _globals_of(function: FunctionType) -> dict[str, object]:
    """Return those that it uses, or that its annotations name: a tool's schema is made of them."""
    uses = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")
    names = {each.argval for each in _instructions(function.__code__) if each.opname in uses}
    for annotation in function.__annotations__.values():
        if isinstance(annotation, str):
            names.update(re.findall(r"\w+", annotation))
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


class _CannotSendError(Exception):
    def __init__(self, value: object, cause: Exception) -> None:
        super().__init__(first_line(cause))
        self.kind = type(value).__name__
        self.names: list[str] = []  # from the callable to the value


@dataclass(frozen=True)
class Contents:
    """All that a callable brings along."""

    digest: str  # of its code and its values, but not of its keys
    modules: set[str]  # that it uses, and that other processes import
    sources: list[bytes]  # of the functions that are sent by value
    texts: dict[str, str]  # by variable. Any may name a file that it reads
    secrets: set[str]


def contents_of(name: str, function: Callable[..., object]) -> Contents:
    """Raise ConfigError if it cannot be sent."""
    walk = _Walk()
    try:
        digest = walk.digest(function).hex()
        dumps(function)
    except _CannotSendError as error:
        path = " → ".join([name, *error.names])
        raise _refusal(name, f"{path} holds a {error.kind} ({error})") from None
    except Exception as error:  # an object's own pickling may raise anything
        raise _refusal(name, f"{type(error).__name__}: {first_line(error)}") from error
    return Contents(digest, walk.modules, walk.sources, walk.texts, walk.secrets)


class _Walk:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.sources: list[bytes] = []
        self.texts: dict[str, str] = {}
        self.secrets: set[str] = set()
        self._from_environment = {text for key, text in os.environ.items() if is_key(key, text)}
        self._seen: dict[int, tuple[object, bytes]] = {}

    def digest(self, value: object, name: str = "") -> bytes:
        if isinstance(value, str | PurePath):
            value = self._text(str(value), name)
        if value is None or type(value) in (bool, int, float, str):
            return hashlib.sha256(ascii(value).encode()).digest()
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(b"b" + value).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"  # it is kept, so that its id is not used again
            try:
                digest = hashlib.sha256(b"".join(self._parts(value))).digest()
            except _CannotSendError as error:
                error.names[:0] = [name] if name else []
                raise
            self._seen[id(value)] = value, digest
        return self._seen[id(value)][1]

    def _text(self, text: str, name: str) -> str:
        """A key may be rotated. But `secret = "apple"` is no key: it may be what a game hides."""
        if _LOOKS_RANDOM.fullmatch(text) and (text in self._from_environment or is_key(name, text)):
            self.secrets.add(text)
            return ""
        if "://" in text and (masked := without_keys(text)) != text:
            self.secrets.add(text)
            return str(masked)
        if name.isidentifier() and len(text) < 1000:
            self.texts[name] = text
        return text

    def _each(self, *values: object) -> Iterator[bytes]:
        return map(self.digest, values)

    def _named(self, items: Iterable[tuple[object, object]]) -> list[bytes]:
        """Order does not count, as that of a dict which was made from a set varies."""
        pairs = sorted(((self.digest(key), key, value) for key, value in items), key=_first)
        return [
            digest + self.digest(value, key if isinstance(key, str) else "")
            for digest, key, value in pairs
        ]

    def _parts(self, value: Any) -> Iterable[bytes]:
        kind = type(value)
        if kind in (list, tuple):
            return self._each(kind.__name__, *value)
        if isinstance(value, set | frozenset):
            return [b"set", *sorted(self._each(*value))]
        if kind in (dict, MappingProxyType):
            return [b"dict", *self._named(value.items())]
        if place := _place_of_process_state(value):
            return self._each(*place)
        if isinstance(value, CodeType):
            return self._of_code(value)
        if kind is TypeVar:  # to which cloudpickle gives a random id
            return self._each(repr(value))
        if kind is functools.cached_property:
            return self._each(value.func)
        if isinstance(value, ModuleType | FunctionType | type | _CACHED):
            return self._of_definition(value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return self._each(str(value.dtype), tuple(value.shape), content.tobytes())
        return self._of_object(value)

    def _of_definition(self, value: Any) -> Iterable[bytes]:
        if is_importable(value) or (isinstance(value, type) and value.__module__ == "builtins"):
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
            self.modules.add(module)
            return self._each(module, getattr(value, "__qualname__", None))
        if isinstance(value, ModuleType):
            return self._named(_members(value).items())
        if isinstance(value, type):
            members = [each for each in vars(value).items() if not _BOOKKEEPING.fullmatch(each[0])]
            return [*self._each(value.__name__, value.__bases__), *self._named(members)]
        if isinstance(value, _CACHED):
            return self._each(value.__wrapped__)
        return self._of_function(value)

    def _of_function(self, function: FunctionType) -> Iterable[bytes]:
        with suppress(OSError, TypeError, SyntaxError, TokenError):
            self.sources.append(textwrap.dedent(inspect.getsource(function)).encode())
        code, defaults = function.__code__, function.__defaults__ or ()
        cells: dict[str, object] = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not assigned yet
                cells[name] = cell.cell_contents
        positional = zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
        given = dict(positional) | (function.__kwdefaults__ or {})
        values = (given, cells, _globals_of(function), vars(function), function.__annotations__)
        return self._each(code, function.__doc__, *values)

    def _of_code(self, code: CodeType) -> Iterable[bytes]:
        """Its file, its name and its line numbers are left out."""
        for each in dis.get_instructions(code):
            if each.opname == "IMPORT_NAME":
                self.modules.add(each.argval)
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_names, code.co_varnames, code.co_freevars
        return self._each(code.co_code, code.co_exceptiontable, code.co_consts, counts, names)

    def _of_object(self, value: Any) -> Iterable[bytes]:
        reducer = _Pickler.dispatch_table.get(type(value))
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception as error:  # noqa: BLE001 - an object's own pickling may raise anything
            raise _CannotSendError(value, error) from None
        if isinstance(reduced, str):  # its name in its module
            self.modules.add(module := getattr(value, "__module__", None) or "builtins")
            return self._each(module, reduced)
        make, arguments, state, items, pairs = [*reduced, None, None, None][:5]
        if isinstance(state, dict):
            state = {name: each for name, each in state.items() if name != _HASH_OF_A_CONFIG}
        return [*self._each(make, arguments, state, list(items or ())), *self._named(pairs or ())]


def _first(entry: tuple[bytes, object, object]) -> bytes:
    return entry[0]


def _refusal(name: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{name} cannot be sent to the workers: {cause}. Make such an object when it is first "
        "needed, in a helper under @functools.cache, or move the function to a file of its own "
        "and import it from there."
    )
