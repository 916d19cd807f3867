"""Telling a Python caller of each step and evaluation, and letting it stop the run."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal

from rollbook_core.errors import ConfigError
from rollbook_storage.queries import curves, reports
from rollbook_storage.store import Run

_OF_A_STEP = ("loss", "trained_tokens", "max_staleness", "seconds")


@dataclass(frozen=True)
class Event:
    """A step that was trained, or an evaluation of one held-out set that was finished."""

    kind: Literal["step", "eval"]
    run: str
    step: int
    metrics: dict[str, float]
    eval_set: str | None
    _caller: "Caller" = field(repr=False, compare=False)

    def stop(self, reason: str = "stopped by a callback") -> None:
        """Have the run save a checkpoint and stop."""
        self._caller.stop_reason = self._caller.stop_reason or str(reason) or "stopped"


Callback = Callable[[Event], object]


class Caller:
    """The program that waits in `rollbook.train` or `rollbook.evaluate`."""

    def __init__(self, callbacks: Sequence[Callback] = ()) -> None:
        self._callbacks = callbacks
        self._step = 0
        self._evals: set[int] = set()
        self.stop_reason: str | None = None
        self.was_signalled = False
        self.error: BaseException | None = None  # raised once the checkpoint is saved

    def start_at_present(self, run: Run) -> None:
        """What a resumed run did earlier is not reported again."""
        if self._callbacks:
            self._step = reports.progress(run).step
            self._evals = {line["eval_id"] for line in reports.evals(run)}

    def report_news(self, run: Run) -> None:
        if not self._callbacks:
            return
        # In this order, so that no evaluation comes before its step.
        evaluations = reports.evals(run, known=self._evals)
        for line in reports.steps(run, after=self._step):
            values = {name: line[name] for name in _OF_A_STEP}
            values |= reports.step_metrics(run, line["step"])
            self._step = line["step"]
            self._report(Event("step", run.name, self._step, _present(values), None, self))
        for line in evaluations:
            found = curves.metrics_of(run, line["eval_id"])
            values = {name: metric.value for name, metric in found.items()}
            self._evals.add(line["eval_id"])
            event = Event("eval", run.name, line["step"], _present(values), line["eval_set"], self)
            self._report(event)

    def _report(self, event: Event) -> None:
        if self.error:
            return
        try:
            for callback in self._callbacks:
                callback(event)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - it is raised again later
            self.error = error
            event.stop(f"a callback raised {type(error).__name__}")


def _present(values: dict[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None}


_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def current_caller() -> Caller:
    return _caller.get() or Caller()


@contextmanager
def calling_back(callbacks: Callback | Sequence[Callback]) -> Iterator[None]:
    """On leaving, raise what was put off for the sake of a checkpoint: an error, or a signal."""
    callbacks = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    for callback in callbacks:
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise ConfigError(f"callbacks: {callback!r} must be a plain function of one event.")
        try:
            inspect.signature(callback).bind(None)
        except TypeError:
            raise ConfigError(f"callbacks: {callback!r} must take one event.") from None
        except ValueError:  # as for `print`, which shows no signature
            pass
    caller = Caller(callbacks)
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)
    if caller.was_signalled:
        raise KeyboardInterrupt("A signal stopped the run.") from caller.error
    if caller.error:
        raise caller.error
