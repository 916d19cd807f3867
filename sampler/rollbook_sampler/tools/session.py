"""One episode's view of the tools: checking a call, running it, and shaping what comes back."""

import copy
from collections.abc import Awaitable, Callable, Iterable
from fnmatch import fnmatchcase

from rollbook_core.errors import did_you_mean, first_line
from rollbook_core.parsing import is_too_deep, load_json, replace_surrogates
from rollbook_core.redaction import hide, hide_keys
from rollbook_core.types import Message
from rollbook_sampler.tools.catalog import HISTORY_ARGUMENT, Catalog
from rollbook_sampler.tools.images import valid_images
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.tool import (
    Arguments,
    CallError,
    Tool,
    ToolOutput,
    ToolResult,
    as_text,
    failed,
    json_text,
)

MAX_ARGUMENT_DEPTH = 32

Run = Callable[[Tool, Arguments], Awaitable[ToolOutput]]
Condense = Callable[[str], Awaitable[str]]


class ToolSession:
    def __init__(self, catalog: Catalog, run: Run, settings: ToolSettings) -> None:
        self.schemas = catalog.schemas
        self._catalog, self._run, self._settings = catalog, run, settings

    async def call(
        self,
        name: str,
        arguments: Arguments,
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
            output = await self._run(tool, copy.deepcopy(arguments))
            return await self._result(tool, output, condense)
        except CallError as error:
            failure = error
        except Exception as error:  # noqa: BLE001 - no reply of a server may end an episode
            failure = CallError("tool failed", f"{type(error).__name__}: {first_line(error)}")
        summary, detail = self._bounded(hide(failure.error)), self._bounded(hide(failure.detail))
        return failed(failure.kind, summary, detail)

    def _find(self, name: str) -> Tool:
        if not name.strip():
            raise CallError("empty name", "A call needs the name of a tool.", "formaterror")
        if name not in self._catalog.tools:
            hint = did_you_mean(name[:100], self._catalog.tools)
            raise CallError("unknown tool", f"There is no tool {name[:100]}.{hint}")
        return self._catalog.tools[name]

    def _check(self, tool: Tool, arguments: Arguments) -> None:
        if not isinstance(arguments, dict):
            raise CallError("invalid arguments", "They must be a JSON object.", "formaterror")
        if missing := [name for name in self._catalog.required(tool) if name not in arguments]:
            raise CallError("missing argument", f"Required: {', '.join(missing)}.", "formaterror")
        if is_too_deep(arguments, MAX_ARGUMENT_DEPTH):
            raise CallError("invalid arguments", f"They are nested over {MAX_ARGUMENT_DEPTH} deep.")
        denied = [f"*{pattern.casefold()}*" for pattern in self._settings.deny_arguments]
        for text in _argument_texts(arguments):
            if any(fnmatchcase(text.casefold(), pattern) for pattern in denied):
                raise CallError("refused", "These arguments are not allowed.")

    async def _result(
        self, tool: Tool, output: ToolOutput, condense: Condense | None
    ) -> ToolResult:
        text, messages, chosen = output.text, None, None
        if self._catalog.uses_history(tool) and (values := self._rewrites(output)):
            messages = _messages(values.pop("messages", None))
            if (names := _tool_names(values.pop("chosen_tools", None))) is not None:
                chosen = self._catalog.shown_names(names)
            text = json_text(values)
        if condense:
            text = await condense(hide_keys(text))
        images, notes = valid_images(output.images)
        content = "\n".join(filter(None, [self._bounded(text), *notes]))
        return ToolResult(content, images, None, messages, chosen)

    def _rewrites(self, output: ToolOutput) -> dict[str, object] | None:
        """Return the result's object, if it replaces the history or the tool list."""
        for text in (json_text(output.structured), output.text):
            try:
                values = load_json(hide_keys(text), allow_duplicate_keys=True)
            except ValueError:
                continue
            if isinstance(values, dict) and values.keys() & {"messages", "chosen_tools"}:
                return values
        return None

    def _bounded(self, text: str) -> str:
        """Return text as the model may see it: without keys, and no longer than the cap."""
        text, limit = hide_keys(text), self._settings.max_tool_result_chars
        kept = replace_surrogates(text[:limit])
        return kept if len(text) <= limit else f"{kept}\n[cut at {limit} of {len(text)} characters]"


def _messages(value: object) -> list[Message] | None:
    def is_message(each: object) -> bool:
        return (
            isinstance(each, dict)
            and each.get("role") in ("system", "user", "assistant", "tool")
            and isinstance(each.get("content"), str | list | None)
        )

    if value is None or (isinstance(value, list) and value and all(map(is_message, value))):
        return value
    raise CallError("tool failed", "The result's `messages` is not a list of chat messages.")


def _tool_names(value: object) -> list[str] | None:
    def name_of(each: object) -> str:
        match each:
            case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
                return name
        raise problem

    problem = CallError("tool failed", "The result's `chosen_tools` is not a list of tools.")
    if not isinstance(value, list | None):
        raise problem
    return None if value is None else [name_of(each) for each in value]


def _argument_texts(value: object) -> Iterable[str]:
    """Yield every key and value as text, refusing what JSON cannot carry.

    The SDK's writer would fail on it, and take a shared connection down with it.
    """
    if isinstance(value, dict | list | tuple):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _argument_texts(each)
        return
    try:
        text = as_text(value)
        text.encode()
    except (TypeError, ValueError):
        raise CallError("invalid arguments", "They hold a value that is not JSON.") from None
    if isinstance(value, float) and text in ("NaN", "Infinity", "-Infinity"):
        raise CallError("invalid arguments", f"{text} is not a JSON number.")
    yield text
