"""Calling a user's function, and turning whatever it returns or raises into results."""

import inspect
import math
import os
import pickle
import reprlib
import traceback
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from rollbook_core.errors import TRACEBACK, ConfigError
from rollbook_core.plugins import scripts
from rollbook_rewarder.isolated.child.call_log import CallLog
from rollbook_rewarder.isolated.child.main import RewardHandler, describe_error
from rollbook_rewarder.isolated.child.process_state import ProcessState, runs_leftover_code
from rollbook_rewarder.isolated.child.source import UserSource
from rollbook_rewarder.isolated.protocol import CANNOT_OVERLAP, FILES_CHANGED, FunctionCall, Result
from rollbook_rewarder.isolated.signature import BY_KEYWORD, FunctionInfo, Shape, read_signature

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
# Texts are cut by the parent, once it has hidden the keys in them.
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 100_000

_shared: tuple[UserSource, ProcessState] | None = None  # by all the functions of the one file


class Handler(RewardHandler):
    def __init__(
        self,
        name: str,
        options: dict[str, object],
        timeout: float,
        has_fixed_version: bool,
        script: scripts.Script | None,
    ) -> None:
        global _shared
        scripts.adopt(script)
        if _shared is None:
            _shared = UserSource(name), ProcessState()
        self._source, self._state = _shared
        self._timeout = timeout
        self._has_fixed_version = has_fixed_version
        self._runner: asyncio.Runner | None = None

        found, is_registered = self._source.find(name)
        self._function = found
        constructor_options: tuple[str, ...] = ()
        if inspect.isclass(found):
            self._function, constructor_options = _instantiate(found, options)
        self._signature = read_signature(
            self._function,
            is_class=is_registered or inspect.isclass(found),
            reward_type=str(getattr(self._source.module, "REWARD_TYPE", "")),
            constructor_options=constructor_options,
        )
        self._options = {
            key: value
            for key, value in options.items()
            if key in self._signature.names or key not in constructor_options
        }
        # In a returned dict, EasyR1 reads `overall` and verl `score`.
        is_easy_r1 = self._signature.shape in (Shape.RECORD, Shape.RECORDS)
        self._score_keys = ("overall", "score") if is_easy_r1 else ("score", "overall")
        digest = None if has_fixed_version else self._source.digest(name, found, options)
        self.info = FunctionInfo(self._signature, digest)

    def __call__(self, calls: list[FunctionCall]) -> list[list[Result]]:
        logs = [CallLog(call.group_size or 1) for call in calls]
        begun = [(self._call(*each), each[0].group_size) for each in zip(calls, logs, strict=True)]
        if any(inspect.isawaitable(value) for value, _ in begun):
            import asyncio

            # One loop for the process's life, as a function may keep a client between calls.
            self._runner = self._runner or asyncio.Runner(loop_factory=self._state.new_loop)
            results = self._runner.run(self._await_all(begun))
        else:
            results = [_results(value, size, self._score_keys) for value, size in begun]
        have_interfered = self._state.was_disturbed and len(calls) > 1
        self._state.restore()
        self.needs_restart = runs_leftover_code()
        if have_interfered:
            raise ConfigError(CANNOT_OVERLAP)
        if self._source.has_changed and not self._has_fixed_version:
            raise ConfigError(FILES_CHANGED)
        return [log.added_to(each) for log, each in zip(logs, results, strict=True)]

    def _call(self, call: FunctionCall, log: CallLog) -> object:
        """Return what the function returned or raised."""
        # Calls, and the rows of a group, arrive sharing their task's columns.
        arguments: dict[str, object] = {}
        for name, value in call.arguments.items():
            if call.group_size and isinstance(value, list):
                arguments[name] = [_copy(row) for row in value]
            else:
                arguments[name] = _copy(value)
        if self._signature.shape is Shape.GROUP:
            state = SimpleNamespace(global_step=arguments.get("trainer_state"))
            extras = {"trainer_state": state, "log_metric": log.metric, "log_extra": log.extra}
            arguments |= {key: each for key, each in extras.items() if self._signature.accepts(key)}
        try:
            returned = self._function(**arguments | _copy(self._options))
        except BaseException as error:  # noqa: BLE001 - it may raise anything
            returned = error
        # verl's own scorers return a tuple that begins with the score.
        is_verl = self._signature.subject in ("solution_str", "model_output")
        if is_verl and isinstance(returned, tuple) and returned:
            returned = returned[0]
        self._after_call(returned)
        return returned

    async def _await_all(self, begun: list[tuple[object, int | None]]) -> list[list[Result]]:
        import asyncio

        async def finish(value: object, group_size: int | None) -> list[Result]:
            try:
                async with asyncio.timeout(self._timeout) as deadline:
                    if inspect.isawaitable(value):
                        value = await self._await(value)
            except BaseException as error:  # noqa: BLE001 - it may raise anything
                late = TimeoutError(f"no result in {self._timeout:g} s")
                value = late if deadline.expired() else error
            return _results(value, group_size, self._score_keys)

        return await asyncio.gather(*(finish(value, size) for value, size in begun))

    async def _await(self, value: Awaitable[object]) -> object:
        try:
            returned = await value
        except BaseException as error:
            self._after_call(error)
            raise
        self._after_call(returned)
        return returned

    def _after_call(self, returned: object) -> None:
        if os.getpid() == self._state.pid:
            self._state.reopen_streams()
            return
        # A forked copy that comes back from the function ends as a program would.
        self._state.flush()
        os._exit(_exit_code(returned))


