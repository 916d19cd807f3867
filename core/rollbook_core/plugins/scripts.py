"""Carrying the callables of a running script or notebook to other processes.

A config names functions, and a worker gets each by importing its file. That does not work for a
closure or for a notebook's function, and importing a script with no main guard would run it again.
Such callables get a name here if they have none, and travel by value in a `Script`, with the
variables that they use as those are at the call.
"""

import ast
import functools
import logging
import pickle
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook_core.redaction import remember_secret

if TYPE_CHECKING:
    from rollbook_core.plugins.pickling import Contents

BY_VALUE = "python:"  # begins the name of a callable that no process can import
logger = logging.getLogger(__name__)
_unpickling = threading.Lock()
Functions = dict[str, Callable[..., object]]


@dataclass(frozen=True)
class Script:
    file: Path | None  # a notebook has none
    # By name, as the config spells it. Those of one section share a pickle, and so their
    # variables, but a rollout that copies its tools does not copy what the rewards hold.
    pickles: Mapping[str, bytes] = field(repr=False)
    import_path: tuple[str, ...]
    # Of those whose version does not come from the file.
    contents: Mapping[str, "Contents"] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def loaded(self) -> Functions:
        return {}

    def function(self, name: str) -> Callable[..., object]:
        if name not in self.loaded:
            self.loaded.update(pickle.loads(self.pickles[name]))
        return self.loaded[name]

    def new_functions(self, name: str) -> Functions:
        """Return copies of those in this one's section, with globals and classes of their own."""
        from cloudpickle import cloudpickle

        with _unpickling:
            # It would otherwise fill in the class that it made last time, which is still in use.
            cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
            functions: Functions = pickle.loads(self.pickles[name])
        return functions

    def __reduce__(self) -> tuple[type["Script"], tuple[object, ...]]:
        return Script, tuple(getattr(self, each.name) for each in fields(self))


_current: Script | None = None


def current() -> Script | None:
    return _current


def carried_contents(name: str) -> "Contents | None":
    return _current.contents.get(name) if _current else None


def adopt(script: Script | None) -> None:
    global _current
    _current = script
    if script:
        sys.path += [entry for entry in script.import_path if entry not in sys.path]
        for contents in script.contents.values():
            for secret in contents.secrets:
                remember_secret(secret)


def short_name(function: Callable[..., object]) -> str:
    """Return what people would call it: `lambda` for a lambda, and an object by its class."""
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return re.sub(r"[^\w.-]", "", getattr(function, "__name__", type(function).__name__))


def add_named(given: Functions, function: Callable[..., object], name: str | None = None) -> str:
    """Add a callable under the name by which a config is to know it, and return that."""
    from rollbook_core.plugins.pickling import is_importable

    wanted = name or short_name(function)
    if wanted == getattr(function, "__qualname__", None) and is_importable(function):
        full = f"{function.__module__}:{wanted}"
    else:
        full, number = BY_VALUE + wanted, 1
        while given.get(full, function) is not function:
            number += 1
            full = f"{BY_VALUE}{wanted}_{number}"
    given[full] = function
    return full


@contextmanager
def carrying(settings: Mapping[str, object], given: Functions | None = None) -> Iterator[None]:
    """Make the callables that these settings name available meanwhile, to workers too."""
    before = _current
    adopt(_capture([set(_texts(each)) for each in settings.values()], given or {}))
    try:
        yield
    finally:
        adopt(before)


def _capture(sections: list[set[str]], given: Functions) -> Script | None:
    main = sys.modules["__main__"]
    path = Path(getattr(main, "__file__", ""))
    file = path.resolve() if path.suffix == ".py" and path.is_file() else None
    used = {text for texts in sections for text in texts}
    named: Functions = {}
    for name in sorted(used):
        source, _, attribute = name.rpartition(":")
        if source and callable(function := getattr(main, attribute, None)):
            is_own = file is not None and _names_file(source, file) and not _is_guarded(file)
            if is_own or source == "__main__":
                named[name] = function
    if not named and not given:
        return None

    from rollbook_core.plugins import pickling

    unfiled = {name: f for name, f in given.items() if name in used and name.startswith(BY_VALUE)}
    if file is None:
        unfiled |= named
    contents = {name: pickling.contents_of(short_name(f), f) for name, f in unfiled.items()}
    try:
        pickling.dumps(named)
    except Exception as error:  # noqa: BLE001 - an object's own pickling may raise anything
        logger.warning(
            "%s cannot be sent to the workers (%s), so each imports the script as far as its "
            "first call of rollbook.train or rollbook.evaluate.",
            ", ".join(named),
            error,
        )
        named = {}
    functions = named | unfiled
    pickles: dict[str, bytes] = {}
    for names in sections:
        together = {name: each for name, each in functions.items() if name in names}
        pickles |= dict.fromkeys(together, pickling.dumps(together))
    script = Script(file, pickles, tuple(filter(None, sys.path)), contents)
    script.loaded.update(functions)  # this process needs no copies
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
