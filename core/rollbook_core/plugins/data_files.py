"""Which files a user's code reads or runs, so that its version can follow them.

A version is needed before the first call, so the source is searched for the texts that reach a
call which reads a file. A file that the code also writes is a log or a cache, and does not count.
"""

import ast
import glob
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook_core.plugins import scripts
from rollbook_core.plugins.sources import (
    content_of,
    digest_of,
    is_in_project,
    plugin_files,
    project_files,
)

if TYPE_CHECKING:
    from rollbook_core.plugins.pickling import Contents

_READERS = ("read", "load", "genfromtxt", "fromfile")
_WRITERS = ("write_", "save", "to_csv", "to_json", "to_parquet", "to_pickle", "tofile")
_OWN_PATH = ("read_text", "read_bytes", "write_text", "write_bytes")  # methods of a Path
_SCRIPTS = (".py", ".sh")
_CODE = (".py", ".pyc", ".so")
_MAX_PATH_PARTS = 3  # texts that are joined to make one path


def source_fingerprint(name: str) -> str:
    """Digest the file of `file.py:name` or `module:name`, its imports and data. Nothing is run."""
    if contents := scripts.carried_contents(name):
        imported, data = files_of_carried(contents, {})
        code = contents.digest + digest_of([], imported)
    else:
        named, imported = plugin_files(name)
        data = data_files_of({file: content_of(file) for file in imported}, (), {})
        code = digest_of(named, imported)
    parts = [code, *sorted(digest_of_data(file).hex() for file in data)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def files_of_carried(
    contents: "Contents", options: Mapping[str, object]
) -> tuple[set[Path], set[Path]]:
    """Return the project's modules that a callable sent by value uses, and the data it reads."""
    imported = {file for module in contents.modules for file in plugin_files(f"{module}:")[1]}
    sources = {file: content_of(file) for file in imported}
    sources |= {Path.cwd() / str(place): text for place, text in enumerate(contents.sources)}
    return imported, data_files_of(sources, (), {**contents.texts, **options})


def digest_of_data(file: Path) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def data_files_of(
    sources: Mapping[Path, bytes], opened: Iterable[Path], options: Mapping[str, object]
) -> set[Path]:
    """Return the data files of these sources, which opened `opened` while they were imported."""
    analysis = _PathAnalysis(sources.values(), options)
    folders = {Path.cwd(), *(file.parent for file in sources)}
    folders |= {file.parent.parent for file in sources if len(file.parents) > 1}
    files = _files(analysis.texts(analysis.read), folders)
    if not analysis.written:  # or else any of them could be a cache
        roots = {Path.cwd(), *(file.parent for file in sources)}
        files |= {file for file in map(Path.resolve, opened) if _is_within(file, roots)}
        for pattern, folder in product(analysis.patterns(), roots):
            files |= {file.resolve() for file in folder.glob(pattern)}
    # A script that is named may be run in many ways, such as by `runpy` or in a subprocess.
    scripts = {f for f in _files(analysis.texts(analysis.scripts), folders) if f.suffix in _SCRIPTS}
    written = _files(analysis.texts(analysis.written), folders)
    files = set(filter(_is_data, (files | scripts) - written))
    return files | (project_files(scripts - written, [str(Path.cwd())]) - sources.keys())


class _PathAnalysis:
    """What each name may hold, whatever its scope, and the paths that are read and written."""

    def __init__(self, sources: Iterable[bytes], options: Mapping[str, object]) -> None:
        self.read: list[ast.AST] = []
        self.written: list[ast.AST] = []
        self.scripts: list[ast.AST] = []
        self._values: defaultdict[str, list[ast.AST]] = defaultdict(list)
        self._parameters: dict[str, list[str]] = {}
        for name, value in options.items():
            if isinstance(value, str):
                self._add_value(name, ast.Constant(value))
        nodes: list[ast.AST] = []
        for source in sources:
            with suppress(SyntaxError, ValueError):  # its import will say so, if it is reached
                nodes += ast.walk(ast.parse(source))
        for node in nodes:
            self._note_values(node)
        for node in nodes:
            if isinstance(node, ast.Call):
                self._note_call(node)
            if any(map(_is_script, _operands(node))):
                self.scripts.append(node)

    def texts(self, paths: list[ast.AST]) -> Iterator[set[str]]:
        """Yield the texts from which each of these paths may be made."""
        for path in paths:
            found: set[str] = set()
            seen: set[str] = set()
            waiting = [path]
            while waiting:
                node = waiting.pop()
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    found.add(node.value)
                elif (name := _name_of(node)) and name not in seen:
                    seen.add(name)
                    waiting += self._values.get(name, ())
                if not _reads(node):  # what a file holds is not its path
                    waiting += ast.iter_child_nodes(node)
            yield found

    def patterns(self) -> Iterator[str]:
        """Yield `keys/*.json` for a path that is read as `f"keys/{name}.json"`."""
        for node in (node for path in self.read for node in ast.walk(path)):
            if isinstance(node, ast.JoinedStr):
                parts = (getattr(part, "value", None) for part in node.values)
                text = "".join(glob.escape(p) if isinstance(p, str) else "*" for p in parts)
                if re.fullmatch(r"\w[^*]*/[^/]+", text := re.sub(r"\*+", "*", text)):
                    yield text

    def _note_values(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._add_value(_name_of(target), value)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._add_value(_name_of(target), value)
            case ast.keyword(arg=name, value=value):
                self._add_value(name, value)
            case ast.FunctionDef(name=name, args=args) | ast.AsyncFunctionDef(name=name, args=args):
                self._parameters[name] = [a.arg for a in args.args if a.arg not in ("self", "cls")]
                positional = zip(reversed(args.args), reversed(args.defaults), strict=False)
                keyword_only = zip(args.kwonlyargs, args.kw_defaults, strict=True)
                for each, default in [*positional, *keyword_only]:
                    self._add_value(each.arg, default)

    def _add_value(self, name: str | None, value: ast.AST | None) -> None:
        if name and value:
            self._values[name].append(value)

    def _note_call(self, call: ast.Call) -> None:
        name = _name_of(call.func) or ""
        for parameter, value in zip(self._parameters.get(name, ()), call.args, strict=False):
            self._add_value(parameter, value)
        owner: list[ast.AST] = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        if name == "open":
            # `Path.open` takes its mode first; `open` and `gzip.open` take it second.
            given = [*call.args[:2], *(each.value for each in call.keywords if each.arg == "mode")]
            modes = [each.value for each in given if isinstance(each, ast.Constant)]
            paths = [*owner, *call.args[:1]]
            writes = any(_is_write_mode(str(mode)) for mode in modes)
        elif name.startswith(_READERS + _WRITERS) and name not in (*self._parameters, "loads"):
            paths = owner if name in _OWN_PATH else [*call.args[:1]]
            writes = name.startswith(_WRITERS)
        else:
            return
        if writes:
            self.written += paths
        else:
            self.read += paths


def _is_write_mode(text: str) -> bool:
    return set(text) <= set("rwaxbt+") and not set(text).isdisjoint("wax+")


def _name_of(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _is_script(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and str(node.value).endswith(_SCRIPTS)


def _operands(node: ast.AST) -> list[ast.AST]:
    """Return the parts of what may join a path, or else the node itself."""
    return [*ast.iter_child_nodes(node)] if isinstance(node, ast.Call | ast.BinOp) else [node]


def _reads(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    return (_name_of(node.func) or "").startswith(("open", *_READERS))


def _files(paths: Iterable[set[str]], folders: set[Path]) -> set[Path]:
    """Return the files that each path's texts name, alone or after others that name folders."""
    found: set[Path] = set()
    for texts in paths:
        # After `folder + "/name"` a text only looks absolute.
        texts = {*map(os.path.expanduser, texts), *(text.lstrip("/") for text in texts)} - {""}
        places = {os.fspath(folder) for folder in folders}
        for _ in range(_MAX_PATH_PARTS):
            joined = {os.path.join(*parts) for parts in product(places, texts)}
            found |= {Path(each).resolve() for each in joined if os.path.isfile(each)}
            places = {os.path.realpath(each) for each in joined if os.path.isdir(each)}
    return found


def _is_within(file: Path, folders: set[Path]) -> bool:
    """Hidden folders hold libraries' caches and settings, which differ between machines."""
    return any(
        not any(part.startswith(".") for part in file.relative_to(folder).parts)
        for folder in folders
        if file.is_relative_to(folder)
    )


def _is_data(file: Path) -> bool:
    """Keys in `.env`, and the system's files, are no part of how a reward scores."""
    return (
        os.path.isfile(file)
        and os.access(file, os.R_OK)
        and file.suffix not in _CODE
        and not file.name.startswith(".")
        and file.parts[1] not in ("proc", "sys", "etc", "run")
        and not file.parent.name.endswith((".egg-info", ".dist-info"))
        and is_in_project(file.with_name("__init__.py"))
    )
