"""A stub of ms-swift, so that its reward files load where it is not installed.

Such a file takes two base classes, a registry and a logger from the package. It often also defines
other kinds of plug-in, with names that only need to exist.
"""

import logging
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn


class ORM:
    def __init__(self, args: object = None, **_: object) -> None:
        self.args = args


class AsyncORM(ORM):
    pass


class _Unavailable(type):
    """A class that can be subclassed, registered in and named in an annotation, but not used."""

    def __setitem__(cls, key: object, value: object) -> None:
        pass

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        # Reward files often turn any Exception into a score of 0.
        raise SystemExit(f"{cls.__name__} needs the package ms-swift, which is not installed")


_WORKING: dict[str, object] = {
    "ORM": ORM,
    "AsyncORM": AsyncORM,
    "orms": {},
    "get_logger": lambda *_, **__: logging.getLogger("swift"),
}


class _Module(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return _WORKING[name] if name in _WORKING else _Unavailable(name, (), {})


class _Importer(Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.partition(".")[0] != "swift":
            return None
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    sys.meta_path.append(_Importer())
