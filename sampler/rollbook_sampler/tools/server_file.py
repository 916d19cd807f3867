"""Reading an `mcpServers` file. Errors name keys and quote no values, as the file holds secrets."""

from pathlib import Path
from typing import Any

from rollbook_core.errors import ConfigError
from rollbook_core.json_file import read_json
from rollbook_sampler.tools.server_entry import Entry

_SECTIONS = ("mcpServers", "servers", "mcp.servers")
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "python", "args": ["server.py"]}}}'


def read_server_file(path: str) -> dict[str, Entry]:
    """Return the entries that are not disabled. `Entry.server` checks and expands one."""
    where, file = f"sampler.mcp_servers: {path}", Path(path).expanduser().absolute()
    # Numbers become arguments and variables, so they keep their spelling: 3.10 is not 3.1.
    content = read_json(file, where, _EXAMPLE, parse_float=str)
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
