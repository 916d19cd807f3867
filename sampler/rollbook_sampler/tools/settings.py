"""The keys of the `sampler` section that say which tools an agent has."""

from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from rollbook_core.config import Section
from rollbook_core.net.chat_api.addresses import is_http_url
from rollbook_core.net.chat_api.settings import BearerToken
from rollbook_core.plugins.loading import is_plugin
from rollbook_core.sandbox import SandboxSettings

Text = Annotated[str, Field(min_length=1)]

ALL_SERVERS = "all"
PYTHON_TOOL = "python"


class Variant(NamedTuple):
    """Something that a run may or may not use, and the keys that it reads."""

    is_used: bool
    reads: tuple[str, ...]
    needs: str  # what turns it on. It follows "has no effect unless" in an error


class ToolSettings(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    mcp_servers: Text | None = Field(None, description="Path of an `mcpServers` JSON file.")
    mcp_manager_url: str | None = Field(
        None, description="An MCP manager if it ends in `/mcpapi`, else one Streamable HTTP server."
    )
    mcp_auth_token: BearerToken = Field(
        None, description="Bearer token for `mcp_manager_url`. Never stored or shown."
    )
    mcp_server_name: Text = Field(
        ALL_SERVERS, description="Use only this server of the file or the manager, or `all`."
    )
    tools: list[str] = Field(
        [],
        description="Functions to use as tools, `file.py:function` or `module:function`, and "
        "[the built-in `python`](code.md#the-python-tool).",
    )
    python_timeout: float | None = Field(
        None, gt=0, description="Seconds for a call of `python`. Unset: 10."
    )
    sandbox: SandboxSettings | None = Field(
        None, description="[Where `python` runs code](code.md#the-sandbox). Unset: bubblewrap."
    )
    allow_tools: list[Text] = Field(
        [], description="Glob patterns of the tools to show and run. Empty allows all."
    )
    deny_tools: list[Text] = Field([], description="Glob patterns of tools to hide and refuse.")
    deny_arguments: list[Text] = Field(
        [], description="Refuse a call whose arguments contain one of these globs, in any case."
    )
    rename_tools: dict[Text, Text] = Field({}, description="Names that the model sees instead.")
    history_tools: list[Text] = Field(
        [], description="Tools that are given the history, and may replace it or the tool list."
    )
    tool_connections: Literal["shared", "per_rollout"] = Field(
        "per_rollout",
        description="Whether each rollout has its own MCP connections and copy of your modules.",
    )
    max_tool_processes: int | None = Field(
        None,
        ge=1,
        description="Of each stdio server, in each sampler. Unset: 8 for each core, up to 64.",
    )
    tool_timeout: float = Field(150, gt=0, description="Seconds that a tool has to answer.")
    max_tool_result_chars: int = Field(
        20_000, ge=1, description="A longer result is cut, with a note that says so."
    )

    @property
    def has_tools(self) -> bool:
        return bool(self.mcp_servers or self.mcp_manager_url or self.tools)

    @property
    def tool_functions(self) -> list[str]:
        """Those of `tools` that are the user's own."""
        return [name for name in self.tools if name != PYTHON_TOOL]

    @property
    def has_manager(self) -> bool:
        return (self.mcp_manager_url or "").rstrip("/").endswith("/mcpapi")

    def refuse_unread(self, *variants: Variant) -> None:
        """Refuse a key of these variants that is set, but that none of those in use reads."""
        read = {key for variant in variants if variant.is_used for key in variant.reads}
        for variant in variants:
            self.refuse_idle([key for key in variant.reads if key not in read], variant.needs)

    def any_tool(self, *, has_environment: bool) -> Variant:
        """An environment's methods are tools too, and the same options act on them."""
        return Variant(
            self.has_tools or has_environment,
            reads=(
                "allow_tools",
                "deny_tools",
                "deny_arguments",
                "rename_tools",
                "history_tools",
                "tool_timeout",
                "max_tool_result_chars",
                "tool_connections",
            ),
            needs="mcp_servers, mcp_manager_url, tools or an environment is set",
        )

    @field_validator(
        "tools", "allow_tools", "deny_tools", "deny_arguments", "history_tools", mode="before"
    )
    @classmethod
    def _one_name_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @field_validator("tools")
    @classmethod
    def _tools_name_functions(cls, names: list[str]) -> list[str]:
        for name in names:
            if not is_plugin(name) and name != PYTHON_TOOL:
                raise ValueError(f"{name} must be file.py:function or module:function, or python")
            if names.count(name) > 1:
                raise ValueError(f"{name} is listed twice")
        return names

    @field_validator("mcp_manager_url")
    @classmethod
    def _manager_url_is_plain(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if not is_http_url(url):
            raise ValueError("must be a URL such as http://127.0.0.1:8000/mcp")
        if "@" in (parts := urlsplit(url)).netloc or parts.query:
            raise ValueError(
                "is stored with the run, so it may hold no user or query; "
                "use mcp_auth_token, or put the URL in an mcp_servers file"
            )
        return url

    @model_validator(mode="after")
    def _server_options_have_a_server(self) -> Self:
        server_at_a_url = Variant(
            bool(self.mcp_manager_url), reads=("mcp_auth_token",), needs="mcp_manager_url is set"
        )
        named_servers = Variant(
            bool(self.mcp_servers) or self.has_manager,
            reads=("mcp_server_name",),
            needs="mcp_servers is set or mcp_manager_url ends in /mcpapi",
        )
        processes_per_rollout = Variant(
            bool(self.mcp_servers) and self.tool_connections == "per_rollout",
            reads=("max_tool_processes",),
            needs="mcp_servers is set and tool_connections is per_rollout",
        )
        python_tool = Variant(
            PYTHON_TOOL in self.tools, reads=("python_timeout", "sandbox"), needs="tools has python"
        )
        self.refuse_unread(server_at_a_url, named_servers, processes_per_rollout, python_tool)
        if (self.python_timeout or 0) > self.tool_timeout:
            self.refuse_idle(["python_timeout"], "tool_timeout is at least as long")
        return self
