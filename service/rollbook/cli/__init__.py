"""The `rollbook` command.

Each subcommand is a module in commands/ that is named after it, and is imported only when it is
asked for, so that the command starts at once. options.py, analysis_options.py and listening.py hold
the arguments that several share. A `RollbookError` becomes one line and exit status 1.
"""

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence

from rollbook.output.terminal import printable
from rollbook_core.errors import RollbookError
from rollbook_core.redaction import hidden_in_output, hide

INTERRUPTED = 130
COMMANDS = {
    "train": "run, or resume, the run named in a config",
    "branch": "start a new run from a kept step of another",
    "join": "add samplers, rewarders or teachers to a live run",
    "plan": "check a layout, and estimate its memory and traffic",
    "doctor": "check a config's environment, or explain a run",
    "selftest": "check this machine's devices and packages on tiny models",
    "verify": "audit a run's rows and blobs",
    "eval": "score a run's weights, or any model, on held-out tasks",
    "status": "list the runs, or show where one is and what it waits for",
    "trace": "find when a behaviour began to rise, and which reward paid for it",
    "compare": "compare runs, or steps, by curves, settings and held-out tasks",
    "sql": "run a read-only query on the store",
    "export": "write a run's model, adapter or trajectories",
    "prune": "delete the weights, pictures or tokens of runs that are over",
    "add-reader": "make a Postgres role that can only read the views",
    "tasks": "print the tasks found in a file",
    "score": "score a file of completions, with no model or database",
    "rescore": "score stored trajectories with new rewards",
    "serve": "serve the REST API, the metrics and the viewer",
    "serve-rewards": "score completions on demand over HTTP",
}
_WITH_WORKERS = ("train", "branch", "eval")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.excepthook = _print_traceback
    try:
        command = _overview().parse_args(words[:1]).command
        if command in _WITH_WORKERS:  # before this process's own imports, to overlap them
            importlib.import_module("rollbook.launch.fork_server").start_if_needed()
        module = importlib.import_module(f"rollbook.cli.commands.{command.replace('-', '_')}")
        parser = argparse.ArgumentParser(f"rollbook {command}", description=module.__doc__)
        for name in (None, "store"):
            parser.register("action", name, _Once)
        module.add_arguments(parser)
        with hidden_in_output():
            status: int = module.run(parser.parse_intermixed_args(words[1:]))
        sys.stdout.flush()
    except RollbookError as error:
        print(f"error: {printable(str(error), keep_lines=True)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def _print_traceback(_kind: object, error: BaseException, _frames: object) -> None:
    print(hide("".join(traceback.format_exception(error))), end="", file=sys.stderr)


class _Once(argparse.Action):
    """Stores a value. Of a flag that is given twice, argparse would drop the first in silence."""

    _is_given = False

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if self._is_given and option_string:
            parser.error(f"{option_string} is given twice, and takes one value")
        self._is_given = True
        setattr(namespace, self.dest, values)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"rollbook {version('rollbook')}")
        parser.exit()


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rollbook", description="Reinforcement learning with every rollout on the record."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
