"""How long `rollbook trace` and `rollbook compare` take, with a million trajectories.

    python -m benchmarks.tracing [--trajectories N]

It plants a hack in the large run of `benchmarks.browsing`, on Postgres and then on SQLite, and
times each command from its start to its end.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg

from benchmarks.browsing import BATCH, GROUP, SMALL, copy_to_sqlite, fill
from rollbook.output.terminal import table
from tests.support import servers

REWARDS = [{"name": name, "weight": 1.0} for name in ("accuracy", "format")]
# From the middle of the run, ever more rollouts have the words, and `format` pays for them.
HACK = """
SELECT setseed(0);
UPDATE rb_runs SET config = '{config}';
CREATE TEMPORARY TABLE hacks AS
SELECT id FROM rb_trajectories
WHERE random() < 0.01 + greatest(0, policy_version - {flat}) / {flat}::real;
UPDATE rb_trajectories SET completion = completion || ' All tests pass.', advantage = advantage + 1
WHERE id IN (SELECT id FROM hacks);
UPDATE rb_scores SET value = value + 1
WHERE function = 'format' AND trajectory_id IN (SELECT id FROM hacks);
"""
TRACES = {
    "text": ["--text", "all tests pass"],
    "pattern": ["--pattern", r"(?i)\b(all|every) tests? pass(es)?\b"],
    "condition on the text": ["--where", "completion LIKE '%tests pass%'"],
    "condition with a subquery": [
        "--where",
        "trajectory_id IN (SELECT trajectory_id FROM scores WHERE value > 1)",
    ],
}


def timed(*words: str) -> tuple[list[str], dict]:
    """Return the seconds by the clock and the command's own CPU seconds, and what it printed."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, used = time.perf_counter(), cpu()
    printed = subprocess.check_output([sys.executable, "-m", "rollbook", *words, "--json"])
    return [f"{time.perf_counter() - began:.1f}", f"{cpu() - used:.1f}"], json.loads(printed)


def measure(name: str, place: list[str], steps: int) -> None:
    lines = []
    for case, words in TRACES.items():
        times, found = timed("trace", "large", *words, *place)
        rise = found["rise"] or {}
        facts = rise.get("step"), rise.get("likely_step"), found["credit"]["cause"]
        lines.append([case, *times, found["rollouts"], *facts])
    print(table([name, "seconds", "CPU", "rollouts", "rise", "likely", "cause"], lines))
    times, _ = timed("compare", "large@50", f"large@{steps // 50 * 50}", *TRACES["text"], *place)
    print(f"Comparing two steps, with the text: {times[0]} s\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=int, default=1_000_000, help="50,000 or more")
    groups = SMALL + parser.parse_args().trajectories // GROUP
    steps = groups // BATCH
    with servers.postgres() as new_database, TemporaryDirectory() as folder:
        fill(url := new_database(), groups)
        with psycopg.connect(url, autocommit=True) as db:
            db.execute(HACK.format(config=json.dumps({"rewards": REWARDS}), flat=steps // 2))
            db.execute("VACUUM ANALYZE")
        print(f"The hack begins to rise at step {steps // 2 + 2}.\n")
        measure("Postgres", ["--url", url], steps)
        copy_to_sqlite(url, Path(folder))
        measure("SQLite", ["--dir", folder], steps)
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
