"""Calling a user's function, inside a reward process."""

import functools
import hashlib
import inspect
import math
import reprlib
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rollbook_core.plugins import load_function
from rollbook_rewarder.isolated.child import describe

Result = float | str | None  # text is an error
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Handler:
    """A call is the function's arguments, and the size of the group if it scores a whole one."""

    def __init__(self, name: str, fixed: dict[str, Any], timeout: float, versioned: bool) -> None:
        self._function, self._fixed, self._timeout = load_function(name), fixed, timeout
        self._runner: Any = None
        parameters = inspect.signature(self._function).parameters.values()
        needed = [p for p in parameters if p.default is p.empty]
        self._names = [p.name for p in parameters if p.kind in _NAMED]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.facts = {
            "names": self._names,
            "required": [p.name for p in needed if p.kind in _NAMED],
            "positional": [p.name for p in needed if p.kind is p.POSITIONAL_ONLY],
            "takes_any": self._takes_any,
            "is_async": any(
                map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))
            ),
            "source": None if versioned else _source_digest(name, self._function),
        }

    def __call__(self, calls: list[tuple[dict[str, Any], int | None]]) -> list[list[Result]]:
        returned = [self._begin(arguments, size) for arguments, size in calls]
        if any(map(inspect.isawaitable, returned)):
            import asyncio

            # One loop for the process's life, as a function may keep a client between calls.
            self._runner = self._runner or asyncio.Runner()
            returned = self._runner.run(self._finish(returned))
        return [_results(value, size) for value, (_, size) in zip(returned, calls, strict=True)]

    def _begin(self, arguments: dict[str, Any], size: int | None) -> Any:
        if size is not None:
            state = SimpleNamespace(global_step=arguments["trainer_state"])
            arguments |= {"trainer_state": state, "log_metric": _discard, "log_extra": _discard}
        arguments |= self._fixed
        if not self._takes_any:
            arguments = {name: arguments[name] for name in self._names if name in arguments}
        try:
            return self._function(**arguments)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - it may raise anything
            return error

    async def _finish(self, returned: list[Any]) -> list[Any]:
        import asyncio

        async def one(value: Any) -> Any:
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    return await value if inspect.isawaitable(value) else value
            except (Exception, SystemExit, asyncio.CancelledError) as error:  # noqa: BLE001
                late = TimeoutError(f"no result in {self._timeout:g} s")
                return late if deadline.expired() else error

        return await asyncio.gather(*map(one, returned))


def _results(returned: Any, size: int | None) -> list[Result]:
    if isinstance(returned, BaseException):
        frames = traceback.extract_tb(returned.__traceback__)[1:]
        where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        return [describe(returned) + where] * (size or 1)
    if size is None:
        return [_result(returned)]
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple):
        return [f"returned {reprlib.repr(returned)}, not a list of scores"] * size
    if len(values) != size:
        return [f"returned {len(values)} scores for {size} completions"] * size
    return [_result(value) for value in values]


def _result(value: Any) -> Result:
    if isinstance(value, Mapping) and "score" in value:
        value = value["score"]
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    return number if math.isfinite(number) else f"returned {reprlib.repr(value)}, not a number"


def _source_digest(name: str, function: Any) -> str:
    """Digest the file that is named and the one that defines the function, helpers included."""
    while isinstance(function, functools.partial):
        function = function.func
    source = name.rpartition(":")[0]
    named = source if source.endswith(".py") else getattr(sys.modules[source], "__file__", None)
    home = sys.modules.get(getattr(inspect.unwrap(function), "__module__", None) or "")
    digest = hashlib.sha256()
    for file in filter(None, (named, getattr(home, "__file__", None))):
        digest.update(Path(file).expanduser().read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def _discard(*_: Any, **__: Any) -> None:
    """TRL hands functions two loggers, which some call unconditionally."""
