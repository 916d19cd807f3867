"""Running pieces of code one after another in the same variables, as a notebook does."""

import ast
import linecache
import os
import random
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

FINISHED, TIMED_OUT = "finished", "timed out"


class _TimeUp(BaseException):
    pass


class Notebook:
    def __init__(self) -> None:
        sys.modules["__main__"] = module = type(sys)("__main__")
        sys.path.append(os.getcwd())
        if hasattr(sys, "set_int_max_str_digits"):  # the limit on time is guard enough
            sys.set_int_max_str_digits(0)
        self._names = vars(module)
        self._count = 0
        self._pid = os.getpid()
        self._output = os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self.show_output()

    def show_output(self, fd: int | None = None) -> None:
        """Errors go where the rest does, so that the two stay in order."""
        for stream in (1, 2):
            os.dup2(self._output if fd is None else fd, stream)
        sys.stdout = sys.stderr = open(  # noqa: SIM115
            1, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False
        )

    def run(self, code: str, seconds: float) -> str:
        self._count += 1
        name, ending = f"<call {self._count}>", FINISHED
        linecache.cache[name] = (len(code), None, code.splitlines(True), name)
        signal.signal(signal.SIGALRM, _time_up)
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                self._execute(code, name)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _TimeUp:
            ending = TIMED_OUT
        except SystemExit as leaving:
            if leaving.code:
                print(f"SystemExit: {leaving.code}")
        except BaseException as error:  # noqa: BLE001 - the model is shown it
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != name:
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames)
        with suppress(ValueError, OSError, AttributeError):  # the code may have closed it
            sys.stdout.flush()
        if os.getpid() != self._pid:  # it forked
            os._exit(0)
        return ending

    def report(self, mark: str, ending: str) -> None:
        os.write(self._output, f"{mark}{ending}\n".encode())

    def _execute(self, code: str, name: str) -> None:
        """A last line that is an expression has its value shown."""
        body = ast.parse(code, name).body
        last = body[-1].value if body and isinstance(body[-1], ast.Expr) else None
        statements = ast.Module(body[:-1] if last else body, [])
        exec(compile(statements, name, "exec"), self._names)
        if last:
            value = eval(compile(ast.Expression(last), name, "eval"), self._names)
            if value is not None:
                print(repr(value))


def serve() -> None:
    """Run each piece that arrives on standard input."""
    with open(os.dup(0), encoding="utf-8") as requests:
        notebook = Notebook()
        for line in requests:
            code, seconds, mark = ast.literal_eval(line)
            notebook.show_output()
            notebook.report(mark, notebook.run(code, seconds))


def replay() -> None:
    """Run the earlier pieces again in silence, and then the new one."""
    seed, earlier, code, seconds, mark = ast.literal_eval(sys.stdin.read())
    notebook = Notebook()
    random.seed(seed)
    notebook.show_output(os.open(os.devnull, os.O_WRONLY))
    for piece in earlier:
        notebook.run(piece, seconds)
    notebook.show_output()
    notebook.report(mark, notebook.run(code, seconds))
    os._exit(0)


def _time_up(*_: object) -> NoReturn:
    raise _TimeUp
