"""Loading a user's function from `file.py:function` or `module:function`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rollbook_core.errors import ConfigError, did_you_mean


def is_plugin(name: str) -> bool:
    return ":" in name


def load_function(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise ConfigError(f"{name}: there is no file {source} (looked from {Path.cwd()}).")
    try:
        module = _import_file(source) if source.endswith(".py") else _import_module(source)
    except Exception as error:  # the user's module may raise anything
        raise ConfigError(
            f"{name}: importing {source} failed with {type(error).__name__}: {error}"
        ) from error
    function = getattr(module, attribute, None)
    if not callable(function):
        hint = did_you_mean(attribute, vars(module))
        raise ConfigError(f"{name}: {source} has no function {attribute!r}.{hint}")
    return function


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
    return importlib.import_module(name)


def _import_file(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    # A private name, so that a user's `json.py` or two `reward.py` shadow nothing.
    name = f"_rollbook_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        _make_importable(path.parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
