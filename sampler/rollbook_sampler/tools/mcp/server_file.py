"""Reading the `mcpServers` file in which editors and other MCP clients list their servers.

The clients differ in where the list is and in what they call its keys, and all of these are read.
A server is checked, and its `${VARIABLES}` expanded, only if the run uses it. Values that look like
secrets are remembered so that logs can hide them, and errors name a key but never quote its value.
"""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote

from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.json_file import read_json
from rollbook_core.net.chat_api.addresses import is_http_url
from rollbook_core.redaction import remember_secret, remember_variable
from rollbook_sampler.tools.mcp import HttpServer, Server, StdioServer

_SECTIONS = ("mcpServers", "servers", "mcp.servers")
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "python", "args": ["server.py"]}}}'

_STDIO_KEYS = ("command", "args", "env", "cwd")
_HTTP_KEYS = ("url", "headers")
_KEYS = (*_STDIO_KEYS, *_HTTP_KEYS, "type", "disabled", "enabled")
_SYNONYMS = {"serverUrl": "url", "httpUrl": "url", "transport": "type", "transportType": "type"}
# Other clients keep these in the same file. None of them changes what a server is or offers.
_IGNORED = {"alwaysAllow", "autoApprove", "description", "gallery", "name", "timeout", "version"}
_TYPES = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}

_VARIABLE = re.compile(r"\$\{(?:env:)?((?:input:)?[A-Za-z_][\w-]*)(?::-([^}]*))?\}")
_SECRET_NAME = (
    r"(?:key|token|secret|pass(?:word|wd)?|auth(?:orization)?|credentials?|cookie|[_-]pat)"
)
_SECRET_IN_TEXT = re.compile(
    rf"://[^/:@\s]*:([^/\s]+)@|{_SECRET_NAME}=([^&\s]+)|(?:\bbearer|^basic) +(\S+)", re.IGNORECASE
)


def read_server_file(path: str) -> dict[str, "ServerEntry"]:
    """Return the entries that are not disabled. `ServerEntry.server` checks and expands one."""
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
        ServerEntry(name, values, file.parent, f"{where}: {section}.{name}")
        for name, values in servers.items()
    ]
    if not (enabled := {entry.name: entry for entry in entries if entry.is_enabled()}):
        raise ConfigError(f"{where}: {section} has no server that is enabled.")
    return enabled


def _look_up(content: object, dotted: str) -> object:
    for key in dotted.split("."):
        content = content.get(key) if isinstance(content, dict) else None
    return content


