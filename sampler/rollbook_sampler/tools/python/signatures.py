"""A Python function's description and JSON schema, from its signature and docstring."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import docstring_parser
from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from rollbook_core.errors import ConfigError, first_line
from rollbook_sampler.tools.tool import CallError


class _WithoutTitles(GenerateJsonSchema):
    """A title repeats the name, at the cost of tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        docstring = docstring_parser.parse(inspect.getdoc(_unwrapped(function)) or "")
        self.description = (docstring.description or "").strip()
        notes = {param.arg_name: param.description for param in docstring.params}
        given = inspect.signature(function, eval_str=True).parameters.values()
        # What a partial has fixed, a key perhaps, is not for the model to see or change.
        fixed = function.keywords if isinstance(function, partial) else {}
        named = [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if positional := [p.name for p in named if p.kind is p.POSITIONAL_ONLY]:
            raise TypeError(f"{positional[0]} is positional-only, and a model names its arguments")
        # Fields get neutral names, as a parameter may be called `schema`, `copy` or `_id`.
        self._parameters = {f"p{i}": p for i, p in enumerate(named) if p.name not in fixed}
        fields: dict[str, Any] = {
            key: _field(p, notes.get(p.name)) for key, p in self._parameters.items()
        }
        takes_more = any(p.kind is p.VAR_KEYWORD for p in given) and not fixed
        config = ConfigDict(extra="allow" if takes_more else "forbid", coerce_numbers_to_str=True)
        self._model = create_model("Arguments", __config__=config, **fields)
        schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        del schema["title"], schema["additionalProperties"]
        self.parameters: dict[str, Any] = {"type": "object", **schema}

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments as the types that the function declares."""
        try:
            values = self._model.model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise CallError("invalid arguments", "; ".join(problems)) from None
        return (values.model_extra or {}) | {
            p.name: getattr(values, key)
            for key, p in self._parameters.items()
            if p.name in arguments or isinstance(p.default, FieldInfo)
        }


_functions: WeakKeyDictionary[Any, Signature] = WeakKeyDictionary()
_methods: WeakKeyDictionary[Any, Signature] = WeakKeyDictionary()


def signature_of(function: Callable[..., Any]) -> Signature:
    """Every episode binds an environment's methods anew, so they share their function's entry."""
    cache, key = (
        (_methods, function.__func__) if inspect.ismethod(function) else (_functions, function)
    )
    with suppress(KeyError, TypeError):  # not every callable can be a key
        return cache[key]
    try:
        signature = Signature(function)
    except Exception as error:  # annotations are the user's code, and may raise anything
        cause = first_line(error).split(". ")[0]
        raise ConfigError(
            f"The function {name_of(function)} cannot be a tool: {cause}. "
            "It needs named parameters, of types that JSON can express."
        ) from error
    with suppress(TypeError):
        cache[key] = signature
    return signature


def name_of(function: Callable[..., Any]) -> str:
    named = function if hasattr(function, "__name__") else _unwrapped(function)
    return getattr(named, "__name__", type(named).__name__)


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, partial) else function


def _field(parameter: inspect.Parameter, note: str | None) -> tuple[Any, Any]:
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    described: dict[str, Any] = {"description": " ".join(note.split())} if note else {}
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[annotation, Field(alias=parameter.name, **described)], default
