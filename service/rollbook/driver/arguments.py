"""From the arguments of `rollbook.train` and `rollbook.evaluate` to a config that names them all.

A config holds only names, so that it can be stored and sent. Rows and callables get names here, and
can be found by those for as long as the call lasts. The rest of the driver treats them as files.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path, PurePath
from typing import Any

from pydantic import SecretStr

from rollbook.config import Config
from rollbook.config.reading import Override
from rollbook_core.data.names import PROMPT_NAMES
from rollbook_core.data.rows import fold
from rollbook_core.data.sources import IN_PYTHON, is_generated
from rollbook_core.errors import ConfigError
from rollbook_core.parsing import Key, dotted
from rollbook_core.plugins import scripts
from rollbook_core.redaction import hidden_in_output

ConfigSource = str | Path | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
KEYS = {
    "train_data": "data.train",
    "eval_data": "data.eval",
    "rewards": "rewards",
    "tools": "sampler.tools",
}
_WEIGHTS = "with a weight in a tuple, as in rewards=[correct, (brief, 0.5)]."
_NAME_FUNCTIONS = ("sampler.environment", "objective.loss", "objective.advantage_estimator")


class Arguments:
    """A call's config and overrides as `load_config` takes them. Each of `KEYS` is an override."""

    def __init__(self, config: ConfigSource, overrides: Overrides, **objects: object) -> None:
        self._functions: scripts.Functions = {}
        self._rows: dict[str, object] = {}
        if not isinstance(config, str | PurePath | Mapping):
            raise ConfigError(
                f"The config is a {type(config).__name__}. Give a name, path or dict."
            )
        self.config = self._plain(config, ()) if isinstance(config, Mapping) else config
        given = {KEYS[name]: value for name, value in objects.items() if value is not None}
        self.overrides = [self._override(*each) for each in given.items()]
        if isinstance(overrides, Mapping):
            self.overrides += [self._override(*each) for each in overrides.items()]
        else:
            self.overrides += _as_words(overrides)
        for each in self.overrides[len(given) :]:
            if (key := each.partition("=")[0] if isinstance(each, str) else each[0]) in given:
                raise ConfigError(f"{key} is given both as an argument and as an override.")

    @contextmanager
    def available(self, config: Config) -> Iterator[None]:
        """Let the rows and callables that the loaded config names be found meanwhile."""
        with ExitStack() as stack:
            stack.enter_context(scripts.carrying(config.model_dump(), self._functions))
            if self._rows:  # or else the command line is spared the import
                from rollbook_core.data.formats.objects import offered

                stack.enter_context(offered(self._rows))
            stack.enter_context(hidden_in_output())
            yield

    def _override(self, key: str, value: object) -> Override:
        return key, self._plain(value, tuple(str(key).split(".")))

    def _plain(self, value: Any, key: Key) -> Any:
        """Return what a YAML file would hold at this key."""
        if value is None or isinstance(value, SecretStr):
            return value
        match ".".join(map(str, key)):
            case "rewards":
                return self._rewards(value)
            case "sampler.tools":
                return self._tools(value)
            case "data.train":
                return self._source(value, "train_data")
            case "data.eval" if isinstance(value, Mapping):
                if columns := [name for name in value if fold(str(name)) in PROMPT_NAMES]:
                    raise ConfigError(
                        f"eval_data: a dict names sets, but `{columns[0]}` is a column's name. "
                        "Give columns as a data frame, or give the set another name."
                    )
                return {name: self._source(value[name], f"eval_data/{name}") for name in value}
            case "data.eval":
                return self._source(value, "eval_data")
            case "warm_start.train":
                return self._source(value, "warm_start")
            case name if name in _NAME_FUNCTIONS and callable(value):
                return scripts.add_named(self._functions, value)
        if isinstance(value, Mapping):
            return {name: self._plain(each, (*key, name)) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(each, (*key, place)) for place, each in enumerate(value)]
        return _scalar(value, key)

    def _source(self, data: object, name: str) -> object:
        if isinstance(data, str | PurePath):
            return os.fspath(data)
        if isinstance(data, list | tuple) and data and all(map(_is_a_source, data)):
            return list(map(os.fspath, data))
        self._rows[IN_PYTHON + name] = data
        return IN_PYTHON + name

    def _rewards(self, rewards: Any) -> list[object]:
        is_list = isinstance(rewards, list | tuple) and not _is_weighted(rewards)
        if isinstance(rewards, Mapping) and "name" not in rewards:
            raise ConfigError(f"rewards is a dict with no `name`. Give a list, {_WEIGHTS}")
        entries: list[object] = []
        labels: list[str] = []
        for place, entry in enumerate(rewards if is_list else [rewards]):
            if _is_weighted(entry):
                entry = {"name": entry[0], "weight": entry[1]}
            elif isinstance(entry, list | Real):
                raise ConfigError(
                    f"rewards.{place} is a {type(entry).__name__}. Write it {_WEIGHTS}"
                )
            elif callable(entry):
                entry = {"name": entry}
            if isinstance(entry, Mapping) and callable(function := entry.get("name")):
                label = scripts.short_name(function)
                labels.append(label)
                label += f"_{labels.count(label)}" if labels.count(label) > 1 else ""
                name = scripts.add_named(self._functions, function)
                entry = {"label": label, **entry, "name": name}
            entries.append(self._plain(entry, ("rewards", place)))
        return entries

    def _tools(self, tools: Any) -> list[object]:
        """A mapping gives each tool the name that the model is to call it by."""
        if not isinstance(tools, Mapping):
            tools = tools if isinstance(tools, list | tuple) else [tools]
            named = [(scripts.short_name(each) if callable(each) else "", each) for each in tools]
        else:
            named = list(tools.items())
        names = [name for name, _ in named if name]
        for name, tool in named:
            if name and not callable(tool):
                raise ConfigError(f"tools: {name} is a {type(tool).__name__}, not a callable.")
            if name == "lambda" or names.count(name) > 1:
                problem = "a lambda has no name" if name == "lambda" else f"two are called {name}"
                raise ConfigError(f'tools: {problem}. Name each, as in tools={{"add": function}}.')
        return [
            scripts.add_named(self._functions, tool, name) if name else _scalar(tool, ("tools",))
            for name, tool in named
        ]


def _as_words(overrides: object) -> list[str]:
    words = [overrides] if isinstance(overrides, str) else () if overrides is None else overrides
    if not (isinstance(words, list | tuple) and all(isinstance(each, str) for each in words)):
        raise ConfigError(
            "The second argument is the overrides: `key=value` texts, or a dict. "
            "Give the tasks as train_data=."
        )
    return list(words)


def _is_weighted(entry: Any) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], Real)


def _is_a_source(item: object) -> bool:
    """A list of texts holds prompts, unless they read as the names of files or data sets."""
    if not isinstance(item, str):
        return isinstance(item, PurePath)
    if is_generated(item):
        return True
    endings = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".yaml", ".yml", ".gz")
    is_named_so = item.startswith(("hf:", "builtin:")) or item.endswith(endings)
    return (is_named_so and " " not in item) or ("/" in item[1:] and os.path.exists(item))


def _scalar(value: object, key: Key) -> object:
    if isinstance(value, PurePath):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers, as a sweep makes them
        return value.tolist()
    if isinstance(value, str | int | float):
        return value
    raise ConfigError(
        f"{dotted(key)} is a {type(value).__name__}, which a config cannot hold. To give an "
        "object to your function, use functools.partial or a closure."
    )
