"""The process that holds the tests and gives the verdict.

It reads its job from standard input, and prints `started` just before any of the model's code runs.
What goes wrong before that is not the model's doing, and what goes wrong after it is. The verdict
is a last line with the job's secret, the number of tests that passed, and the first failure.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` is slow to import
import builtins
import os
import sys

from rollbook_rewarder.unit_tests.inside.outputs import is_same_text, is_same_value
from rollbook_rewarder.unit_tests.inside.peer import UNARY, Lost, Peer, Reference
from rollbook_rewarder.unit_tests.inside.processes import Launcher
from rollbook_rewarder.unit_tests.inside.values import Objects, decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MAX_TIMEOUTS = 3  # after which the other tests count as failed
_ALARM_AGAIN_SECONDS = 0.05  # in case a test has a bare `except`


class Checker:
    """Runs tests one by one. A subclass says how, for one kind of suite."""

    def __init__(self, job: dict[str, Any], launcher: Launcher) -> None:
        self.job, self.launcher = job, launcher
        self._peer: Peer | None = None
        self._socket: int | None = None
        self._is_timing = self._timed_out = False
        self._timeouts = 0
        _signal.signal(_signal.SIGALRM, self._on_alarm)

    def prepare(self) -> None:
        """Do what needs none of the model's code."""

    def load(self) -> None:
        """Start the solution, for all tests or until it is lost."""
        self.stop()

    def test(self, test: Any) -> None:
        """Raise unless it passes."""
        raise NotImplementedError

    def shared_class(self, name: str) -> type | None:
        return None

    def failures(self) -> list[type]:
        """Return the errors by which a test fails, which no class of the solution's may catch."""
        return [AssertionError]

    def run(self) -> tuple[int, str]:
        """Return how many tests passed, and the first failure."""
        passed, first, is_loaded = 0, "", False
        for number, test in enumerate(self.job["tests"], 1):
            if not is_loaded and (failure := self._attempt(self.load)):
                return passed, first or f"loading: {failure}"
            failure = self._attempt(self.test, test)
            is_loaded = not (self._peer and self._peer.lost)
            passed += not failure
            first = first or (failure and f"test {number}: {failure}")
            if failure and (not self.job["runs_all"] or self._timeouts >= _MAX_TIMEOUTS):
                break
        return passed, first

    def start(self, stdin: str = os.devnull, stdout: str = os.devnull) -> Peer:
        self.stop()
        self._socket = self.launcher.start(stdin, stdout)
        self._peer = Peer(self._socket, _FOR_THE_SOLUTION, self.shared_class, self.failures)
        return self._peer

    def stop(self) -> None:
        self.launcher.stop()
        if self._socket is not None:
            os.close(self._socket)
        self._peer = self._socket = None

    def _attempt(self, step: Callable[..., None], *arguments: object) -> str:
        """Return why a step failed, or nothing."""
        failure, self._timed_out = "", False
        _signal.setitimer(_signal.ITIMER_REAL, self.job["timeout"], _ALARM_AGAIN_SECONDS)
        try:
            self._is_timing = True
            step(*arguments)
            self._is_timing = False
        except BaseException as error:  # noqa: BLE001 - a test that did not end well has failed
            self._is_timing = False
            # Not `str(error)`, which could call the solution again.
            words = [each for each in error.args[:1] if type(each) is str]
            failure = ": ".join(words if type(error) is Lost else [type(error).__name__, *words])
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        if self._timed_out:
            self._timeouts += 1
            return "it took too long"
        return failure or (self._peer and self._peer.lost) or ""

    def _on_alarm(self, *_: object) -> None:
        if self._is_timing:
            self._timed_out = True
            raise self._peer.lose("it took too long") if self._peer else Lost()


class ScriptChecker(Checker):
    """Tests that are written in Python."""

    def prepare(self) -> None:
        job, self._is_used = self.job, False
        sys.modules["tests"] = module = type(sys)("tests")
        self._names = vars(module)
        _execute(job["preamble"], self._names)
        for name in job["required"]:
            self._names.pop(name, None)
        self._classes = {name: self._names[name] for name in job["shared"]}
        self._wanted = [name for name in job["wanted"] if name not in self._names]
        if not self._wanted:
            raise NameError("the tests import all that they call, so they test no solution")

    def shared_class(self, name: str) -> type | None:
        return self._classes.get(name)

    def failures(self) -> list[type]:
        raised = (self._names.get(name, vars(builtins).get(name)) for name in self.job["raised"])
        return [AssertionError, *(each for each in raised if isinstance(each, type))]

    def run(self) -> tuple[int, str]:
        passed, failure = super().run()
        if passed and not self._is_used:
            return 0, failure or "the tests never used the solution"
        return passed, failure

    def load(self) -> None:
        job, peer = self.job, self.start()
        code = job["reply"], job["names"], job["preamble"]
        given = peer.ask("load", *code, job["shared"], self._wanted)
        found = {name: given[name] for name in self._wanted if name in given.keys()}  # noqa: SIM118
        needed = job["required"] if found else self._wanted
        if missing := [name for name in needed if name not in found]:
            raise NameError(f"{missing[0]} is not defined")
        self._names.update({name: self._watched(name, value) for name, value in found.items()})
        _execute(job["setup"], self._names)

    def test(self, test: str) -> None:
        try:
            _execute(test, self._names)
        finally:
            self._is_used |= bool(self._peer and self._peer.questions > 1)  # one is the loading

    def _watched(self, name: str, value: Any) -> object:
        """Note the use of a value that was copied, which the solution's process does not see."""
        if type(value) is Reference:
            return value
        is_error = isinstance(value, type) and issubclass(value, Exception)
        if name not in self.job["called"] or is_error:
            self._is_used = True
        elif isinstance(value, type):  # as in `f = str`

            def call(*arguments: object, **keywords: object) -> object:
                self._is_used = True
                return value(*arguments, **keywords)

            return call
        return value


