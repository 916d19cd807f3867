"""`${NAME}` in a config: read from the environment, and stored as it was written.

Stored text ends in a digest of its value, as in `${THRESHOLD} #1f0c9a2e`, so that another value
is noticed. Keys are masked first, so that another key is not.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from pydantic import SecretStr

from rollbook_core.errors import ConfigError
from rollbook_core.parsing import Key, dotted
from rollbook_core.redaction import MASK, is_key, remember_keys, remember_variable, without_keys

_VARIABLE = re.compile(r"\$(\$?)\{([A-Z_][A-Z0-9_]*)\}")
_WITH_DIGEST = re.compile(r"(.*\$\{.*) #[0-9a-f]{8}", re.DOTALL)
# Other commands find the run's files and rewards by these, with no config and no variables.
_NAMES = re.compile(
    r"run\.(name|dir)|model\.name|store\.blob_url|objective\.loss|rewards\.\d+\.(name|label|version)"
)
_PROMPT = ("data", "system_prompt")  # the model reads it whole, so a key in it is part of the task


@dataclass(frozen=True)
class Template:
    """Text that names variables, with the values that they had."""

    written: str
    variables: Mapping[str, str] = field(repr=False)

    @property
    def value(self) -> str:
        return _VARIABLE.sub(lambda m: m[0][1:] if m[1] else self.variables[m[2]], self.written)

    def without_keys(self) -> str:
        def masked(found: re.Match[str]) -> str:
            return MASK if not found[1] and is_key(found[2], self.variables[found[2]]) else found[0]

        text: str = without_keys(_VARIABLE.sub(masked, self.written))
        return text


def read_template(text: str, where: str) -> Template:
    names = [name for escaped, name in _VARIABLE.findall(text) if not escaped]
    if unset := [name for name in names if name not in os.environ]:
        raise ConfigError(
            f"{where} needs the environment variable {unset[0]}, which is not set. "
            f"For that text, write $${{{unset[0]}}}."
        )
    return Template(text, {name: os.environ[name] for name in names})


def remember_secrets(settings: object, templates: Mapping[Key, Template]) -> None:
    """Have this process hide a config's keys and variables in its errors, logs and tool results."""
    for key, template in templates.items():
        for name, value in template.variables.items():
            if is_key(name, value) or not _is_name(key):
                remember_variable(name, value)
    remember_keys(map_leaves(settings, _revealed))


def locate(templates: Mapping[Key, Template], settings: object) -> dict[Key, Template]:
    """Find each template in validated settings, where `rewards: NAME` is `rewards.0.name`."""
    return {
        key: template
        for key, value in _leaves(settings)
        for written_at, template in templates.items()
        if isinstance(value, str)
        and value.strip() == template.value.strip()
        and _is_within(written_at, key)
    }


def recorded(settings: Any, templates: Mapping[Key, Template]) -> Any:
    """Return settings as they may be stored. What has been recorded once stays as it is."""

    def record(key: Key, value: object) -> object:
        if not isinstance(value, str) or _WITH_DIGEST.fullmatch(value):
            return value
        template = templates.get(key)
        if key == _PROMPT:
            return _with_digest(template.written, value) if template else value
        if not template or value == MASK:
            return value
        if _is_name(key):
            return re.sub(r"://[^/]*@", f"://{MASK}@", value)
        written = template.without_keys()
        return _with_digest(written, value) if _VARIABLE.search(written) else written

    masked = without_keys(settings)
    if isinstance(masked.get("data"), dict) and "system_prompt" in masked["data"]:
        masked["data"]["system_prompt"] = settings["data"]["system_prompt"]
    return map_leaves(masked, record)


def as_written(stored: object) -> Any:
    """Return stored settings as a config would have them, naming their variables again."""

    def written(key: Key, value: object) -> object:
        if not isinstance(value, str):
            return value
        if MASK in value and key != _PROMPT:
            raise ConfigError(f"The run was stored without {dotted(key)}. Give its config too.")
        found = _WITH_DIGEST.fullmatch(value)
        return found[1] if found else _VARIABLE.sub(r"$\g<0>", value)

    return map_leaves(stored, written)


def stored_system_prompt(config: Mapping[str, Any]) -> str | None:
    """Return a stored config's system prompt, reading its variables from this environment."""
    stored: str | None = config["data"]["system_prompt"]
    if not (found := _WITH_DIGEST.fullmatch(stored or "")):
        return stored
    template = read_template(found[1], "The run's data.system_prompt")
    if _with_digest(found[1], template.value) != stored:
        names = " or ".join(template.variables)
        raise ConfigError(f"data.system_prompt: {names} has another value here than in the run.")
    return template.value


def map_leaves(value: object, change: Callable[[Key, object], object], key: Key = ()) -> Any:
    if isinstance(value, dict):
        return {name: map_leaves(item, change, (*key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, (*key, index)) for index, item in enumerate(value)]
    return change(key, value)


def _is_name(key: Key) -> bool:
    return bool(_NAMES.fullmatch(dotted(key)))


def _revealed(key: Key, value: object) -> object:
    return {"secret": value.get_secret_value()} if isinstance(value, SecretStr) else value


def _leaves(value: object, key: Key = ()) -> Iterator[tuple[Key, object]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*key, name))
    else:
        yield key, value


def _is_within(written_at: Key, key: Key) -> bool:
    """Whether `key` is `written_at`, but for levels that validation has added."""
    parts = map(str, key)
    return all(str(part) in parts for part in written_at)


@cache
def _with_digest(written: str, value: str) -> str:
    # Slow and short, in case the value is a password after all.
    content = value.encode(errors="backslashreplace")
    return f"{written} #{hashlib.scrypt(content, salt=b'rollbook', n=2**13, r=8, p=1)[:4].hex()}"
