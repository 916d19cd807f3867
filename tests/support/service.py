"""The API on a real socket, runs for it that no driver has started, and the command itself."""

import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil
import uvicorn

from rollbook.api.app import create_app
from rollbook.cli.listening import address, listen
from rollbook.config import load_config


@contextmanager
def serving(store, **options):
    """Yield the URL of the app, served by a thread."""
    config = uvicorn.Config(create_app(store, **options), log_level="warning", ws="none")
    server = uvicorn.Server(config)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield address("127.0.0.1", listener)
        finally:
            server.should_exit = True
            thread.join()


def describe(run, *overrides, family=None):
    """Give a run the quickstart's config, as its driver would, and return that."""
    config = load_config("quickstart", overrides)
    with run.write() as db:
        run.update(
            db, config=config.for_the_record(), identity={"family": family}, status="running"
        )
    return config


@contextmanager
def launched(*words, prefix=(), program=("-m", "rollbook")):
    """Start a run as a terminal would: in a process group of its own."""
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    process = psutil.Popen(
        [*prefix, sys.executable, *program, "train", "toy.yaml", *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=environment,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


def read_until(process, pattern):
    seen = ""
    while not re.search(pattern, seen):
        line = process.stdout.readline()
        assert line, f"the run ended early:\n{seen}"
        seen += line
    return seen
