"""An OpenEnv server as an environment, with a session for each episode.

The server's schema of actions says how it is played. If they are `list_tools` and `call_tool`, the
model is shown the server's tools, and each call is a step. Otherwise each reply is an action.

A mistake of the model's is answered, so that it can try again. A failure of the server's ends the
episode without a reward, even during a tool call, where a tool's own failure would not.
"""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.models.replies import data_in, parse_json
from rollbook_core.parsing import replace_surrogates
from rollbook_core.types import Task
from rollbook_sampler.environments.base import (
    RESET_OPTIONS,
    Environment,
    EnvironmentFailedError,
    EnvironmentKind,
    Step,
    move_in,
    seed_of,
)
from rollbook_sampler.environments.names import parse_environment
from rollbook_sampler.environments.openenv_session import INVALID, JsonObject, Server, ServerError
from rollbook_sampler.tools.catalog import Catalog
from rollbook_sampler.tools.python.functions import Function
from rollbook_sampler.tools.python.module_copies import ModuleCopies
from rollbook_sampler.tools.session import ToolSession
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.tool import Arguments, CallError, Tool, ToolOutput, as_text, json_text
from rollbook_sampler.tools.toolbox import Toolbox


class OpenEnvServer(EnvironmentKind):
    def __init__(self, name: str, settings: ToolSettings) -> None:
        super().__init__(name, settings.tool_timeout)
        _, url, self.options = parse_environment(name)
        self.server, self.settings = Server(url, self.timeout), settings

    def new(self) -> Environment:
        return _OpenEnvEpisode(self)


class _Actions:
    """How a reply becomes one of the server's actions."""

    def __init__(self, schema: JsonObject, chosen: str | None) -> None:
        # Every action has `metadata`, which is not for the model to write.
        fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
        required = schema.get("required") or list(fields)
        kind = fields.get("type", {}).get("const")
        self.are_tool_calls = not fields or kind in ("list_tools", "call_tool")
        if chosen and (self.are_tool_calls or chosen not in fields):
            there_are = "tool calls" if self.are_tool_calls else f"made of {', '.join(fields)}"
            raise ValueError(f"the option action is {chosen}, but its actions are {there_are}")
        if chosen and (others := set(schema.get("required", ())) - {chosen}):
            raise ValueError(f"the option action is {chosen}, but its actions need {min(others)}")
        self._field = chosen or (required[0] if len(required) == 1 else None)
        self._definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
        self._schema = fields[self._field] if self._field else {"properties": fields}
        if not self._field:
            self._schema |= {"required": schema.get("required", [])}
        choices = [self._schema, *self._schema.get("anyOf", ())]
        self._is_text = any(each.get("type") == "string" for each in choices)

    @property
    def instruction(self) -> str:
        if self._is_text and "enum" not in self._schema:
            return ""
        what = f"the `{self._field}` alone" if self._field else "a JSON object"
        return f"Reply with {what}, in this schema: {json_text(self._schema | self._definitions)}"

    def of(self, reply: str) -> JsonObject | None:
        text = move_in(reply)
        value = text if self._is_text else parse_json(data_in(text))
        if self._field:
            return {self._field: text if value is None else value}  # the server checks its type
        return value if isinstance(value, dict) else None


