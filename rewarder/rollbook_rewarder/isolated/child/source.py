"""Loading a user's file inside a reward process, and knowing which code that was.

A function's version must change with anything that could change its scores. An audit hook records
each file that is run or read while the user's file is imported. `rollbook_core.plugins` adds those
that the source shows it may import or read later, and all of them are digested. The hook then stays
on: if a call uses one of those files after it was edited, its score is withheld.

A process serves the functions of one file only. So what it imports, and hence the version, does not
depend on the other rewards, and two projects may each have a `utils.py`.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rollbook_core.errors import ConfigError
from rollbook_core.plugins import loading, scripts
from rollbook_core.plugins.data_files import data_files_of, digest_of_data, files_of_carried
from rollbook_core.plugins.sources import content_of, digest_of, project_files
from rollbook_rewarder.isolated.child import swift_stub
from rollbook_rewarder.isolated.child.main import LOADED_VARIABLE


class UserSource:
    def __init__(self, name: str) -> None:
        source = name.rpartition(":")[0]
        script = scripts.current()
        self._script = script if script and name in script.pickles else None
        self._is_loading = True
        self._executed: list[Path] = []  # while it was loaded
        self._contents: dict[Path, bytes] = {}
        self._opened: set[Path] = set()  # while it was loaded
        self._data: dict[Path, tuple[int, bytes]] = {}  # each one's time of change, and digest
        self.has_changed = False
        self.module: ModuleType | None = None
        self._file = Path(source).expanduser().resolve() if source.endswith(".py") else None
        _order_import_path(self._file)
        loading.refuse_runs()
        sys.addaudithook(self._audit)
        if self._script:
            self._file = None if name in self._script.contents else self._script.file
            self._script.function(name)
            for function in self._script.loaded.values():
                _name_in_main(function)
        else:
            self.module = import_plugin(name)
            os.environ[LOADED_VARIABLE] = name
            if file := getattr(self.module, "__file__", None):
                self._file = Path(file).resolve()
        if self._script or loading.stopped_at_a_run(self.module):
            self._opened.clear()  # a script is loaded in two ways, which must give one version
        self._is_loading = False
        if self._file:
            self._executed.append(self._file)
        files = project_files(self._executed, sys.path)
        self._contents = {file: content_of(file) for file in files}

    def find(self, name: str) -> tuple[Callable[..., object], bool]:
        """Return the function or class, and whether it is registered in ms-swift's `orms`."""
        attribute = name.rpartition(":")[2]
        orms = getattr(self.module, "orms", None)
        registered = orms if isinstance(orms, dict) else {}
        if attribute in registered and not callable(getattr(self.module, attribute, None)):
            return registered[attribute], True
        found = loading.load_function(name)
        return found, any(found is each for each in registered.values())

    def digest(
        self, name: str, function: Callable[..., object], options: Mapping[str, object]
    ) -> str:
        """Cover the code, and the data files that it reads."""
        if contents := scripts.carried_contents(name):
            modules, data = files_of_carried(contents, options)
            self._contents |= {file: content_of(file) for file in modules}
            return contents.digest + digest_of([], modules) + self._digest_of_data(data)
        code = self._digest_of_code(function)
        return code + self._digest_of_data(data_files_of(self._contents, self._opened, options))

    def _digest_of_data(self, data: set[Path]) -> str:
        for file in data - self._data.keys():
            self._data[file] = file.stat().st_mtime_ns, digest_of_data(file)
        return "".join(sorted(self._data[file][1].hex() for file in data))

    def _digest_of_code(self, function: Callable[..., object]) -> str:
        """Cover the named file, the one that defines the function, and the project's imports."""
        while isinstance(function, functools.partial):
            function = function.func
        module = getattr(inspect.unwrap(function), "__module__", None) or ""
        home = getattr(sys.modules.get(module), "__file__", None)
        files = filter(None, [self._file, self._file if module == "__main__" else home])
        return digest_of([Path(file).resolve() for file in files], self._contents)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """See each file that is run, by whatever means it is imported, and each that is read."""
        if event == "open" and isinstance(arguments[0], str | Path):
            self._on_open(Path(arguments[0]), arguments[2])
        elif event == "exec":
            self._on_exec(getattr(arguments[0], "co_filename", ""))

    def _on_exec(self, name: str) -> None:
        if not name.endswith(".py"):
            return
        if self._is_loading:
            self._executed.append(Path(name).absolute())
            return
        file = Path(name).resolve()  # imported in a function's body
        content = self._contents.get(file)
        if content is not None and (not file.is_file() or content_of(file) != content):
            self.has_changed = True

    def _on_open(self, file: Path, flags: int) -> None:
        if self._is_loading:
            if flags & os.O_ACCMODE == os.O_RDONLY:
                self._opened.add(file.absolute())
        elif self._data and (file := Path(os.path.realpath(file))) in self._data:
            known_mtime, digest = self._data[file]
            mtime = file.stat().st_mtime_ns if file.is_file() else 0
            if mtime != known_mtime:
                self._data[file] = mtime, digest  # first, as reading it comes back here
                if not mtime or digest_of_data(file) != digest:
                    self.has_changed = True


def _name_in_main(function: Callable[..., object]) -> None:
    """`multiprocessing` sends a script's function to a forked process as `__main__.name`."""
    for name, value in getattr(function, "__globals__", {}).items():
        if getattr(value, "__module__", None) == "__main__":
            vars(sys.modules["__main__"]).setdefault(name, value)


def _order_import_path(file: Path | None) -> None:
    """Ray puts the working directory first, but a name must mean the same file everywhere."""
    own = [str(file.parent), str(Path.cwd())] if file else [str(Path.cwd())]
    sys.path[:] = [entry for entry in sys.path if entry not in own] + own


def import_plugin(name: str) -> ModuleType:
    try:
        return loading.load_module(name)
    except ConfigError as error:
        cause = error.__cause__
        if not isinstance(cause, ModuleNotFoundError) or cause.name != "swift":
            raise
    swift_stub.install()
    return loading.load_module(name)
