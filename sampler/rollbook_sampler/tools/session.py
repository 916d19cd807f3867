"""One episode's view of the tools: checking a call, running it, and shaping what comes back."""

import copy
import json
from collections.abc import Awaitable, Callable
from fnmatch import fnmatchcase
from typing import Any

from rollbook_core.errors import did_you_mean, first_line
from rollbook_core.redaction import hide, hide_keys
from rollbook_core.types import Message
from rollbook_sampler.tools.catalog import HISTORY_ARGUMENT, Catalog
from rollbook_sampler.tools.images import sound_images
from rollbook_sampler.tools.limits import argument_texts, cut
from rollbook_sampler.tools.results import ToolResult, failed, json_text
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.tool import CallError, Reply, Tool

Run = Callable[[Tool, dict[str, Any]], Awaitable[Reply]]
Condense = Callable[[str], Awaitable[str]]


class Session:
    def __init__(self, catalog: Catalog, run: Run, settings: ToolSettings) -> None:
        self.schemas = catalog.schemas
        self._catalog, self._run, self._settings = catalog, run, settings

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        history: Callable[[], list[Message]],
        condense: Condense | None = None,
    ) -> ToolResult:
        """Run a call. Whatever goes wrong comes back as a result with a `failure`.

        `condense` may shorten the text before the cap on results cuts it.
        """
        try:
            tool = self._find(name)
            self._check(tool, arguments)
            if self._catalog.takes_history(tool):
                arguments = arguments | {HISTORY_ARGUMENT: history()}
            # A function may change what it is given, and the record must not change with it.
            reply = await self._run(tool, copy.deepcopy(arguments))
            return await self._result(tool, reply, condense)
        except CallError as error:
            failure = error
        except Exception as error:  # noqa: BLE001 - no reply of a server may end an episode
            failure = CallError("tool failed", f"{type(error).__name__}: {first_line(error)}")
        words = failure.error, failure.detail
        return failed(failure.kind, *(self._shown(hide(each)) for each in words))

    def _find(self, name: str) -> Tool:
        if not name.strip():
            raise CallError("empty name", "A call needs the name of a tool.", "formaterror")
        if name not in self._catalog.tools:
            hint = did_you_mean(name[:100], self._catalog.tools)
            raise CallError("unknown tool", f"There is no tool {name[:100]}.{hint}")
        return self._catalog.tools[name]

    def _check(self, tool: Tool, arguments: dict[str, Any]) -> None:
        if not isinstance(arguments, dict):
            raise CallError("invalid arguments", "They must be a JSON object.", "formaterror")
        if missing := [name for name in self._catalog.required(tool) if name not in arguments]:
            raise CallError("missing argument", f"Required: {', '.join(missing)}.", "formaterror")
        denied = [f"*{pattern.casefold()}*" for pattern in self._settings.deny_arguments]
        for text in argument_texts(arguments):
            if any(fnmatchcase(text.casefold(), pattern) for pattern in denied):
                raise CallError("refused", "These arguments are not allowed.")

    async def _result(self, tool: Tool, reply: Reply, condense: Condense | None) -> ToolResult:
        text, messages, chosen = reply.text, None, None
        if self._catalog.uses_history(tool) and (values := self._rewrites(reply)):
            messages = _messages(values.pop("messages", None))
            if (names := _tool_names(values.pop("chosen_tools", None))) is not None:
                chosen = self._catalog.shown_names(names)
            text = json_text(values)
        if condense:
            text = await condense(hide_keys(text))
        images, notes = sound_images(reply.images)
        content = "\n".join(filter(None, [self._shown(text), *notes]))
        return ToolResult(content, images, None, messages, chosen)

    def _rewrites(self, reply: Reply) -> dict[str, Any] | None:
        """Return the result's object, if it replaces the history or the tool list."""
        for text in (json_text(reply.structured), reply.text):
            try:
                values = json.loads(hide_keys(text))
            except ValueError:
                continue
            if isinstance(values, dict) and values.keys() & {"messages", "chosen_tools"}:
                return values
        return None

    def _shown(self, text: str) -> str:
        return cut(hide_keys(text), self._settings.max_tool_result_chars)


def _messages(value: Any) -> list[Message] | None:
    def is_message(each: Any) -> bool:
        return (
            isinstance(each, dict)
            and each.get("role") in ("system", "user", "assistant", "tool")
            and isinstance(each.get("content"), str | list | None)
        )

    if value is None or (isinstance(value, list) and value and all(map(is_message, value))):
        return value
    raise CallError("tool failed", "The result's `messages` is not a list of chat messages.")


def _tool_names(value: Any) -> list[str] | None:
    def name_of(each: Any) -> str:
        match each:
            case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
                return name
        raise problem

    problem = CallError("tool failed", "The result's `chosen_tools` is not a list of tools.")
    if not isinstance(value, list | None):
        raise problem
    return None if value is None else [name_of(each) for each in value]