class _OpenEnvEpisode(Environment):
    def __init__(self, kind: OpenEnvServer) -> None:
        super().__init__(kind.name)
        self._kind = kind
        self._tools: list[Tool] = []
        self._earned: float | None = None  # by this turn's calls
        self._is_over = False
        self._broken: EnvironmentFailedError | None = None

    async def make(self, modules: ModuleCopies | None = None) -> None:
        server = self._kind.server
        try:
            self._actions = _Actions(await server.action_schema(), self._kind.options.get("action"))
            self._session = await server.open_session()
        except (ServerError, ValueError) as error:
            raise self._failure("connecting", f"failed: {error}") from None
        self.steps = not self._actions.are_tool_calls
        try:
            self._tools = [] if self.steps else await self._list_tools()
        except BaseException:
            await self.close()
            raise

    async def reset(self, task: Task, seed: int) -> str | None:
        arguments = {"seed": seed_of(task, seed), **(task.columns.get(RESET_OPTIONS) or {})}
        seen = self._shown("reset", await self._ask("reset", arguments))
        instruction = self._actions.instruction if self.steps else ""
        return "\n\n".join(filter(None, [seen, instruction])) or None

    async def step(self, reply: str) -> Step:
        if (action := self._actions.of(reply)) is None:
            return f"That is no action. {self._actions.instruction}", None, False
        try:
            result = await self._session.ask("step", action)
        except ServerError as error:
            if error.code == INVALID:
                return f"That is no valid action: {error}.", None, False
            raise self._failure("step", f"failed: {error}") from None
        reward = self._add_reward("step", result.get("reward"))
        return self._shown("step", result) or None, reward, bool(result.get("done"))

    def tool_session(
        self, toolbox: Toolbox, modules: ModuleCopies | None = None
    ) -> AbstractAsyncContextManager[ToolSession]:
        return super().tool_session(toolbox, modules) if self.steps else self._own_tools(toolbox)

    def after_calls(self) -> tuple[float | None, bool]:
        if self._broken:
            raise self._broken
        earned, self._earned = self._earned, None
        return earned, self._is_over

    async def add_final_reward(self) -> None:
        """An episode that earned nothing has 0, or the policy could escape scores by not acting."""
        if self.reward is None:
            self.reward = 0.0

    async def close(self) -> None:
        await self._kind.server.close_session(self._session)

    @asynccontextmanager
    async def _own_tools(self, toolbox: Toolbox) -> AsyncIterator[ToolSession]:
        if toolbox.schemas:
            raise ConfigError(
                f"sampler.environment: {self.name} brings its own tools, and takes no others. "
                "Remove those that the sampler section names."
            )
        catalog = Catalog(self._tools, self._kind.settings)
        catalog.check_settings()
        yield ToolSession(catalog, self._call, self._kind.settings)

    async def _list_tools(self) -> list[Tool]:
        """They are listed before the episode's reset, so that this counts as none of its steps."""
        try:
            listing = await self._session.ask("step", {"type": "list_tools"})
        except ServerError as error:
            if error.code is None:
                raise self._failure("list_tools", f"failed: {error}") from None
            await self._ask("reset", {})  # some take no step before their first
            listing = await self._ask("step", {"type": "list_tools"})
        source, tools = Function(lambda: None, self._kind.timeout), []
        for listed in _observation(listing).get("tools") or ():
            match listed:
                case {"name": str(name), "input_schema": dict(schema)}:
                    tools.append(Tool("env", name, listed.get("description", ""), schema, source))
        if not tools:
            raise self._failure("list_tools", f"gave no tools, but {listing!r:.200}")
        return tools

    async def _call(self, tool: Tool, arguments: Arguments) -> ToolOutput:
        if self._is_over or self._broken:
            raise CallError("refused", "The episode is over.")
        action = {"type": "call_tool", "tool_name": tool.name, "arguments": arguments}
        try:
            result = await self._ask("step", action)
            if (reward := self._add_reward("step", result.get("reward"))) is not None:
                self._earned = (self._earned or 0.0) + reward
            self._is_over = bool(result.get("done"))
            return self._output(result)
        except EnvironmentFailedError as error:
            self._broken = error  # the tool session lets nothing through, so `after_calls` raises
            raise CallError("tool failed", "The environment has failed.") from None

    def _output(self, result: JsonObject) -> ToolOutput:
        match _observation(result):
            case {"error": {"error_type": "transport_error", "message": message}}:
                raise self._failure("call_tool", f"failed: {message}")
            case {"error": {"error_type": str(kind), "message": str(message)}}:
                raise CallError(kind.replace("_", " "), message)
            case {"result": {"content": list(parts)} as whole}:
                texts = [
                    each["text"] for each in parts if isinstance(each, dict) and "text" in each
                ]
                if whole.get("is_error") or whole.get("isError"):
                    raise CallError("tool failed", "\n".join(texts))
                return ToolOutput("\n".join(texts), structured=whole.get("structured_content"))
            case {"result": value}:
                return ToolOutput("" if value is None else as_text(value))
        return ToolOutput(self._shown("call_tool", result))

    async def _ask(self, kind: str, data: JsonObject) -> JsonObject:
        try:
            return await self._session.ask(kind, data)
        except ServerError as error:
            raise self._failure(kind, f"failed: {error}") from None

    def _shown(self, hook: str, result: JsonObject) -> str:
        """Return an observation as text. Its `metadata` is left out, as it may tell the answer."""
        fields = _observation(result)
        if chosen := self._kind.options.get("observation"):
            if chosen not in fields:
                hint = did_you_mean(chosen, fields) or f" It has {', '.join(fields)}."
                raise self._failure(hook, f"gave an observation with no `{chosen}`.{hint}")
            fields = {chosen: fields[chosen]}
        else:
            fields = {key: value for key, value in fields.items() if key != "metadata"}
        if len(fields) == 1:
            [value] = fields.values()
            text = "" if value is None else as_text(value)
        else:
            filled = {key: value for key, value in fields.items() if value not in (None, "")}
            text = "\n".join(f"{key}: {as_text(value)}" for key, value in filled.items())
        return replace_surrogates(text)


def _observation(result: JsonObject) -> dict[str, Any]:
    found = result.get("observation")
    return found if isinstance(found, dict) else {}
