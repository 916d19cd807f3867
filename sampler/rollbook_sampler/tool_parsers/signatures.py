"""A tool's JSON schema as one line of Python, which a small model reads more easily."""

import json
from collections.abc import Mapping
from typing import Any

_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
    "null": "None",
}


def signature(function: Mapping[str, Any]) -> str:
    parameters = function.get("parameters") or {}
    required = parameters.get("required") or ()
    properties = {
        name: schema if isinstance(schema, dict) else {}  # `true` is a schema too
        for name, schema in (parameters.get("properties") or {}).items()
    }
    arguments = (_argument(name, schema, name in required) for name, schema in properties.items())
    notes = [function.get("description") or ""]
    notes += [f"({n}: {s['description']})" for n, s in properties.items() if s.get("description")]
    about = " ".join(" ".join(notes).split())
    return f"{function['name']}({', '.join(arguments)})" + (f": {about}" if about else "")


def _argument(name: str, schema: Mapping[str, Any], required: bool) -> str:
    text = f"{name}: {kind}" if (kind := _type(schema)) else name
    if required:
        return text
    return f"{text} = {_literal(schema['default']) if 'default' in schema else '...'}"


def _type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return ""
    if choices := schema.get("enum"):
        return " | ".join(map(_literal, choices))
    kind = schema.get("type")
    if isinstance(kind, list):
        return " | ".join(_type(schema | {"type": each}) for each in kind)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(_type(each) or "Any" for each in options)
    if kind == "array" and (items := _type(schema.get("items"))):
        return f"list[{items}]"
    if fields := schema.get("properties"):
        pairs = (f"{_literal(name)}: {_type(each) or 'Any'}" for name, each in fields.items())
        return f"{{{', '.join(pairs)}}}"
    return _TYPES.get(str(kind), "")


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
