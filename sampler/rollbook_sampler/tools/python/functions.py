"""Plain Python functions as tools.

A function's signature and docstring become a pydantic model. That gives the JSON schema which the
model is shown, and converts a call's arguments to the declared types. Whatever the function returns
becomes text and images.
"""

import asyncio
import inspect
import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import docstring_parser
from PIL import Image
from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from rollbook_core.errors import ConfigError, first_line
from rollbook_sampler.tools.python.threads import call_off_the_loop
from rollbook_sampler.tools.tool import (
    Arguments,
    CallError,
    JsonSchema,
    Tool,
    ToolImage,
    ToolOutput,
    as_text,
    timed_out,
)


class Function:
    def __init__(self, function: Callable[..., object], timeout: float) -> None:
        self._function, self._timeout = function, timeout
        self._signature = signature_of(function)

    def as_tool(self, server: str, name: str | None = None) -> Tool:
        if (name := name or _name_of(self._function)) == "<lambda>":
            raise ConfigError("A lambda has no name to give a tool. Define it with `def`.")
        return Tool(server, name, self._signature.description, self._signature.parameters, self)

    async def call(self, tool: Tool, arguments: Arguments) -> ToolOutput:
        # A task of its own, so that the deadline holds even if the function ignores cancellation.
        task = asyncio.create_task(self._run(self._signature.convert(arguments)))
        try:
            finished, _ = await asyncio.wait([task], timeout=self._timeout)
        finally:
            task.cancel()
            await asyncio.sleep(0)  # so that a stuck thread is given up before the next call
        if not finished:
            raise timed_out(self._timeout)
        if isinstance(outcome := task.result(), CallError):
            raise outcome
        return outcome

    async def _run(self, arguments: Arguments) -> ToolOutput | CallError:
        try:
            return _output(await call_off_the_loop(partial(self._function, **arguments)))
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # noqa: BLE001
            return CallError(type(error).__name__, str(error))


def _output(value: object) -> ToolOutput:
    parts = value if isinstance(value, list | tuple) else [value]
    images = [_image(part) for part in parts if isinstance(part, ToolImage | Image.Image)]
    if not images:
        return ToolOutput(_text(value))
    texts = [_text(part) for part in parts if not isinstance(part, ToolImage | Image.Image)]
    return ToolOutput("\n".join(texts), tuple(images))


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    plain = to_jsonable_python(
        value, fallback=lambda v: v.tolist() if hasattr(v, "tolist") else str(v)
    )
    return as_text(plain)


def _image(image: ToolImage | Image.Image) -> ToolImage:
    if isinstance(image, ToolImage):
        return image
    encoded = io.BytesIO()
    (image if image.mode in ("RGB", "RGBA", "L") else image.convert("RGB")).save(encoded, "PNG")
    return ToolImage("image/png", encoded.getvalue())


class _WithoutTitles(GenerateJsonSchema):
    """A title repeats the name, at the cost of tokens in every prompt."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class Signature:
    def __init__(self, function: Callable[..., object]) -> None:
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
        self.parameters: JsonSchema = {"type": "object", **schema}

    def convert(self, arguments: Arguments) -> Arguments:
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


_functions: WeakKeyDictionary[object, Signature] = WeakKeyDictionary()
_methods: WeakKeyDictionary[object, Signature] = WeakKeyDictionary()


def signature_of(function: Callable[..., object]) -> Signature:
    """Every episode binds an environment's methods anew, so they share their function's entry."""
    cache, key = _functions, function
    if inspect.ismethod(function):
        cache, key = _methods, function.__func__
    with suppress(KeyError, TypeError):  # not every callable can be a key
        return cache[key]
    try:
        signature = Signature(function)
    except Exception as error:  # annotations are the user's code, and may raise anything
        cause = first_line(error).split(". ")[0]
        raise ConfigError(
            f"The function {_name_of(function)} cannot be a tool: {cause}. "
            "It needs named parameters, of types that JSON can express."
        ) from error
    with suppress(TypeError):
        cache[key] = signature
    return signature


def _name_of(function: Callable[..., object]) -> str:
    named = function if hasattr(function, "__name__") else _unwrapped(function)
    return getattr(named, "__name__", type(named).__name__)


def _unwrapped(function: Callable[..., object]) -> Callable[..., object]:
    return function.func if isinstance(function, partial) else function


def _field(parameter: inspect.Parameter, note: str | None) -> tuple[object, object]:
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    described: dict[str, Any] = {"description": " ".join(note.split())} if note else {}
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[annotation, Field(alias=parameter.name, **described)], default