def _exit_code(returned: object) -> int:
    if not isinstance(returned, SystemExit):
        return 1 if isinstance(returned, BaseException) else 0
    if isinstance(returned.code, int):
        return returned.code & 0xFF
    return 0 if returned.code is None else 1


def _instantiate(
    cls: type, options: dict[str, object]
) -> tuple[Callable[..., object], tuple[str, ...]]:
    """Make a reward class's instance as ms-swift does. Also return the options that it took."""
    parameters = inspect.signature(cls).parameters
    arguments = {name: value for name, value in options.items() if name in parameters}
    taken = tuple(arguments)
    if "args" in parameters and parameters["args"].kind in BY_KEYWORD and "args" not in options:
        arguments["args"] = SimpleNamespace(**options)
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        raise ConfigError(f"{cls.__name__}: {error}. Give it in the entry's `options`.") from None
    if not callable(instance := cls(**arguments)):
        raise ConfigError(f"the class {cls.__name__} has no __call__ method.")
    return instance, taken


def _copy(value: T) -> T:
    return value if isinstance(value, str | int | None) else pickle.loads(pickle.dumps(value))


def _results(returned: object, group_size: int | None, score_keys: tuple[str, ...]) -> list[Result]:
    if isinstance(returned, BaseException):
        return [_with_traceback(returned)] * (group_size or 1)
    if group_size is None:
        return [_result(returned, score_keys)]
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple):
        return [f"returned {_BRIEF.repr(returned)}, not a list of scores"] * group_size
    if len(values) != group_size:
        return [f"returned {len(values)} scores for {group_size} completions"] * group_size
    return [_result(value, score_keys) for value in values]


def _with_traceback(error: BaseException) -> str:
    """The lines of source are left out: errors are stored, and a line may spell out a key."""
    report = traceback.TracebackException.from_exception(error, lookup_lines=False, compact=True)
    parts = [report]
    for part in parts:
        frames = [(f.filename, f.lineno, f.name, "") for f in part.stack if f.filename != __file__]
        part.stack = traceback.StackSummary.from_list(frames)  # type: ignore[arg-type]
        parts += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    if not report.stack:
        return describe_error(error)
    last = report.stack[-1]
    where = f" ({Path(last.filename).name}, line {last.lineno})"
    text = "".join(report.format()).removeprefix(TRACEBACK.lstrip()).rstrip()
    return describe_error(error) + where + TRACEBACK + text


def _result(value: Any, score_keys: tuple[str, ...]) -> Result:
    if isinstance(value, Mapping):
        value = next((value[key] for key in score_keys if key in value), value)
    if value is None:
        return None
    if math.isfinite(number := _number(value)):
        return number
    listed = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(listed, list) and listed:
        by_turn = [None if each is None else _number(each) for each in listed]
        if math.isfinite(sum(each or 0 for each in by_turn)):
            return by_turn
    return f"returned {_BRIEF.repr(value)}, not a number"


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.nan
