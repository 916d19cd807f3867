"""Reading an `mcpServers` file. Errors name keys and quote no values, as the file holds secrets."""

import json
import re
from pathlib import Path
from typing import Any

import json5

from rollbook_core.errors import ConfigError
from rollbook_sampler.tools.server_entry import Entry

MAX_FILE_BYTES = 2**20
_SECTIONS = ("mcpServers", "servers", "mcp.servers")
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "python", "args": ["server.py"]}}}'


def read_server_file(path: str) -> dict[str, Entry]:
    """Return the entries that are not disabled. `Entry.server` checks and expands one."""
    where, file = f"sampler.mcp_servers: {path}", Path(path).expanduser().absolute()
    content = _parse(_read(file, where), where)
    found = {key: value for key in _SECTIONS if (value := _look_up(content, key)) is not None}
    if not found:
        raise ConfigError(f"{where} has no `mcpServers` object. Write it as {_EXAMPLE}.")
    if len(found) > 1:
        raise ConfigError(f"{where} has both `{'` and `'.join(found)}`. Keep one.")
    ((section, servers),) = found.items()
    if not isinstance(servers, dict):
        raise ConfigError(f"{where}: {section} must be an object, as in {_EXAMPLE}.")
    entries = [
        Entry(name, values, file.parent, f"{where}: {section}.{name}")
        for name, values in servers.items()
    ]
    if not (enabled := {entry.name: entry for entry in entries if entry.is_enabled()}):
        raise ConfigError(f"{where}: {section} has no server that is enabled.")
    return enabled


def _look_up(content: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        content = content.get(key) if isinstance(content, dict) else None
    return content


def _read(file: Path, where: str) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{where}: {error.strerror} (looked from {Path.cwd()}).") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{where} is larger than 1 MiB.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{where}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    if not text.strip():
        raise ConfigError(f"{where} is empty. Write it as {_EXAMPLE}.")
    return text


def _parse(text: str, where: str) -> Any:
    def without_repeats(pairs: Any) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise ConfigError(f"{where} has the key {key!r} twice in one object. Keep one.")
            values[key] = value
        return values

    # Numbers become arguments and variables, so they keep their spelling: 3.10 is not 3.1.
    options: Any = {"object_pairs_hook": without_repeats, "parse_float": str}
    try:
        try:
            return json.loads(text, **options)
        except json.JSONDecodeError:
            return json5.loads(text, **options)  # far slower, so only for what needs it
    except RecursionError:
        raise ConfigError(f"{where} is nested too deeply.") from None
    except ValueError as error:
        if isinstance(error, ConfigError):
            raise
        if "twice in one object" in str(error):  # json5 keeps only the text of a hook's error
            raise ConfigError(str(error)) from None
        found = re.search(r":(\d+) .* column (\d+)", str(error), re.DOTALL)
        place = f" at line {found[1]}, column {found[2]}" if found else ""
        raise ConfigError(f"{where} is not valid JSON{place}.") from None
