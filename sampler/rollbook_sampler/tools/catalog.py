"""Which tools the model is shown, and under which names.

A tool keeps the name that its source gave it, unless `rename_tools` changes it or two sources use
the same one. Then each becomes `server__name`. The config's patterns match any of these names.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_sampler.tools.settings import ToolSettings
from rollbook_sampler.tools.tool import JsonSchema, Tool

HISTORY_ARGUMENT = "messages"


class Catalog:
    def __init__(self, tools: Sequence[Tool], settings: ToolSettings) -> None:
        self._all, self._settings = tools, settings
        allowed = [tool for tool in tools if self._is_allowed(tool)]
        counts = Counter(self._new_name(tool) or tool.name for tool in allowed)
        self.tools: dict[str, Tool] = {}
        for tool in allowed:
            name = self._new_name(tool) or (_prefixed(tool) if counts[tool.name] > 1 else tool.name)
            if other := self.tools.get(name):
                raise ConfigError(
                    f"The tools {_prefixed(other)} and {_prefixed(tool)} would both be called "
                    f"{name}. Rename one at its source or in sampler.rename_tools, or deny it."
                )
            self.tools[name] = tool
        self.schemas = [self._schema(name, tool) for name, tool in self.tools.items()]

    def uses_history(self, tool: Tool) -> bool:
        return self._matches(tool, self._settings.history_tools)

    def takes_history(self, tool: Tool) -> bool:
        properties = tool.parameters.get("properties") or ()
        return HISTORY_ARGUMENT in properties and self.uses_history(tool)

    def required(self, tool: Tool) -> list[str]:
        names = tool.parameters.get("required")
        filled = HISTORY_ARGUMENT if self.takes_history(tool) else None
        return [name for name in names if name != filled] if isinstance(names, list) else []

    def shown_names(self, names: Iterable[str]) -> list[str]:
        """Translate names that a tool has chosen, leaving out those the model may not use."""
        found = (
            shown
            for name in names
            for shown, tool in self.tools.items()
            if name in (shown, tool.name, _prefixed(tool), f"{tool.server}.{tool.name}")
        )
        return list(dict.fromkeys(found))

    def check_settings(self) -> None:
        """Refuse a pattern or name that fits no tool: a typo in a deny list would deny nothing."""
        settings, shown = self._settings, list(self.tools.values())
        self._check_patterns("allow_tools", settings.allow_tools, self._all)
        self._check_patterns("deny_tools", settings.deny_tools, self._all)
        if self._all and not shown:
            raise ConfigError("sampler.allow_tools and sampler.deny_tools leave no tool to call.")
        self._check_patterns("history_tools", settings.history_tools, shown)
        for name in settings.rename_tools:
            if not any(name in (tool.name, _prefixed(tool)) for tool in shown):
                raise _no_match("rename_tools", name, shown)

    def _check_patterns(self, key: str, patterns: list[str], tools: Sequence[Tool]) -> None:
        for pattern in patterns:
            if not any(self._matches(tool, [pattern]) for tool in tools):
                raise _no_match(key, pattern, tools)

    def _is_allowed(self, tool: Tool) -> bool:
        allow, deny = self._settings.allow_tools or ["*"], self._settings.deny_tools
        return self._matches(tool, allow) and not self._matches(tool, deny)

    def _new_name(self, tool: Tool) -> str | None:
        renames = self._settings.rename_tools
        return renames.get(_prefixed(tool)) or renames.get(tool.name)

    def _matches(self, tool: Tool, patterns: Iterable[str]) -> bool:
        names = [tool.name, self._new_name(tool) or tool.name]
        # Only a pattern that spells a prefix sees it, or `file*` would take a whole `filesystem`.
        prefixed = [*names, _prefixed(tool), f"{tool.server}__{tool.name}"]
        return any(
            fnmatchcase(name, pattern)
            for pattern in patterns
            for name in (prefixed if "__" in pattern else names)
        )

    def _schema(self, name: str, tool: Tool) -> JsonSchema:
        parameters = {key: value for key, value in tool.parameters.items() if key != "$schema"}
        # Chat templates walk the properties without asking whether there are any.
        parameters["properties"] = dict(parameters.get("properties") or {})
        if self.takes_history(tool):
            del parameters["properties"][HISTORY_ARGUMENT]
            parameters["required"] = self.required(tool)
        function = {"name": name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": function}


def _prefixed(tool: Tool) -> str:
    """Return a name that is a Python identifier, as pythonic calls need."""
    return re.sub(r"\W|^(?=\d)", "_", f"{tool.server}__{tool.name}", flags=re.ASCII)


def _no_match(key: str, pattern: str, tools: Sequence[Tool]) -> ConfigError:
    names = sorted({tool.name for tool in tools})
    listing = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    hint = did_you_mean(pattern, names) or f" The tools are: {listing or 'none'}."
    return ConfigError(f"sampler.{key}: {pattern} matches no tool.{hint}")
