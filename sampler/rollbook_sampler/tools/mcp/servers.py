"""Where an MCP server is: a command to run, or a URL."""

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
