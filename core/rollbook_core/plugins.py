"""Loading a user's function from `file.py:function` or `module:function`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from rollbook_core import scripts
from rollbook_core.errors import ConfigError, did_you_mean

_importing: ContextVar[str | None] = ContextVar("importing", default=None)
_cut_short: set[str] = set()


class _RunStarts(BaseException):
    """Not an Exception, so that a script's own handlers let it pass."""

    def __init__(self, module: ModuleType | None) -> None:
        super().__init__('a script starts a run when imported. Guard it: if __name__ == "__main__"')
        self.module = module


def is_plugin(name: str) -> bool:
    return ":" in name


def load_function(name: str) -> Callable[..., Any]:
    if (script := scripts.current()) and name in script.names:
        return script.functions[name]
    source, _, attribute = name.rpartition(":")
    module = load_module(name)
    function = getattr(module, attribute, None)
    if not callable(function):
        hint = did_you_mean(attribute, vars(module))
        if module.__name__ in _cut_short:
            hint = (
                " Importing it stops where it reaches rollbook.train. Define the function before "
                'that, or put the call under `if __name__ == "__main__":`.'
            )
        raise ConfigError(f"{name}: {source} has no function {attribute!r}.{hint}")
    return function


def load_module(name: str) -> ModuleType:
    """Import the file or module of `file.py:function` or `module:function`."""
    source = name.rpartition(":")[0]
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise ConfigError(f"{name}: there is no file {source} (looked from {Path.cwd()}).")
    try:
        return _import_file(source) if source.endswith(".py") else _import_module(source)
    except Exception as error:  # the user's module may raise anything
        raise ConfigError(
            f"{name}: importing {source} failed with {type(error).__name__}: {error}"
        ) from error


def stop_if_importing() -> None:
    """End the import of a user's file here, as it is about to start a run of its own."""
    if (name := _importing.get()) is not None:
        raise _RunStarts(sys.modules.get(name))


def refuse_runs() -> None:
    """Let no import start a run from this thread, whenever it happens."""
    _importing.set("")


def call_by_name(name: str, function: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """Call a function with those of the offered arguments that it asks for."""
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return function(**offered)
    required = [p.name for p in parameters if p.default is p.empty and p.name not in offered]
    if required:
        raise ConfigError(f"{name} asks for {required[0]!r}, but there are {', '.join(offered)}.")
    return function(**{p.name: offered[p.name] for p in parameters if p.name in offered})


def _import_module(name: str) -> ModuleType:
    _make_importable(Path.cwd())
    with up_to_a_run(name):
        importlib.import_module(name)
    return sys.modules[name]


def _import_file(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    # A private name, so that a user's `json.py` or two `reward.py` shadow nothing.
    name = f"_rollbook_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        _make_importable(path.parent)
        _make_importable(Path.cwd())
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with up_to_a_run(name):
                spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def up_to_a_run(name: str) -> Iterator[None]:
    """Keep what a script with no main guard has defined by the time it calls `rollbook.train`."""
    token = _importing.set(name)
    try:
        yield
    except _RunStarts as stop:
        if stop.module is None:
            raise RuntimeError(str(stop)) from None
        sys.modules[name] = stop.module
        _cut_short.add(name)
    finally:
        _importing.reset(token)


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
