"""Plain Python functions as tools."""

import asyncio
import io
from collections.abc import Callable
from functools import partial
from typing import Any

from PIL import Image
from pydantic_core import to_jsonable_python

from rollbook_core.errors import ConfigError
from rollbook_sampler.tools.python.signatures import name_of, signature_of
from rollbook_sampler.tools.python.threads import call_off_the_loop
from rollbook_sampler.tools.results import ToolImage, json_text
from rollbook_sampler.tools.tool import CallError, Reply, Tool, timed_out


class Function:
    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self._function, self._timeout = function, timeout
        self._signature = signature_of(function)

    def as_tool(self, server: str, name: str | None = None) -> Tool:
        if (name := name or name_of(self._function)) == "<lambda>":
            raise ConfigError("A lambda has no name to give a tool. Define it with `def`.")
        return Tool(server, name, self._signature.description, self._signature.parameters, self)

    async def call(self, tool: Tool, arguments: dict[str, Any]) -> Reply:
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

    async def _run(self, arguments: dict[str, Any]) -> Reply | CallError:
        try:
            return _reply(await call_off_the_loop(partial(self._function, **arguments)))
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # noqa: BLE001
            return CallError(type(error).__name__, str(error))


def _reply(value: Any) -> Reply:
    parts = value if isinstance(value, list | tuple) else [value]
    images = [_image(part) for part in parts if isinstance(part, ToolImage | Image.Image)]
    if not images:
        return Reply(_text(value))
    texts = [_text(part) for part in parts if not isinstance(part, ToolImage | Image.Image)]
    return Reply("\n".join(texts), tuple(images))


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    plain = to_jsonable_python(
        value, fallback=lambda v: v.tolist() if hasattr(v, "tolist") else str(v)
    )
    return plain if isinstance(plain, str) else json_text(plain)


def _image(image: ToolImage | Image.Image) -> ToolImage:
    if isinstance(image, ToolImage):
        return image
    encoded = io.BytesIO()
    (image if image.mode in ("RGB", "RGBA", "L") else image.convert("RGB")).save(encoded, "PNG")
    return ToolImage("image/png", encoded.getvalue())
