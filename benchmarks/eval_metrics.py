"""How long the views of evaluations take to read, on SQLite and Postgres."""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from rollbook.output.terminal import table
from rollbook_storage.queries import curves, reports
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store
from rollbook_storage.weights.best import best_versions
from tests.support import servers

KEPT = 5  # evaluated versions that still have weights
# The groups of evaluations come first, and then training groups of the same size.
ROWS = """
CREATE TABLE numbers AS WITH RECURSIVE n (i) AS
    (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {groups} * {size}) SELECT i FROM n;
INSERT INTO rb_datasets (id, run_id, split, source, digest) VALUES (1, 1, 'eval', 'made', '');
INSERT INTO rb_pass_rules VALUES (1, 'accuracy', 1, 1), (1, 'format', 1, 2);
INSERT INTO rb_tasks (id, run_id, dataset_id, position, epoch, turn, key, prompt)
SELECT i, 1, 1, i, 0, i, 'key', 'prompt' FROM numbers WHERE i <= {tasks};
INSERT INTO rb_versions (run_id, version, step, abandoned, created_at, kind, files)
SELECT 1, i, i, false, 0, 'lora', CASE WHEN i <= {kept} THEN '[]' END
FROM numbers WHERE i <= {evals};
INSERT INTO rb_evals (id, run_id, dataset_id, version, on_curve)
SELECT i, 1, 1, i, true FROM numbers WHERE i <= {evals};
INSERT INTO rb_groups (id, run_id, task_id, eval_id, epoch, status, given, fence, lost_leases,
                       trained_count)
SELECT i, 1, 1 + i % {tasks}, CASE WHEN i <= {tasks} * {evals} THEN 1 + (i - 1) / {tasks} END, 0,
       CASE WHEN i <= {tasks} * {evals} THEN 'evaluated' ELSE 'trained' END, false, 2, 0, 0
FROM numbers WHERE i <= {groups};
INSERT INTO rb_trajectories (id, group_id, origin, ending, seed, prompt_tokens, completion_tokens,
                             completion, reward, turns)
SELECT i, 1 + (i - 1) / {size}, 'policy', 'stop', i, 50, 128, '{text}', i % 3 % 2, 1 FROM numbers;
INSERT INTO rb_scores (trajectory_id, function, version, counted, value)
SELECT id, function, '1', true, reward FROM rb_trajectories, rb_pass_rules;
DROP TABLE numbers
"""


def cases(run: Run) -> dict[str, Callable[[], object]]:
    def best() -> object:
        with run.read() as db:
            return best_versions(db, run)

    return {
        "the metrics of one evaluation": lambda: curves.metrics_of(run, 1),
        "the metrics of all": lambda: curves.metrics_on_curves(run),
        "the curve": lambda: curves.comparable_curves(run, reports.evals(run)),
        "the best step, at each clean-up": best,
    }


def measure(url: str | None, sizes: dict[str, int]) -> dict[str, float]:
    with (
        TemporaryDirectory() as folder,
        Store(StoreSettings(database_url=url), Path(folder), create=True) as store,
    ):
        run = store.ensure_run("large")
        with run.write() as db:
            for statement in ROWS.format(text="word " * 100, kept=KEPT, **sizes).split(";"):
                db.execute(sa.text(statement))
            if url:
                db.execute(sa.text("ANALYZE"))
        return {name: min(map(timed, [read] * 3)) for name, read in cases(run).items()}


def timed(read: Callable[[], object]) -> float:
    began = time.perf_counter()
    read()
    return 1000 * (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=int, default=1_000_000, help="training included")
    parser.add_argument("--evals", type=int, default=20)
    parser.add_argument("--tasks", type=int, default=500, help="of each evaluation")
    parser.add_argument("--size", type=int, default=8, help="rollouts of each task")
    sizes = vars(parser.parse_args())
    sizes["groups"] = max(sizes["trajectories"] // sizes["size"], sizes["evals"] * sizes["tasks"])
    with servers.postgres() as new_database:
        embedded, served = measure(None, sizes), measure(new_database(), sizes)
    lines = [[name, f"{embedded[name]:.0f}", f"{served[name]:.0f}"] for name in embedded]
    print(table(["reading", "SQLite ms", "Postgres ms"], lines))
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
