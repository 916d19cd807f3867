"""Carrying a running script's own functions to other processes.

A worker gets a user's function by importing its file. A script that calls `rollbook.train` with no
main guard cannot be imported without being run again, so its functions are sent by value, with the
globals that they use as those are at the call.
"""

import ast
import logging
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

logger = logging.getLogger(__name__)
_unpickling = threading.Lock()
Functions = dict[str, Callable[..., object]]


@dataclass(frozen=True)
class Script:
    file: Path | None  # a notebook has none
    names: tuple[str, ...]  # as the config spells them
    pickled: bytes
    import_path: tuple[str, ...]

    @cached_property
    def functions(self) -> Functions:
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        functions: Functions = pickle.loads(self.pickled)
        return functions

    def new_functions(self) -> Functions:
        """Return copies with globals and classes of their own."""
        from cloudpickle import cloudpickle

        with _unpickling:
            # It would otherwise fill in the class that it made last time, which is still in use.
            cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
            functions: Functions = pickle.loads(self.pickled)
        return functions

    def __reduce__(self) -> tuple[type["Script"], tuple[object, ...]]:
        return Script, (self.file, self.names, self.pickled, self.import_path)


_current: Script | None = None


def current() -> Script | None:
    return _current


def adopt(script: Script | None) -> None:
    global _current
    _current = script


@contextmanager
def carrying(settings: object) -> Iterator[None]:
    """Make the functions of the running script that these settings name available meanwhile."""
    before = _current
    adopt(_capture(set(_texts(settings))))
    try:
        yield
    finally:
        adopt(before)


def _capture(texts: set[str]) -> Script | None:
    main = sys.modules["__main__"]
    path = Path(getattr(main, "__file__", ""))
    file = path.resolve() if path.suffix == ".py" and path.is_file() else None
    functions: Functions = {}
    for name in sorted(texts):
        source, _, attribute = name.rpartition(":")
        if source and callable(function := getattr(main, attribute, None)):
            is_own = file is not None and _names_file(source, file) and not _is_guarded(file)
            if is_own or source == "__main__":
                functions[name] = function
    if not functions:
        return None

    import cloudpickle

    try:
        pickled = cloudpickle.dumps(functions)
    except Exception as error:  # noqa: BLE001 - an object's own pickling may raise anything
        logger.warning(
            "%s cannot be sent to the workers (%s), so each imports the script as far as its "
            "first call of rollbook.train or rollbook.evaluate.",
            ", ".join(functions),
            error,
        )
        return None
    script = Script(file, tuple(functions), pickled, tuple(filter(None, sys.path)))
    vars(script)["functions"] = functions  # this process needs no copies
    return script


def _names_file(source: str, file: Path) -> bool:
    if source.endswith(".py"):
        return Path(source).expanduser().resolve() == file
    return source in (file.stem, getattr(sys.modules["__main__"].__spec__, "name", None))


def _is_guarded(file: Path) -> bool:
    """Whether the script's running line is under `if __name__ == "__main__"`."""
    newest = sys._current_frames()[threading.main_thread().ident or 0]
    namespace = vars(sys.modules["__main__"])
    lines = [line for frame, line in traceback.walk_stack(newest) if frame.f_globals is namespace]
    return any(
        node.lineno <= line <= (node.end_lineno or node.lineno)
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
        for line in lines
    )


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts(each)
