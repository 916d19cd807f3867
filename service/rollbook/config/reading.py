"""From a YAML file and overrides to plain values, remembering where each came from."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rollbook.config.variables import Template, map_leaves, read_template, remember_secrets
from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.parsing import Key, YamlError, dotted, load_yaml
from rollbook_core.redaction import MASK, hide, without_keys
from rollbook_storage.settings import redact

Origins = dict[Key, str]
Templates = dict[Key, Template]
Override = str | tuple[str, object]  # `key=value`, or a dotted key with its value

IN_A_MAPPING = "config"  # stands where an error would name the file
MAX_BYTES = 256 << 10
MAX_VALUES = 10_000
MAX_DEPTH = 16
MAX_FILES = 8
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
    source: Path | Mapping[str, Any], overrides: Sequence[Override]
) -> tuple[dict[str, Any], Origins, Templates]:
    origins: Origins = {}
    if isinstance(source, Path):
        values = _read_with_bases(source, origins, MAX_FILES)
    else:
        own: Origins = {(section,): IN_A_MAPPING for section in source}
        values = _with_bases(
            _with_folder(dict(source), os.getcwd()), own, Path(), origins, MAX_FILES
        )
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
    return _with_bases(values, own, path.parent, origins, files_left)


def _with_bases(
    values: dict[str, Any], own: Origins, folder: Path, origins: Origins, files_left: int
) -> dict[str, Any]:
    base: dict[str, Any] = {}
    if (name := values.pop("extends", None)) is not None:
        base = _read_with_bases(find_config(str(name), folder), origins, files_left - 1)
        # A recipe built on another is a run of its own.
        if isinstance(base.get("run"), dict):
            base["run"].pop("name", None)
            base["run"].pop("dir", None)
    origins |= own
    for section, value in values.items():
        if isinstance(value, dict) and isinstance(base.get(section), dict):
            base[section] = base[section] | value
        elif value is not None or section not in base:
            base[section] = value
    return base


def _with_folder(values: dict[str, Any], folder: str) -> dict[str, Any]:
    """Replace `${CONFIG_DIR}`, so that a recipe finds its files from any directory."""

    def replace(_: Key, leaf: object) -> object:
        return _CONFIG_DIR.sub(lambda _: folder, leaf) if isinstance(leaf, str) else leaf

    replaced: dict[str, Any] = map_leaves(values, replace)
    return replaced


def _parse(content: bytes | str, source: str) -> tuple[object, Origins]:
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{source}: a config may be at most {MAX_BYTES >> 10} KiB.")
    try:
        values, lines = load_yaml(content, max_depth=MAX_DEPTH, max_values=MAX_VALUES)
    except YamlError as error:
        raise ConfigError(error.at(source)) from None
    return values, {key: f"{source}, line {line}" for key, line in lines.items()}


def _apply(override: Override, values: dict[str, Any], origins: Origins) -> None:
    is_text = isinstance(override, str)
    name, *given = override.split("=", 1) if isinstance(override, str) else override
    if not given or not isinstance(name, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
        raise ConfigError("An override is written key=value, as in learner.max_steps=10.")
    value = _override_value(name, str(given[0])) if is_text else given[0]
    key: Key = tuple(int(part) if part.isdecimal() else part for part in name.split("."))
    parent: Any = values
    try:
        for part in key[:-1]:
            child = parent.get(part) if isinstance(parent, dict) else parent[part]
            if isinstance(child, str) and isinstance(parent, list):
                child = {"name": child}
            parent[part] = child if isinstance(child, dict | list) else {}
            parent = parent[part]
        parent[key[-1]] = value
    except (IndexError, TypeError):
        raise ConfigError(f"{name}: that list has no such entry. Entries count from 0.") from None
    for known in [known for known in origins if known[: len(key)] == key]:
        del origins[known]
    origins[key] = "command line" if is_text else "arguments"


def without_secrets(override: str) -> str:
    """Return an override as it may be stored. If its value holds a key, all of that is masked."""
    name, _, text = override.partition("=")
    value = _override_value(name, text)
    masked = without_keys({name.rpartition(".")[2]: value})
    is_safe = [*masked.values()] == [value] and hide(text) == text == redact(text)
    return override if is_safe else f"{name}={MASK}"


def _override_value(name: str, text: str) -> object:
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

    def expand(key: Key, value: object) -> object:
        if not isinstance(value, str) or "${" not in value:
            return value
        template = read_template(value, f"{origin_of(key, origins, 'config')}: {dotted(key)}")
        if template.variables:
            templates[key] = template
        return template.value

    return map_leaves(values, expand), templates


def origin_of(key: Key, origins: Origins, default: str) -> str:
    """Return where a key was written: itself, else something in it, else the section around it."""
    inside = (where for known, where in origins.items() if key and known[: len(key)] == key)
    around = (origins[key[:size]] for size in range(len(key), 0, -1) if key[:size] in origins)
    return origins.get(key) or next(inside, None) or next(around, default)
