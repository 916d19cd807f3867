"""Calling a user's function, inside a reward process."""

import inspect
import math
import os
import pickle
import reprlib
import traceback
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rollbook_core.errors import ConfigError
from rollbook_core.plugins import scripts
from rollbook_rewarder.isolated.child import EDITED, NOT_TOGETHER, describe
from rollbook_rewarder.isolated.signature import Shape, Signature
from rollbook_rewarder.isolated.source import Source
from rollbook_rewarder.isolated.surroundings import Surroundings, runs_leftover_code

Result = float | str | None  # text is an error
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
# Texts are cut by the parent, once it has hidden the keys in them.
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 100_000

_loaded: tuple[Source, Surroundings] | None = None


class Handler:
    """A call is the function's arguments, and the size of the group if it scores a whole one."""

    def __init__(
        self,
        name: str,
        fixed: dict[str, Any],
        timeout: float,
        versioned: bool,
        script: scripts.Script | None,
    ) -> None:
        global _loaded
        scripts.adopt(script)
        self._source, self._surroundings = _loaded = _loaded or (Source(name), Surroundings())
        found, is_registered = self._source.find(name)
        self._function, used = _instance(found, fixed) if inspect.isclass(found) else (found, ())
        reward_type = str(getattr(self._source.module, "REWARD_TYPE", ""))
        is_class = is_registered or inspect.isclass(found)
        self._signature = _signature(self._function, is_class, reward_type, used)
        passed = (key for key in fixed if key in self._signature.names or key not in used)
        self._fixed = {key: fixed[key] for key in passed}
        # In a returned dict, EasyR1 reads `overall` and verl `score`.
        is_easy_r1 = self._signature.shape in (Shape.RECORD, Shape.RECORDS)
        self._totals = ("overall", "score") if is_easy_r1 else ("score", "overall")
        self._timeout, self._versioned = timeout, versioned
        self._runner: Any = None
        self.is_spent = False
        self.facts = self._signature, None if versioned else self._source.digest(found, fixed)

    def __call__(self, calls: list[tuple[dict[str, Any], int | None]]) -> list[list[Result]]:
        begun = [(self._begin(arguments, size), size) for arguments, size in calls]
        if any(inspect.isawaitable(value) for value, _ in begun):
            import asyncio

            # One loop for the process's life, as a function may keep a client between calls.
            self._runner = self._runner or asyncio.Runner(loop_factory=self._surroundings.new_loop)
            results: list[list[Result]] = self._runner.run(self._finish(begun))
        else:
            results = [_results(value, size, self._totals) for value, size in begun]
        were_mixed = self._surroundings.was_disturbed and len(calls) > 1
        self._surroundings.restore()
        self.is_spent = runs_leftover_code()
        if were_mixed:
            raise ConfigError(NOT_TOGETHER)
        if self._source.has_changed and not self._versioned:
            raise ConfigError(EDITED)
        return results

    def _begin(self, arguments: dict[str, Any], size: int | None) -> Any:
        # Calls, and the rows of a group, arrive sharing their task's columns.
        arguments = {
            name: [*map(_copy, value)] if size and isinstance(value, list) else _copy(value)
            for name, value in arguments.items()
        }
        if self._signature.shape is Shape.GROUP:
            state = SimpleNamespace(global_step=arguments.get("trainer_state"))
            extras = {"trainer_state": state, "log_metric": _discard, "log_extra": _discard}
            arguments |= {
                name: each for name, each in extras.items() if self._signature.accepts(name)
            }
        try:
            returned = self._function(**arguments | _copy(self._fixed))
        except BaseException as error:  # noqa: BLE001 - it may raise anything
            returned = error
        return self._after_call(self._total_of(returned))

    def _total_of(self, returned: Any) -> Any:
        """verl's own scorers return a tuple that begins with the score."""
        is_verl = self._signature.subject in ("solution_str", "model_output")
        return returned[0] if is_verl and isinstance(returned, tuple) and returned else returned

    async def _finish(self, begun: list[tuple[Any, int | None]]) -> list[list[Result]]:
        import asyncio

        async def one(value: Awaitable[Any] | Any, size: int | None) -> list[Result]:
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    if inspect.isawaitable(value):
                        value = await self._awaited(value)
            except BaseException as error:  # noqa: BLE001
                late = TimeoutError(f"no result in {self._timeout:g} s")
                value = late if deadline.expired() else error
            return _results(value, size, self._totals)

        return await asyncio.gather(*(one(value, size) for value, size in begun))

    async def _awaited(self, value: Awaitable[Any]) -> Any:
        try:
            return self._after_call(await value)
        except BaseException as error:
            self._after_call(error)
            raise

    def _after_call(self, returned: Any) -> Any:
        if os.getpid() == self._surroundings.pid:
            self._surroundings.reopen_streams()
            return returned
        # A forked copy that comes back from the function ends as a program would.
        code = returned.code if isinstance(returned, SystemExit) else None
        if isinstance(returned, BaseException) and not isinstance(returned, SystemExit):
            code = 1
        self._surroundings.flush()
        os._exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def _instance(kind: type, options: dict[str, Any]) -> tuple[Callable[..., Any], tuple[str, ...]]:
    """Make a reward class's instance as ms-swift does. Also return the options that it took."""
    parameters = inspect.signature(kind).parameters
    arguments = {name: value for name, value in options.items() if name in parameters}
    used = tuple(arguments)
    if "args" in parameters and parameters["args"].kind in _NAMED and "args" not in options:
        arguments["args"] = SimpleNamespace(**options)
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise ConfigError(f"{kind.__name__}: {error}. Give it in the entry's `options`.") from None
    if not callable(instance := kind(**arguments)):
        raise ConfigError(f"the class {kind.__name__} has no __call__ method.")
    return instance, used


def _signature(
    function: Callable[..., Any], is_class: bool, reward_type: str, used: tuple[str, ...]
) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    needed = [p for p in parameters if p.default is p.empty]
    names = tuple(p.name for p in parameters if p.kind in _NAMED)
    is_orm = any(base.__name__ in ("ORM", "AsyncORM") for base in type(function).__mro__)
    return Signature(
        names,
        required=tuple(p.name for p in needed if p.kind in _NAMED),
        positional_only=tuple(p.name for p in needed if p.kind is p.POSITIONAL_ONLY),
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        is_swift=is_orm or (is_class and "prompts" not in names),  # only TRL gives `prompts`
        reward_type=reward_type,
        used_options=used,
    )


def _copy(value: Any) -> Any:
    return value if isinstance(value, str | int | None) else pickle.loads(pickle.dumps(value))


def _results(returned: Any, size: int | None, totals: tuple[str, ...]) -> list[Result]:
    if isinstance(returned, BaseException):
        frames = [f for f in traceback.extract_tb(returned.__traceback__) if f.filename != __file__]
        where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        return [describe(returned) + where] * (size or 1)
    if size is None:
        return [_result(returned, totals)]
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple):
        return [f"returned {_BRIEF.repr(returned)}, not a list of scores"] * size
    if len(values) != size:
        return [f"returned {len(values)} scores for {size} completions"] * size
    return [_result(value, totals) for value in values]


def _result(value: Any, totals: tuple[str, ...]) -> Result:
    if isinstance(value, Mapping):
        value = next((value[key] for key in totals if key in value), value)
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    return number if math.isfinite(number) else f"returned {_BRIEF.repr(value)}, not a number"


def _discard(*_: Any, **__: Any) -> None:
    """TRL hands functions two loggers, which some call unconditionally."""
