"""Check each path that this machine allows, on tiny random models. Exits with 1 if any fails."""

import argparse
import json
import math
import signal
import textwrap
import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict

from rollbook.output.terminal import duration, number, printable
from rollbook.selftest.catalogue import CHECKS, Result, select
from rollbook.selftest.runner import run_checks
from rollbook_core.errors import ConfigError

_WIDTH = max(len(check.name) for check in CHECKS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checks", metavar="CHECK", nargs="*", default=[], help="a name or a part of one, as bf16"
    )
    parser.add_argument("--list", action="store_true", help="name the checks, and run none")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each check")
    parser.add_argument(
        "--minutes", type=float, default=5, help="for all checks; one may take half (default: 5)"
    )


def run(arguments: argparse.Namespace) -> int:
    checks = select(arguments.checks)
    if not 0 < arguments.minutes < math.inf:
        raise ConfigError("--minutes must be a number above 0.")
    if arguments.list:
        for check in checks:
            print(json.dumps({"check": check.name}) if arguments.json else check.name)
        return 0
    began, results = time.monotonic(), list[Result]()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    try:
        with closing(run_checks(checks, 60 * arguments.minutes)) as running:
            for result in running:
                if not results and not arguments.json:
                    print(_row("check", "result", "error", "limit", "seconds", "speed or reason"))
                results.append(result)
                print(json.dumps(asdict(result)) if arguments.json else _line(result), flush=True)
    finally:
        signal.signal(signal.SIGTERM, before)
    if not arguments.json:
        _sum_up(results, time.monotonic() - began)
    return 1 if any(result.status == "failed" for result in results) else 0


def _line(result: Result) -> str:
    error, limit = number(result.error, ".2g"), number(result.limit, ".2g")
    seconds, note = number(result.seconds or None, ".1f"), printable(result.note)
    status = "FAILED" if result.status == "failed" else result.status
    return _row(result.check, status, error, limit, seconds, note)


def _row(check: str, status: str, error: str, limit: str, seconds: str, note: str) -> str:
    return f"{check:{_WIDTH}}  {status:9}  {error:>8}  {limit:>7}  {seconds:>7}  {note}".rstrip()


def _sum_up(results: list[Result], seconds: float) -> None:
    failures = [result for result in results if result.status == "failed"]
    for result in failures:
        if result.log:
            log = textwrap.indent(printable(result.log, keep_lines=True), "    ")
            print(f"\nThe end of the log of {result.check}:\n{log}")
    counts = Counter(result.status for result in results)
    print(
        f"\n{counts['passed']} passed, {counts['failed']} failed and {counts['not tried']} not "
        f"tried, in {duration(seconds)}."
    )
    if failures:
        print(f"Failed: {' '.join(result.check for result in failures)}")
