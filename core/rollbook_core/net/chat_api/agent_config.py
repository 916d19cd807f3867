"""The agents of an agent config file. Errors quote no values, as the file holds keys."""

import os
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from rollbook_core.errors import ConfigError
from rollbook_core.net.chat_api.settings import ChatSettings
from rollbook_core.parsing import DuplicateYamlKeyError, YamlError, load_yaml
from rollbook_core.redaction import remember_keys, remember_variable

Settings = TypeVar("Settings", bound=ChatSettings)


def read_agent(path: str | Path, name: str, where: str) -> dict[str, Any]:
    """Return the section `name` as it is written. Errors begin with `where`."""
    try:
        content = load_yaml(Path(path).expanduser().read_bytes()).value
    except OSError as error:
        raise ConfigError(f"{where}: {error.strerror}.") from None
    except YamlError as error:
        line = f" at line {error.line}" if error.line else ""
        if isinstance(error, DuplicateYamlKeyError):
            raise ConfigError(f"{where} repeats a key{line}. Keep one.") from None
        raise ConfigError(f"{where} is not valid YAML{line}.") from None
    agent = content.get(name) if isinstance(content, dict) else None
    if not isinstance(agent, dict):
        raise ConfigError(f"{where} has no `{name}` section.")
    return agent


def agent_settings(kind: type[Settings], agent: dict[str, Any], name: str, where: str) -> Settings:
    """Validate a section, after replacing each `${VARIABLE}` in it."""
    remember_keys(values := _expand(agent, where))
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        # Without a space after the colon, YAML reads `api_key:secret` as one key.
        key = ".".join(str(part).partition(":")[0] for part in [name, *first["loc"]])
        why = first["msg"].removeprefix("Value error, ").removesuffix(".")
        raise ConfigError(f"{where}: {key}: {why}.") from None


def _expand(value: object, where: str) -> object:
    def look_up(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise ConfigError(f"{where} uses ${{{found[1]}}}, which is not set.")
        remember_variable(found[1], os.environ[found[1]])
        return os.environ[found[1]]

    if isinstance(value, dict):
        return {key: _expand(each, where) for key, each in value.items()}
    if isinstance(value, list):
        return [_expand(each, where) for each in value]
    return re.sub(r"\$\{(\w+)\}", look_up, value) if isinstance(value, str) else value
