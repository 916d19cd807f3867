"""Trajectories a second through the store on Postgres: written, scored, claimed and committed.

    python -m benchmarks.store_path [--url URL] [--trajectories N] [--seconds S]

Two samplers, a rewarder and a learner, a process each, work as fast as the store lets them: first
on an empty store, then in a run that holds a million trajectories already. Without a URL it starts
Postgres on loopback with its default settings, under which every commit waits for the disk.

The filler is a history of trained steps, with every row and index entry that real ones leave:
versions, steps, metrics, groups, uses, trajectories, payloads and scores. But a filler trajectory
has 16 completion tokens, not 1,000, as a million whole ones would take 15 GB.
"""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psycopg
from psycopg import sql

from benchmarks.store_meter import Reading
from benchmarks.store_workers import GROUP, TASKS, Load, add_tasks, drive, made_up, open_run
from rollbook_storage import trajectory_format
from tests.support import servers

LOAD = Load(samplers=2, processes=2, rollouts=256, groups_per_step=64)
_FILLER = """
SET session_replication_role = replica;
INSERT INTO rb_versions (run_id, version, step, abandoned, created_at, kind, gap)
SELECT {run}, s, s, false, 0, 'lora', 1e-6 FROM generate_series(1, {steps}) s;
UPDATE rb_versions SET files = '{{}}', checkpoint = '{{}}' WHERE run_id = {run} AND step = {steps};
INSERT INTO rb_steps (run_id, step, version, reward, loss, trained_tokens, max_staleness, seconds)
SELECT {run}, s, s, random(), random(), 512000, 1, 1 FROM generate_series(1, {steps}) s;
INSERT INTO rb_metrics SELECT id, 'm' || m, random()
FROM rb_steps, generate_series(1, 32) m WHERE run_id = {run};
INSERT INTO rb_groups (run_id, task_id, epoch, status, given, fence, lost_leases, policy_step,
                       newest_version, trained_count, trained_step)
SELECT {run}, (SELECT min(id) FROM rb_tasks WHERE run_id = {run}) + g % {tasks}, g / {tasks},
       'trained', false, 2, 0, g / {batch}, g / {batch}, 1, g / {batch} + 1
FROM generate_series(0, {steps} * {batch} - 1) g;
INSERT INTO rb_uses SELECT s.id, g.id
FROM rb_groups g JOIN rb_steps s ON (s.run_id, s.version) = (g.run_id, g.trained_step)
WHERE g.run_id = {run};
WITH made AS (
    INSERT INTO rb_trajectories (group_id, origin, ending, seed, policy_version, prompt_tokens,
                                 completion_tokens, completion, reward, advantage, turns)
    SELECT id, 'policy', 'stop', slot, policy_step, 100, 16, {text}, slot % 2, slot % 2 - 0.5, 1
    FROM rb_groups, generate_series(1, {size}) slot WHERE run_id = {run} ORDER BY id
    RETURNING id, reward
), stored AS (INSERT INTO rb_payloads SELECT id, {payload} FROM made)
INSERT INTO rb_scores (trajectory_id, function, version, counted, value)
SELECT id, 'accuracy', '1', true, reward FROM made;
"""


def fill(url: str, name: str, folder: Path, trajectories: int) -> None:
    with open_run(url, name, folder) as run:
        add_tasks(run)
    short, batch = made_up(16)[0], LOAD.groups_per_step
    sizes = {"steps": -(-trajectories // (GROUP * batch)), "batch": batch, "size": GROUP}
    content = {"text": short.completion, "payload": trajectory_format.encode(short)}
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(sql.SQL(_FILLER).format(run=run.id, tasks=TASKS, **sizes, **content))
        db.execute("VACUUM ANALYZE")
        db.execute("CHECKPOINT")


def report(title: str, reading: Reading) -> None:
    each = 1 / max(1, reading.stored)
    print(f"\n{title}: {reading.trained:,.0f} trajectories a second, committed as trained")
    print(
        f"For each: {1000 * reading.worker_cpu * each:.2f} ms of the workers' CPU, "
        f"{1000 * reading.server_cpu * each:.2f} ms of Postgres's, "
        f"{reading.disk_bytes * each / 1000:.1f} kB of tables, "
        f"{reading.wal_bytes * each / 1000:.1f} kB of WAL"
    )
    print(reading.stages(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="an empty database, as a superuser (default: started here)")
    parser.add_argument("--trajectories", type=int, default=1_000_000, help="of filler")
    parser.add_argument("--seconds", type=float, default=30, help="of each measurement")
    arguments = parser.parse_args()
    load = replace(LOAD, seconds=arguments.seconds)
    with ExitStack() as stack:
        url = arguments.url or stack.enter_context(servers.postgres())()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with psycopg.connect(url) as db:
            for name in ("server_version", "fsync", "synchronous_commit", "shared_buffers"):
                print(f"{name} = {db.execute(f'SHOW {name}').fetchall()[0][0]}")
        [empty] = drive(url, "empty", folder, load)
        report("An empty store", empty)
        began = time.monotonic()
        fill(url, "large", folder, arguments.trajectories)
        print(f"\nFilled in {time.monotonic() - began:.0f} s")
        [large] = drive(url, "large", folder, load)
        report(f"After {arguments.trajectories:,} in the same run", large)
    print(f"\nLarge over empty: {large.trained / empty.trained:.0%}")
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
