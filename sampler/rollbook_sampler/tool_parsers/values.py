"""Giving an argument that is written as bare text the type that the tool's schema asks for.

In XML formats `21` may be a number or a string, and only the schema tells. Text that is not of the
type asked for stays text, so that the tool's own check tells the model what is wrong.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress

from rollbook_sampler.tool_parsers.base import Schema
from rollbook_sampler.tool_parsers.pythonic import read_literal
from rollbook_sampler.tool_parsers.reading import CharacterBudget, decode, end_of_bracket

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def types_of(parameters: Schema, name: str) -> set[str]:
    """Return the JSON types that an argument may have: none, if the schema does not say."""
    properties = parameters.get("properties")
    others = parameters.get("additionalProperties")
    schema = properties.get(name, others) if isinstance(properties, Mapping) else others
    return set(_types(schema, parameters, set()))


def typed(text: str, types: set[str], budget: CharacterBudget) -> object:
    if types == {"string"}:
        return text
    try:
        value = _decoded(text.strip(), budget)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    kind = _TYPE_NAMES[type(value)]
    if kind == "string":
        return text
    if not types or kind in types or (kind == "integer" and "number" in types):
        return value
    if isinstance(value, float) and value.is_integer() and "integer" in types:
        return int(value)
    # Models write null for an optional argument, whether or not its schema allows that.
    return None if value is None and "string" not in types else text


def _decoded(text: str, budget: CharacterBudget) -> object:
    """Read JSON, or Python's spelling, in which some templates write `True` or a list."""
    if text.startswith(("[", "{")):
        end_of_bracket(text, 0)
    with suppress(ValueError):
        return decode(text)
    if (text in ("True", "False", "None") or text.startswith(("[", "{"))) and budget.spend(text):
        return read_literal(text)
    raise ValueError("it is neither")


def _types(schema: object, root: Schema, followed: set[str]) -> Iterator[str]:
    if not isinstance(schema, Mapping):
        return
    if schema.get("nullable"):
        yield "null"
    if declared := schema.get("type"):
        yield from map(str, declared if isinstance(declared, list) else [declared])
        return
    values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
    yield from (_TYPE_NAMES[type(value)] for value in values)
    for key in ("anyOf", "oneOf", "allOf"):
        for choice in _listed(schema, key):
            yield from _types(choice, root, followed)
    if isinstance(path := schema.get("$ref"), str) and path not in followed:
        followed.add(path)
        target: object = root
        for key in path.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        yield from _types(target, root, followed)


def _listed(schema: Schema, key: str) -> list[object]:
    return value if isinstance(value := schema.get(key), list) else []