class ServerEntry:
    """One server as the file has it. `where` begins its error messages."""

    def __init__(self, name: str, values: object, folder: Path, where: str) -> None:
        if not isinstance(values, dict):
            raise ConfigError(f"{where} must be an object with a `command` or a `url`.")
        self.name, self._folder, self._where = name, folder, where
        self._values: dict[str, object] = {
            _SYNONYMS.get(key) or key: value
            for key, value in values.items()
            if value not in (None, "", [], {})
            and key not in _IGNORED
            and not key.startswith(("_", "$", "//"))
        }

    def is_enabled(self) -> bool:
        return self._flag("enabled", True) and not self._flag("disabled", False)

    def server(self) -> Server:
        for key in self._values:
            if key not in _KEYS:
                hint = did_you_mean(key, _KEYS) or f" The keys are {', '.join(_KEYS)}."
                raise ConfigError(f"{self._where}.{key} is not a known key.{hint}")
        if ("command" in self._values) == ("url" in self._values):
            raise ConfigError(f"{self._where} needs either a `command` or a `url`.")
        implied = "stdio" if "command" in self._values else "http"
        kind = _TYPES.get(re.sub("[-_ ]", "", str(self._values.get("type", implied)).lower()))
        if kind is None:
            self._fail("type", "must be stdio, http or sse")
        if (kind == "stdio") != (implied == "stdio"):
            needed = "command" if kind == "stdio" else "url"
            self._fail("type", f"is {kind}, which needs a {needed}")
        for key in _HTTP_KEYS if kind == "stdio" else _STDIO_KEYS:
            if key in self._values:
                self._fail(key, f"has no effect on a server of type {kind}. Remove it")
        return self._stdio() if kind == "stdio" else self._http(uses_sse=kind == "sse")

    def _stdio(self) -> StdioServer:
        if not isinstance(given := self._values.get("args", []), list):
            self._fail("args", "must be a list, with one item for each argument")
        args = [self._text(f"args[{index}]", value) for index, value in enumerate(given)]
        for flag, value in pairwise(args):
            if flag.startswith("-"):
                self._note_secret(flag, value)
        cwd = self._folder / os.path.expanduser(self._text("cwd", self._values.get("cwd", ".")))
        if not os.path.isdir(cwd):
            self._fail("cwd", f"is not a folder (looked from {self._folder})")
        command = os.path.expanduser(self._text("command", self._values["command"]).strip())
        env = self._table("env", r"[A-Za-z_]\w*")
        return StdioServer(self.name, command, args, env, cwd)

    def _http(self, *, uses_sse: bool) -> HttpServer:
        if not is_http_url(url := self._text("url", self._values["url"]).strip()):
            self._fail("url", "must be a URL such as http://127.0.0.1:8000/mcp")
        given = self._table("headers", r"[\w!#$%&'*+.^`|~-]+")
        headers = {name: value.strip() for name, value in given.items()}
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                self._fail(f"headers.{name}", "must be one line of ASCII")
        return HttpServer(self.name, url, headers, uses_sse)

    def _flag(self, key: str, default: bool) -> bool:
        spelling = str(self._values.get(key, default)).lower()
        if spelling not in ("true", "false"):
            self._fail(key, "must be true or false")
        return spelling == "true"

    def _table(self, key: str, name_pattern: str) -> dict[str, str]:
        if not isinstance(given := self._values.get(key, {}), dict):
            self._fail(key, 'must be an object, as in {"NAME": "value"}')
        table = {}
        for number, (name, value) in enumerate(given.items(), 1):
            if not re.fullmatch(name_pattern, name, re.ASCII):
                self._fail(key, f"has a name that is not allowed, in entry {number}")
            if value is not None:
                table[name] = self._text(f"{key}.{name}", value)
                self._note_secret(name, table[name])
        return table

    def _text(self, key: str, value: object) -> str:
        if not isinstance(value, str | int):
            self._fail(key, "must be text")
        written = str(value).lower() if isinstance(value, bool) else str(value)
        text = _VARIABLE.sub(lambda found: self._variable(key, found[1], found[2]), written)
        if re.search("[\0\ud800-\udfff]", text):
            self._fail(key, "holds a NUL or a broken character")
        for found in _SECRET_IN_TEXT.finditer(text):
            secret = found[1] or found[2] or found[3]
            remember_secret(secret)
            remember_secret(unquote(secret))
        return text

    def _variable(self, key: str, name: str, default: str | None) -> str:
        if name == "workspaceFolder":
            return str(self._folder.parent if self._folder.name[:1] == "." else self._folder)
        if name.startswith("input:"):
            self._fail(key, f"uses ${{{name}}}, which only an editor can ask for. Use ${{NAME}}")
        value = os.environ.get(name)
        if value:
            remember_variable(name, value)
        elif default is not None:
            value = default
        if value is None:
            self._fail(key, f"uses ${{{name}}}, which is not set")
        self._note_secret(name, value)
        return value

    def _note_secret(self, name: str, value: str) -> None:
        if re.search(f"{_SECRET_NAME}$", name, re.IGNORECASE):
            remember_secret(value)

    def _fail(self, key: str, problem: str) -> NoReturn:
        raise ConfigError(f"{self._where}.{key} {problem}.")
