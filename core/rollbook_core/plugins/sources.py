"""Which of the user's files a function depends on, and a digest of them.

Imports are read from the source, so those inside a function's body count before they have run. The
user's project is whatever is neither the standard library, an installed package nor Rollbook.
"""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from rollbook_core.plugins import scripts

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_PACKAGES = ("core", "storage", "sampler", "rewarder", "learner", "glimpse")
_OURS = {f"rollbook_{each}" for each in _PACKAGES}
_NOT_FOLLOWED = {*sys.stdlib_module_names, *_OURS, "rollbook", "__main__"}
_OUR_FOLDER = Path(__file__).resolve().parents[1]


def plugin_files(name: str) -> tuple[list[Path], set[Path]]:
    """Return the files of `file.py:name` or `module:name`, and those of the project they import."""
    source = name.rpartition(":")[0]
    if source.endswith(".py"):
        files = [Path(source).expanduser().resolve()]
    elif source == "__main__" and (script := scripts.current()) and script.file:
        files = [script.file]
    else:
        files = [file for file, _ in _find(source, [*sys.path, str(Path.cwd())]) if file]
    files = [file for file in files if file.is_file()]
    search = [*(str(file.parent) for file in files[-1:]), str(Path.cwd()), *sys.path]
    return files, project_files(files, search)


def digest_of(named: Sequence[Path], imported: Iterable[Path]) -> str:
    """Digest files so that neither their folder nor their line endings matter."""
    digest = hashlib.sha256(b"".join(map(content_of, named)))
    others = ((file.name, content_of(file)) for file in set(imported) - set(named))
    for name, content in sorted(others):
        if content.strip():  # an empty __init__.py only marks a package
            digest.update(name.encode(errors="replace") + hashlib.sha256(content).digest())
    return digest.hexdigest()


def content_of(file: Path) -> bytes:
    return file.read_bytes().replace(b"\r\n", b"\n")


def is_in_project(file: Path) -> bool:
    if not {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        return False
    is_ours = file.is_relative_to(_OUR_FOLDER) or any(
        file.is_relative_to(Path(folder).resolve())
        for package in (*_OURS, "rollbook")
        for folder in getattr(sys.modules.get(package), "__path__", ())
    )
    return file.suffix == ".py" and not is_ours and not file.is_relative_to(_STANDARD_LIBRARY)


def project_files(files: Iterable[Path], search: Sequence[str]) -> set[Path]:
    """Return the project's files among these, and all that they import, however indirectly."""
    found: set[Path] = set()
    waiting = list(files)
    while waiting:
        file = waiting.pop().resolve()
        if file not in found and is_in_project(file) and file.is_file():
            found.add(file)
            waiting += _imported_by(file, [*search, str(file.parent)])
    return found


def _imported_by(file: Path, search: Sequence[str]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # its import will say so, if it is ever reached
        return
    search = [*search, *_folders_added(tree, file)]
    for name in (name for node in ast.walk(tree) for name in _names_imported(node)):
        level = len(name) - len(name.lstrip("."))
        if level > len(file.parents):
            continue
        folders = search
        if level:
            folders = [str(file.parents[level - 1])]
            yield Path(folders[0], "__init__.py")
        module = name[level:].removesuffix("*").removesuffix(".")
        steps = _find(module, folders, is_relative=bool(level)) if module else [(None, folders)]
        yield from (each for each, _ in steps if each)
        if name.endswith("*") and len(steps) == len(module.split(".")):
            for folder in map(Path, steps[-1][1]):
                if is_in_project(folder.resolve() / "__init__.py"):
                    yield from folder.glob("*.py")


def _folders_added(tree: ast.AST, file: Path) -> Iterator[str]:
    """Yield the folders that the file puts on `sys.path`, perhaps not until it is called."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                func=ast.Attribute(value=ast.Attribute(attr="path"), attr="insert" | "append"),
                args=[*_, added],
            ):
                parts = [each for each in ast.walk(added) if isinstance(each, ast.Constant)]
                parts.sort(key=lambda each: (each.lineno, each.col_offset))
                texts = [each.value for each in parts if isinstance(each.value, str)]
                if texts:
                    for base in (Path.cwd(), *file.parents[:2]):
                        yield str(base.joinpath(*texts))


def _names_imported(node: ast.AST) -> list[str]:
    """Return dotted names. One that ends in `.*` stands for any module of a package."""
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            return ["." * level + ".".join(filter(None, [module, each.name])) for each in aliases]
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[first, *_],
        ):
            match first:
                case ast.Constant(value=str(name)):
                    return [name]
                case (
                    ast.JoinedStr(values=[ast.Constant(value=str(start)), *_])
                    | ast.BinOp(left=ast.Constant(value=str(start)))
                ) if "." in start:
                    return [start.rpartition(".")[0] + ".*"]
    return []


def _find(
    module: str, folders: Sequence[str], *, is_relative: bool = False
) -> list[tuple[Path | None, Sequence[str]]]:
    """Return the file and the folders of each part of a dotted name, as far as they exist."""
    parts = module.split(".")
    if not is_relative and parts[0] in _NOT_FOLLOWED:
        return []
    steps: list[tuple[Path | None, Sequence[str]]] = []
    for part in parts:
        spec: ModuleSpec | None = PathFinder.find_spec(part, folders) if part else None
        if spec is None and not steps and not is_relative:
            with suppress(ImportError, ValueError):  # an editable install has its own finder
                spec = importlib.util.find_spec(part)
        if spec is None:
            break
        folders = list(spec.submodule_search_locations or ())
        steps.append((Path(spec.origin).resolve() if spec.origin else None, folders))
    return steps
