"""A rollout's own copies of the user's modules, so that their variables are its own.

A module is copied by running it again. What it imports from the user's project is copied too,
through an `__import__` and an `importlib` of the copy's own. Installed libraries are shared.
"""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from rollbook_core.plugins import scripts
from rollbook_core.plugins.loading import load_module, up_to_a_run
from rollbook_core.plugins.sources import is_in_project

_ROLLBOOK_PACKAGES = {
    "rollbook",
    "rollbook_core",
    "rollbook_storage",
    "rollbook_sampler",
    "rollbook_rewarder",
    "rollbook_learner",
    "rollbook_glimpse",
}


class ModuleCopies:
    def __init__(self) -> None:
        self._copies: dict[str, ModuleType] = {}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            __getattr__=partial(getattr, importlib),
            __spec__=importlib.__spec__,
            import_module=self._import_module,
        )
        self._from_script: dict[str, Callable[..., object]] = {}

    def function(self, name: str) -> Callable[..., object]:
        """Return a copy of `file.py:function` or `module:function`, which has been loaded."""
        if (script := scripts.current()) and name in script.pickles:
            self._from_script = self._from_script or script.new_functions(name)
            return self._from_script[name]
        module, attribute = load_module(name), name.rpartition(":")[2]
        function: Callable[..., object] = getattr(self._copy_of_named(module), attribute)
        return function

    def _copy_of_named(self, module: ModuleType) -> ModuleType:
        """A package may import its own modules, and so has to be copied first."""
        if _is_copied(module.__name__):
            return self._copy_with_parents(module.__name__)
        return self._copy(module)

    def _copy(self, module: ModuleType) -> ModuleType:
        if (copy := self._copies.get(module.__name__)) is not None:
            return copy
        code = _code_of(module)
        if code is None and not hasattr(module, "__path__"):
            return module
        copy = self._copies[module.__name__] = ModuleType(module.__name__)
        for key in ("__file__", "__path__", "__package__", "__spec__", "__loader__"):
            if hasattr(module, key):
                setattr(copy, key, getattr(module, key))
        vars(copy)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        try:
            with up_to_a_run(module.__name__):
                exec(code or "", vars(copy))  # a folder without `__init__.py` has no code
        except BaseException:
            del self._copies[module.__name__]
            raise
        return copy

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        shared = builtins.__import__(name, globals, locals, fromlist or (), level)
        package = str((globals or {}).get("__package__") or "")
        name = importlib.util.resolve_name("." * level + name, package)
        top = name.partition(".")[0]
        if not _is_copied(name):
            return self._importlib if shared is importlib else shared
        copy = self._copy_with_parents(name)
        for item in fromlist or ():
            if f"{name}.{item}" in sys.modules and not hasattr(copy, item):
                self._copy_with_parents(f"{name}.{item}")
        return copy if fromlist else self._copy_with_parents(top)

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        shared = importlib.import_module(name, package)
        name = importlib.util.resolve_name(name, package)
        return self._copy_with_parents(name) if _is_copied(name) else shared

    def _copy_with_parents(self, name: str) -> ModuleType:
        package, _, last = name.rpartition(".")
        parent = self._copy_with_parents(package) if package else None
        copy = self._copy(sys.modules[name])
        if parent is not None:
            vars(parent).setdefault(last, copy)
        return copy


@cache  # so that editing the file does not change the tool in the middle of a run
def _code_of(module: ModuleType) -> CodeType | None:
    loader = getattr(module, "__loader__", None)
    return loader.get_code(loader.name) if isinstance(loader, SourceFileLoader) else None


def _is_copied(name: str) -> bool:
    top = name.partition(".")[0]
    return top not in _ROLLBOOK_PACKAGES and _is_users(sys.modules[top])


@cache
def _is_users(top: ModuleType) -> bool:
    """Whether a top-level module or package is neither installed, Python's nor Rollbook's."""
    folder = next(iter(vars(top).get("__path__", ())), None)
    file = Path(folder, "__init__.py") if folder else vars(top).get("__file__")
    return top.__name__ != "__main__" and bool(file and is_in_project(Path(file).resolve()))
