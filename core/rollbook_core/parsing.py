"""JSON, YAML and text that come from outside: a user's file, a request, a tool or a model.

The libraries do the parsing. These functions add the checks that the libraries leave out, so that
a repeated key never replaces another in silence, and no value is deep enough to overflow the stack
of the code that walks it later. Every refusal is a ValueError.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import yaml

MAX_DEPTH = 64
Key = tuple[str | int, ...]  # the path to a value, such as ("rewards", 0, "name")

_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTAINERS = (dict, list, tuple)


class TooDeepError(ValueError):
    def __init__(self, max_depth: int) -> None:
        super().__init__(f"nested more than {max_depth} deep")


class DuplicateKeyError(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"the key {key!r} twice in one object")
        self.key = key


class YamlError(ValueError):
    """Its text may quote the document. `line` counts from 1, and is None if no line is at fault."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line

    def at(self, source: str) -> str:
        return f"{source}, line {self.line}: {self}." if self.line else f"{source}: {self}."


class DuplicateYamlKeyError(YamlError):
    """As a forgotten dash makes, which would replace one list item with the next."""


class YamlDocument(NamedTuple):
    value: Any
    lines: dict[Key, int]  # where each key and list item was written


def load_json(
    text: str,
    *,
    max_depth: int = MAX_DEPTH,
    allow_duplicate_keys: bool = False,
    parse_constant: Callable[[str], object] | None = None,
) -> Any:
    """Parse JSON, in whose strings a real line break or tab may stand for its escape.

    Raises JSONDecodeError, DuplicateKeyError, TooDeepError, or a plain ValueError for an integer
    with thousands of digits. `parse_constant` reads NaN and Infinity, as in `json.loads`.
    """
    try:
        value = json_decoder(allow_duplicate_keys, parse_constant).decode(text)
    except RecursionError:
        raise TooDeepError(max_depth) from None
    if may_be_too_deep(text, max_depth) and is_too_deep(value, max_depth):
        raise TooDeepError(max_depth)
    return value


@cache
def json_decoder(
    allow_duplicate_keys: bool = False, parse_constant: Callable[[str], object] | None = None
) -> json.JSONDecoder:
    """Return the decoder behind `load_json`, for callers that read one value of a longer text."""
    hook = None if allow_duplicate_keys else unique_keys
    return json.JSONDecoder(object_pairs_hook=hook, parse_constant=parse_constant, strict=False)


def unique_keys(pairs: Sequence[tuple[str, object]]) -> dict[str, object]:
    """An `object_pairs_hook` that raises DuplicateKeyError."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise DuplicateKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return members


def is_too_deep(value: object, max_depth: int = MAX_DEPTH) -> bool:
    """Return whether lists and objects nest more than `max_depth` deep. `[[1]]` is 2 deep."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(max_depth):
        if not level:
            return False
        groups = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for group in groups for item in group if isinstance(item, _CONTAINERS)]
    return bool(level)


def may_be_too_deep(text: str, max_depth: int = MAX_DEPTH) -> bool:
    """Counting brackets is far cheaper than walking the value, and clears most JSON."""
    return text.count("[") + text.count("{") > max_depth


def is_too_deep_json(text: str, max_depth: int = MAX_DEPTH) -> bool:
    """Check text that other code will parse. Any other fault in it is left to that code."""
    if not may_be_too_deep(text, max_depth):
        return False
    try:
        load_json(text, max_depth=max_depth, allow_duplicate_keys=True)
    except ValueError as error:
        return isinstance(error, TooDeepError)
    return False


def load_yaml(
    content: bytes | str, *, max_depth: int = MAX_DEPTH, max_values: int = 100_000
) -> YamlDocument:
    """Parse one YAML document, or raise YamlError. Bytes may be UTF-8 or UTF-16.

    An alias counts towards the limits as what it stands for, so a small file cannot grow huge.
    """
    lines: dict[Key, int] = {}
    try:
        loader = yaml.SafeLoader(content)
        if (root := loader.get_single_node()) is None:
            return YamlDocument(None, lines)
        for key, line in _key_lines(root, ()):
            if key in lines:
                raise DuplicateYamlKeyError(f"{dotted(key)} is given twice", line)
            if len(key) > max_depth:
                raise YamlError(f"the text may nest at most {max_depth} levels deep", line)
            if len(lines) == max_values:
                raise YamlError(f"the text may hold at most {max_values} values")
            lines[key] = line
        return YamlDocument(loader.construct_document(root), lines)
    except RecursionError:
        raise YamlError(f"the text may nest at most {max_depth} levels deep") from None
    except yaml.MarkedYAMLError as error:
        tabs = ". Indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        place = error.problem_mark.line + 1 if error.problem_mark else None
        raise YamlError(f"not valid YAML: {error.problem}{tabs}", place) from None
    except yaml.YAMLError as error:
        if getattr(error, "encoding", None) == "unicode":  # it decoded, but YAML forbids it
            raise YamlError("not valid YAML: it holds a control character") from None
        raise YamlError("not UTF-8 or UTF-16 text. Save it as UTF-8") from None
    except YamlError:
        raise
    except ValueError as error:  # such as the date 2024-13-01
        raise YamlError(f"not valid YAML: {error}") from None


def _key_lines(node: yaml.Node, parent: Key) -> Iterator[tuple[Key, int]]:
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            key = (*parent, name.value if isinstance(name, yaml.ScalarNode) else "?")
            yield key, name.start_mark.line + 1
            yield from _key_lines(value, key)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield (*parent, index), item.start_mark.line + 1
            yield from _key_lines(item, (*parent, index))


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def replace_surrogates(text: str, replacement: str = "?") -> str:
    """Replace halves of surrogate pairs. JSON can spell one, but UTF-8 and tokenizers cannot."""
    return text if text.isascii() else _SURROGATE.sub(replacement, text)