class CallChecker(Checker):
    """A function's arguments, and the results that are accepted."""

    def load(self) -> None:
        job, peer = self.job, self.start()
        self._function = peer.ask("load function", job["reply"], job["names"], job["function"])

    def test(self, test: tuple[list[object], list[object]]) -> None:
        arguments, accepted = test
        result = self._function(*arguments)
        if not any(is_same_value(result, each) for each in accepted):
            raise AssertionError("wrong result")


class ProgramChecker(Checker):
    """A program's input and output. They are files, as on judges: fast readers ask for the size."""

    def prepare(self) -> None:
        with open(name := os.urandom(8).hex(), "xb"):
            os.unlink(name)

    def test(self, test: tuple[str, str]) -> None:
        given, expected = test
        most = max(self.job["max_output"], 2 * len(expected))
        names = os.urandom(8).hex(), os.urandom(8).hex()
        with open(names[0], "xb") as stdin, open(names[1], "x+b") as stdout:
            try:
                stdin.write(given.encode(errors="replace"))
                stdin.flush()
                peer = self.start(*names)
            finally:
                for name in names:
                    os.unlink(name)
            peer.tell("run", self.job["reply"], most + 1)
            code = self.launcher.wait()
            self._is_timing = False  # comparing is not the program's work
            printed = os.pread(stdout.fileno(), most + 1, 0)
        if len(printed) > most:
            raise Lost("it printed too much")
        if code != 0:
            ending = f"exit code {code}" if code > 0 else f"signal {-code}"
            raise Lost(self._last_words() or f"it ended with {ending}")
        if not is_same_text(printed.decode(errors="replace"), expected):
            raise AssertionError("wrong output")

    def _last_words(self) -> str:
        """Return the error that ended the program. A child of it may still hold the socket."""
        assert self._socket is not None
        os.set_blocking(self._socket, False)
        try:
            return os.read(self._socket, 1024).decode(errors="replace").replace("\0", "")
        except OSError:
            return ""


def main(is_on_a_server: bool, seconds: int) -> None:
    # The solution may write to the working folder, so no test may import from there.
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.getcwd()]
    if hasattr(sys, "set_int_max_str_digits"):  # judges print integers of any length
        sys.set_int_max_str_digits(0)
    launcher = Launcher(is_on_a_server, seconds)
    job = decode(sys.stdin.buffer.read(), Objects(), [])
    report = os.dup(1)
    kinds = {"script": ScriptChecker, "calls": CallChecker, "program": ProgramChecker}
    checker = kinds[job["kind"]](job, launcher)
    os.dup2(nothing := os.open(os.devnull, os.O_RDWR), 1)
    checker.prepare()
    launcher.check()
    os.dup2(nothing, 2)
    os.write(report, b"\nstarted\n")
    passed, failure = checker.run()
    verdict = " ".join([job["secret"], str(passed), *failure[:300].split()])
    os.write(report, f"\n{verdict}\n".encode(errors="replace"))
    launcher.kill()
    os._exit(0)


def _execute(source: str, names: dict[str, Any]) -> None:
    exec(compile(source, "<tests>", "exec", dont_inherit=True, optimize=0), names)


def _public(operation: Callable[..., object]) -> Callable[..., object]:
    """From a function's, a generator's or a private attribute, a path leads to the tests."""

    def guarded(value: object, name: str, *rest: object) -> object:
        if type(name) is not str or name.startswith("_") or type(value).__module__ == "builtins":
            raise AttributeError(name)
        return operation(value, name, *rest)

    return guarded


# What the solution may do with the objects that a test has given it.
_FOR_THE_SOLUTION: dict[str, Callable[..., object]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "getattr": _public(getattr),
    "setattr": _public(setattr),
    **{each.__name__: each for each in UNARY},
}
