"""Measure `rollbook verify` on a run of n steps and on one of ten times as many.

python -m benchmarks.verify embedded --steps 1000
python -m benchmarks.verify postgres --steps 1000

The figures are CPU seconds, of this process and of the server, so other work does not disturb them.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from rollbook.output.terminal import table
from rollbook_storage.queries.audit import audit
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store
from tests.support import servers
from tests.support.long_run import long_run


def measure(run: Run, server: psutil.Process | None) -> dict[str, float]:
    def cpu() -> float:
        backends = server.children() if server else []
        name = str(run.store.database.url.database)
        ours = [each for each in backends if name in " ".join(each.cmdline())]
        return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in ours)

    seconds, before = {}, cpu()
    for finding in audit(run):
        assert not finding.violations, finding
        seconds[finding.check], before = (now := cpu()) - before, now
    return seconds | {"all": sum(seconds.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=["embedded", "postgres"])
    parser.add_argument("--steps", type=int, default=1000)
    arguments, results = parser.parse_args(), []
    with ExitStack() as stack:
        postgres = arguments.store == "postgres" and stack.enter_context(servers.postgres())
        server = psutil.Process(postgres.server.process.pid) if postgres else None
        for steps in (sizes := (arguments.steps, 10 * arguments.steps)):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            settings = StoreSettings(database_url=postgres() if postgres else None)
            with Store(settings, folder, create=True) as store:
                results.append(measure(long_run(store, steps), server))
    lines = [[check, *(f"{each[check]:.2f}" for each in results)] for check in results[0]]
    print(table(["check", *(f"{steps:,} steps" for steps in sizes)], lines))
    print(f"Ten times the steps take {results[1]['all'] / results[0]['all']:.1f} times as long.")


if __name__ == "__main__":
    main()
