"""JSON schemas as agents really send them, made fit for a grammar.

Generators write "no limit" as the largest integer, and a grammar unrolls a count in the sampler's
memory. So bounds that no reply would meet are taken out before anything is compiled.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher

from rollbook_core.errors import GrammarError

Schema = dict[str, Any]

MAX_COUNT = 1000  # of the items, properties or characters that one bound may name
MAX_COUNTS = 50_000  # of all a schema's bounds together
_LARGEST_NUMBER = 2**53
_COUNTS = ("Items", "Length", "Properties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames")
_COMBINED = ("anyOf", "oneOf", "allOf")


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Apply a change to a schema and to every schema within it."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    changed = change(dict(schema))
    for key, value in changed.items():
        if key in _MAPS and isinstance(value, Mapping):
            changed[key] = {name: rewritten(each, change) for name, each in value.items()}
        elif key in _NESTED or key in _COMBINED:
            changed[key] = rewritten(value, change)
    return changed


def enforceable(schema: Mapping[str, Any], *, strict: bool = False) -> Schema:
    """Return the schema without huge bounds, and unless `strict` without unreadable patterns."""
    counted = 0

    def change(each: Schema) -> Schema:
        nonlocal counted
        each = {key: value for key, value in each.items() if value is not None or key == "const"}
        for what in _COUNTS:
            if each.get(f"min{what}", 0) > MAX_COUNT:
                raise GrammarError(f"min{what} is over {MAX_COUNT}")
            if each.get(f"max{what}", 0) > MAX_COUNT:
                del each[f"max{what}"]
            counted += max(0, each.get(f"min{what}", 0), each.get(f"max{what}", 0))
        if counted > MAX_COUNTS:
            raise GrammarError(f"its bounds on lengths add up to over {MAX_COUNTS:,}")
        for key in _BOUNDS:
            if abs(each.get(key, 0)) > _LARGEST_NUMBER:
                del each[key]
        if each.get("type") == "any":
            del each["type"]
        if "pattern" in each and not strict and not _is_readable(each["pattern"]):
            del each["pattern"]
        return each

    result: Schema = rewritten(schema, change)
    return result


def standalone(part: Schema, root: Schema) -> Schema:
    """Return a part of a schema as a schema of its own, whose references still lead to `root`."""

    def move(each: Schema) -> Schema:
        path = each.get("$ref", "")
        return each | {"$ref": f"#/$defs/root{path[1:]}"} if path.startswith("#") else each

    if '"$ref"' not in json.dumps(part):
        return part
    moved: Schema = rewritten(part, move) | {"$defs": {"root": rewritten(root, move)}}
    return moved


def alternatives(schema: object, root: Schema, depth: int = 0) -> list[Schema]:
    """Return plain schemas, of which a value must fit one. None refers to or combines others."""
    if depth > 16:
        raise GrammarError("its references and combinations are nested more than 16 deep")
    own = dict(schema) if isinstance(schema, Mapping) else {}
    choices = [own.pop(key) for key in ("anyOf", "oneOf") if key in own]
    choices += [[each] for each in own.pop("allOf", ())]
    if "$ref" in own:
        choices.append([_target(own.pop("$ref"), root)])
    if isinstance(own.get("type"), list) and "enum" not in own:
        choices.append([{"type": kind} for kind in own.pop("type")])
    found = [own]
    for choice in choices:
        others = [plain for each in choice for plain in alternatives(each, root, depth + 1)]
        if len(found) * len(others) > MAX_COUNT:
            raise GrammarError(f"one of its values has over {MAX_COUNT} alternatives")
        found = [_merged(one, other) for one in found for other in others]
    return found


def _merged(one: Schema, other: Schema) -> Schema:
    both = other | one
    if "properties" in one and "properties" in other:
        both["properties"] = one["properties"] | other["properties"]
    if "required" in one and "required" in other:
        both["required"] = list(dict.fromkeys(one["required"] + other["required"]))
    return both


def _target(path: str, root: Schema) -> object:
    if not path.startswith("#"):
        raise GrammarError(f"{path[:100]} is outside the schema")
    target: Any = root
    for step in path.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target[int(key) if isinstance(target, list) else key]
    return target


def _is_readable(pattern: str) -> bool:
    """Looking ahead or back, for one, is beyond a grammar."""
    source = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    return not LLMatcher.validate_grammar(source)
