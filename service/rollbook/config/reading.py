"""From a YAML file and overrides to plain values, remembering where each came from."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from rollbook.config.variables import Key, Template, map_leaves, read_template, remember_secrets
from rollbook_core.errors import ConfigError, did_you_mean

Origins = dict[Key, str]
Templates = dict[Key, Template]

MAX_BYTES, MAX_VALUES, MAX_DEPTH, MAX_FILES = 256 << 10, 10_000, 16, 8
_CONFIG_DIR = re.compile(r"(?<!\$)\$\{CONFIG_DIR\}")


def bundled_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = (
        package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    )
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(source: str, beside: Path = Path()) -> Path:
    if (path := beside / Path(source).expanduser()).is_file():
        return path
    bundled, name = bundled_configs(), source.removeprefix("configs/").removesuffix(".yaml")
    if name not in bundled:
        raise ConfigError(
            f"{source}: there is no such config file.{did_you_mean(name, bundled)} "
            f"These are bundled, and usable by name: {', '.join(bundled)}."
        )
    return bundled[name]


def read_config(path: Path, overrides: Sequence[str]) -> tuple[dict[str, Any], Origins]:
    values, origins, _ = read_with_templates(path, overrides)
    return values, origins


def read_with_templates(
    path: Path, overrides: Sequence[str]
) -> tuple[dict[str, Any], Origins, Templates]:
    origins: Origins = {}
    values = _read_with_bases(path, origins, MAX_FILES)
    for override in overrides:
        _apply(override, values, origins)
    # An empty section, as when its lines are commented out, is no section.
    present = {key: value for key, value in values.items() if value is not None}
    values, templates = _expand(present, origins)
    remember_secrets(values, templates)
    return values, origins, templates


def _read_with_bases(path: Path, origins: Origins, files_left: int) -> dict[str, Any]:
    if files_left == 0:
        raise ConfigError(f"{path}: `extends` goes in a circle, or through over {MAX_FILES} files.")
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    values, own = _parse(content, str(path))
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: expected sections such as `model:` and `data:`.")
    values = _with_folder(values, str(path.resolve().parent))
    base: dict[str, Any] = {}
    if (name := values.pop("extends", None)) is not None:
        base = _read_with_bases(find_config(str(name), path.parent), origins, files_left - 1)
        # A recipe built on another is a run of its own.
        for key in ("name", "dir") if isinstance(base.get("run"), dict) else ():
            base["run"].pop(key, None)
    origins |= own
    for section, value in values.items():
        both = isinstance(value, dict) and isinstance(base.get(section), dict)
        base[section] = (
            base[section] | value if both else base.get(section) if value is None else value
        )
    return base


def _with_folder(value: Any, folder: str) -> Any:
    """Replace `${CONFIG_DIR}`, so that a recipe finds its files from any directory."""
    if isinstance(value, dict):
        return {name: _with_folder(item, folder) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_folder(item, folder) for item in value]
    return _CONFIG_DIR.sub(lambda _: folder, value) if isinstance(value, str) else value


def _parse(content: bytes | str, source: str) -> tuple[Any, Origins]:
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{source}: a config may be at most {MAX_BYTES >> 10} KiB.")
    try:
        _check_depth(content, source)
        origins: Origins = {}
        for count, (key, line) in enumerate(
            _walk(yaml.compose(content, yaml.SafeLoader), (), source)
        ):
            if count > MAX_VALUES:
                raise ConfigError(f"{source}: a config may hold at most {MAX_VALUES} values.")
            origins[key] = f"{source}, line {line}"
        return yaml.safe_load(content), origins
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{source}{place}: not valid YAML: {error.problem}.{tabs}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{source}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except ValueError as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"{source}: not valid YAML: {error}.") from None


def _check_depth(content: bytes | str, source: str) -> None:
    """Refuse deep nesting from the event stream, before the parser recurses into it."""
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_deep(source)


def _walk(node: yaml.Node | None, key: Key, source: str) -> Iterator[tuple[Key, int]]:
    """Yield every key with its line, following aliases, and refuse a key given twice."""
    if len(key) > MAX_DEPTH:
        raise _too_deep(source)
    children: list[tuple[str | int, yaml.Node, yaml.Node]] = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(name.value), name, value) for name, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(index, value, value) for index, value in enumerate(node.value)]
    seen = set()
    for name, marked, value in children:
        line = marked.start_mark.line + 1
        if name in seen:
            raise ConfigError(f"{source}, line {line}: {dotted((*key, name))} is given twice.")
        seen.add(name)
        yield (*key, name), line
        yield from _walk(value, (*key, name), source)


def _too_deep(source: str) -> ConfigError:
    return ConfigError(f"{source}: a config may nest at most {MAX_DEPTH} levels deep.")


def _apply(override: str, values: dict[str, Any], origins: Origins) -> None:
    name, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
        raise ConfigError("An override is written key=value, as in learner.max_steps=10.")
    key: Key = tuple(int(part) if part.isdecimal() else part for part in name.split("."))
    parent: Any = values
    try:
        for part in key[:-1]:
            child = parent.get(part) if isinstance(parent, dict) else parent[part]
            if isinstance(child, str) and isinstance(parent, list):
                child = {"name": child}
            parent[part] = child if isinstance(child, dict | list) else {}
            parent = parent[part]
        parent[key[-1]] = _override_value(name, text)
    except (IndexError, TypeError):
        raise ConfigError(f"{name}: that list has no such entry. Entries count from 0.") from None
    for known in [known for known in origins if known[: len(key)] == key]:
        del origins[known]
    origins[key] = "command line"


def _override_value(name: str, text: str) -> Any:
    """Read lists and mappings as YAML, but leave text alone: `a: b #c` is a fine prompt."""
    if text.startswith(("[", "{", '"', "'")):
        return _parse(text, f"{name} on the command line")[0]
    words = {"": None, "null": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    if re.fullmatch(r"-?(0|[1-9]\d{0,17})", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d+\.\d+", text) and repr(float(text)) == text else text


def _expand(values: dict[str, Any], origins: Origins) -> tuple[dict[str, Any], Templates]:
    """Replace `${NAME}` from the environment, so that secrets stay out of files."""
    templates: Templates = {}

    def expand(key: Key, value: Any) -> Any:
        if not isinstance(value, str) or "${" not in value:
            return value
        template = read_template(value, f"{origin_of(key, origins, 'config')}: {dotted(key)}")
        if template.variables:
            templates[key] = template
        return template.value

    return map_leaves(values, expand), templates


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def origin_of(key: Key, origins: Origins, default: str) -> str:
    """Return where a key was written: itself, else something in it, else the section around it."""
    inside = (where for known, where in origins.items() if key and known[: len(key)] == key)
    around = (origins[key[:size]] for size in range(len(key), 0, -1) if key[:size] in origins)
    return origins.get(key) or next(inside, None) or next(around, default)
