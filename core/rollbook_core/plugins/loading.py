"""Loading a user's function from `file.py:function` or `module:function`."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.plugins import scripts

_importing: ContextVar[str | None] = ContextVar("importing", default=None)
_stopped_at_a_run: set[str] = set()


class _RunStarts(BaseException):
    """Not an Exception, so that a script's own handlers let it pass."""

    def __init__(self, module: ModuleType | None) -> None:
        super().__init__('a script starts a run when imported. Guard it: if __name__ == "__main__"')
        self.module = module


def is_plugin(name: str) -> bool:
    return ":" in name


def load_function(name: str) -> Callable[..., Any]:
    if (script := scripts.current()) and name in script.pickles:
        return script.function(name)
    source, _, attribute = name.rpartition(":")
    module = load_module(name)
    function = getattr(module, attribute, None)
    if not callable(function):
        hint = did_you_mean(attribute, vars(module))
        if stopped_at_a_run(module):
            hint = (
                " Importing it stops where it reaches rollbook.train. Define the function before "
                'that, or put the call under `if __name__ == "__main__":`.'
            )
        raise ConfigError(f"{name}: {source} has no function {attribute!r}.{hint}")
    return function


def load_module(name: str) -> ModuleType:
    """Import the file or module of `file.py:function` or `module:function`."""
    if name.startswith(scripts.BY_VALUE):
        raise ConfigError(
            f"{name}: this function was given in Python, so only that program has it. Do this "
            "from there, or name the function as file.py:function."
        )
    source = name.rpartition(":")[0]
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise ConfigError(f"{name}: there is no file {source} (looked from {Path.cwd()}).")
    try:
        return _import_file(source) if source.endswith(".py") else _import_module(source)
    except Exception as error:  # the user's module may raise anything
        raise ConfigError(
            f"{name}: importing {source} failed with {type(error).__name__}: {error}"
        ) from error


def stopped_at_a_run(module: ModuleType | None) -> bool:
    """Whether this is a script whose import was ended at its first run."""
    return module is not None and module.__name__ in _stopped_at_a_run


def stop_if_importing() -> None:
    """End the import of a user's file here, as it is about to start a run of its own."""
    if (name := _importing.get()) is not None:
        raise _RunStarts(sys.modules.get(name))


def refuse_runs() -> None:
    """Let no import start a run from this thread, whenever it happens."""
    _importing.set("")


def call_by_name(name: str, function: Callable[..., Any], offered: Mapping[str, object]) -> Any:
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
    _make_importable(path.parent)
    _make_importable(Path.cwd())
    if (root := _package_root(path)) is None:
        return _import_privately(path)
    inner = path.parent if path.name == "__init__.py" else path.with_suffix("")
    return _import_module(".".join([_package_name(root), *inner.relative_to(root).parts]))


@cache
def _package_root(file: Path) -> Path | None:
    """Return the outermost folder of the file's package, if it has relative imports."""
    nodes = ast.walk(ast.parse(file.read_bytes(), file))
    level = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    if not 0 < level < len(file.parents):
        return None
    root = file.parents[level - 1]
    while root != root.parent and (root.parent / "__init__.py").is_file():
        root = root.parent
    return root


def _package_name(root: Path) -> str:
    """Prefer the package's own name, so that its absolute imports get the same modules."""
    if (root / "__init__.py").is_file():
        _make_importable(root.parent)
        spec = importlib.util.find_spec(root.name) if root.name.isidentifier() else None
        if spec and spec.origin and Path(spec.origin).resolve().parent == root:
            return root.name
        return _import_privately(root / "__init__.py").__name__
    spec = ModuleSpec(_private_name(root), None, is_package=True)
    spec.submodule_search_locations = [str(root)]
    return sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)).__name__


def _private_name(path: Path) -> str:
    """A name under which a user's `json.py` or two `reward.py` shadow nothing."""
    return f"_rollbook_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _import_privately(path: Path) -> ModuleType:
    name = _private_name(path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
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
        _stopped_at_a_run.add(name)
    finally:
        _importing.reset(token)


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
