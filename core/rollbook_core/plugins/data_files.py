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

from rollbook_core.plugins.sources import (
    content_of,
    digest_of,
    is_in_project,
    plugin_files,
    project_files,
)

_READERS = ("read", "load", "genfromtxt", "fromfile")
_WRITERS = ("write_", "save", "to_csv", "to_json", "to_parquet", "to_pickle", "tofile")
_OWN_PATH = ("read_text", "read_bytes", "write_text", "write_bytes")  # methods of a Path
_SCRIPTS = (".py", ".sh")
_CODE = (".py", ".pyc", ".so")


def source_fingerprint(name: str) -> str:
    """Digest the file of `file.py:name` or `module:name`, its imports and data. Nothing is run."""
    named, imported = plugin_files(name)
    data = read_by({file: content_of(file) for file in imported}, (), {})
    parts = [digest_of(named, imported), *sorted(digest_of_data(file).hex() for file in data)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def digest_of_data(file: Path) -> bytes:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def read_by(
    sources: Mapping[Path, bytes], opened: Iterable[Path], options: Mapping[str, object]
) -> set[Path]:
    """Return the data files of these sources, which opened `opened` while they were imported."""
    code = _Code(sources.values(), options)
    folders = {Path.cwd(), *(file.parent for file in sources)}
    folders |= {file.parent.parent for file in sources if len(file.parents) > 1}
    files = _files(code.texts(code.read), folders)
    if not code.written:  # or else any of them could be a cache
        roots = {Path.cwd(), *(file.parent for file in sources)}
        files |= {file for file in map(Path.resolve, opened) if _is_within(file, roots)}
        for pattern, folder in product(code.patterns(), roots):
            files |= {file.resolve() for file in folder.glob(pattern)}
    # A script that is named may be run in many ways, such as by `runpy` or in a subprocess.
    scripts = {f for f in _files(code.texts(code.scripts), folders) if f.suffix in _SCRIPTS}
    written = _files(code.texts(code.written), folders)
    files = set(filter(_is_data, (files | scripts) - written))
    return files | (project_files(scripts - written, [str(Path.cwd())]) - sources.keys())


class _Code:
    """What each name may hold, whatever its scope, and the paths that are read and written."""

    def __init__(self, sources: Iterable[bytes], options: Mapping[str, object]) -> None:
        self.read: list[ast.AST] = []
        self.written: list[ast.AST] = []
        self.scripts: list[ast.AST] = []
        self._values: defaultdict[str, list[ast.AST]] = defaultdict(list)
        self._parameters: dict[str, list[str]] = {}
        for name, value in options.items():
            self._values[name] += [ast.Constant(value)] if isinstance(value, str) else []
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
            found, seen, waiting = set[str](), set[str](), [path]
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
                    self._hold(_name_of(target), value)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._hold(_name_of(target), value)
            case ast.keyword(arg=name, value=value):
                self._hold(name, value)
            case ast.FunctionDef(name=name, args=args) | ast.AsyncFunctionDef(name=name, args=args):
                self._parameters[name] = [a.arg for a in args.args if a.arg not in ("self", "cls")]
                defaults = zip(reversed(args.args), reversed(args.defaults), strict=False)
                for each, default in [
                    *defaults,
                    *zip(args.kwonlyargs, args.kw_defaults, strict=True),
                ]:
                    self._hold(each.arg, default)

    def _hold(self, name: str | None, value: ast.AST | None) -> None:
        if name and value:
            self._values[name].append(value)

    def _note_call(self, call: ast.Call) -> None:
        name = _name_of(call.func) or ""
        for parameter, value in zip(self._parameters.get(name, ()), call.args, strict=False):
            self._hold(parameter, value)
        owner: list[ast.AST] = [call.func.value] if isinstance(call.func, ast.Attribute) else []
        if name == "open":
            # `Path.open` takes its mode first; `open` and `gzip.open` take it second.
            given = [*call.args[:2], *(each.value for each in call.keywords if each.arg == "mode")]
            modes = [each.value for each in given if isinstance(each, ast.Constant)]
            writes = any(set(m) <= set("rwaxbt+") and set(m) & set("wax+") for m in map(str, modes))
            (self.written if writes else self.read).extend([*owner, *call.args[:1]])
        elif name.startswith(_READERS + _WRITERS) and name not in (*self._parameters, "loads"):
            paths = owner if name in _OWN_PATH else call.args[:1]
            (self.written if name.startswith(_WRITERS) else self.read).extend(paths)


def _name_of(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _is_script(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and str(node.value).endswith(_SCRIPTS)


def _operands(node: ast.AST) -> list[ast.AST]:
    """Return the parts of what may join a path, or else the node itself."""
    return [*ast.iter_child_nodes(node)] if isinstance(node, ast.Call | ast.BinOp) else [node]


def _reads(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and (_name_of(node.func) or "").startswith(
        ("open", *_READERS)
    )


def _files(paths: Iterable[set[str]], folders: set[Path]) -> set[Path]:
    """Return the files that each path's texts name, alone or after others that name folders."""
    found: set[Path] = set()
    for texts in paths:
        # After `folder + "/name"` a text only looks absolute.
        texts = {*map(os.path.expanduser, texts), *(text.lstrip("/") for text in texts)} - {""}
        places = {os.fspath(folder) for folder in folders}
        for _ in range(3):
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
