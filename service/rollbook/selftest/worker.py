"""A process that runs the checks that it is sent, and answers with their results."""

import faulthandler
import gc
import importlib
import logging
import os
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook.selftest.catalogue import CHECKS, Check, CheckError, NotTriedError, Result
from rollbook_core.errors import first_line

if TYPE_CHECKING:
    from rollbook.selftest.bench import Bench


class _Warnings(logging.Handler):
    """Rollbook warns when it goes on without a fast path. Here that is a failure."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)
        if record.name.startswith("rollbook"):
            self.messages.append(record.getMessage())


def serve(rank: int, ranks: int, pipe: int) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Thread(target=_end_with_the_runner, daemon=True).start()
    logging.getLogger().addHandler(warnings := _Warnings())

    gc.disable()  # importing torch makes a million objects, which the collector need never visit
    import torch

    from rollbook.selftest.bench import Bench
    from rollbook_core.models.kernels.compiled import build

    gc.freeze()
    gc.enable()
    if not torch.cuda.is_available():
        build.library()  # now, so that the lack of a compiler is no check's failure
    by_name = {check.name: check for check in CHECKS}
    with Connection(pipe) as runner, ExitStack() as stack, suppress(EOFError, KeyboardInterrupt):
        bench = Bench(Path.cwd(), rank, stack)
        if ranks:
            bench.join(ranks)
        while True:
            result = _run(by_name[runner.recv()], bench, warnings.messages)
            runner.send((result, torch.cuda.device_count() if torch.cuda.is_available() else 0))


def _run(check: Check, bench: "Bench", warnings: list[str]) -> Result:
    module, _, function = check.function.partition(".")
    warnings.clear()
    bench.check = check.name
    try:
        checks = importlib.import_module(f"{__package__}.checks.{module}")
        measured = getattr(checks, function)(bench, **check.arguments)
        bench.synchronize()  # or a kernel's fault would be blamed on the next check
    except NotTriedError as reason:
        return Result(check.name, "not tried", note=str(reason))
    except CheckError as error:
        return Result(check.name, "failed", note=warnings[0] if warnings else str(error))
    except Exception as error:  # noqa: BLE001 - whatever it is, it is this check's result
        traceback.print_exc()
        return Result(check.name, "failed", note=f"{type(error).__name__}: {first_line(error)}")
    if warnings:
        return Result(check.name, "failed", note=warnings[0])
    return Result(check.name, "passed", measured.error, measured.limit, measured.note)


def _end_with_the_runner() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
    os._exit(0)  # unloading torch takes a second, and NCCL may wait for ranks that have gone
