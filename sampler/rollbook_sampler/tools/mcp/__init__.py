"""Tools that servers provide over the Model Context Protocol.

A server is a command to run or a URL, and server_file.py reads a list of them. connection.py calls
one, and connects again whenever it is lost. Each attempt is a `Link` (link.py), which for a command
also owns the process (process.py). manager.py speaks to a service that fronts many servers.

The MCP SDK is slow to import, so it is loaded only once a run has a server to connect to.
"""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit


@dataclass(frozen=True, eq=False, repr=False)
class StdioServer:
    name: str
    command: str
    args: list[str]
    env: dict[str, str]
    cwd: Path

    def __repr__(self) -> str:
        return f"MCP server {self.name}"


@dataclass(frozen=True, eq=False, repr=False)
class HttpServer:
    name: str
    url: str
    headers: dict[str, str]
    uses_sse: bool = False  # the transport that came before Streamable HTTP

    def __repr__(self) -> str:
        # Some providers put the key in the path.
        parts = urlsplit(self.url)
        return f"MCP server {self.name} at {parts.scheme}://{parts.netloc.rpartition('@')[2]}"


Server = StdioServer | HttpServer
