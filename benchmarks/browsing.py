"""How quickly the read routes answer and the viewer's pages open, with a million trajectories.

    python -m benchmarks.browsing [--trajectories N] [--requests N]

It starts Postgres with its default settings, `rollbook serve` and Chromium, all on loopback. Then
it copies the rows into SQLite, and measures that too.
"""

import argparse
import os
import random
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import psycopg
from playwright.sync_api import sync_playwright

from rollbook.api.paging import answer
from rollbook.output.terminal import table
from rollbook_storage.db import schema
from rollbook_storage.db.connection import EMBEDDED_FILE
from rollbook_storage.queries.pages import Page
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support import servers
from tests.support.browser import QUIET

Parameters = dict[str, str | float]  # of a request
GROUP, BATCH, EVAL_EVERY, SMALL = 8, 64, 50, 1024  # rollouts, groups, steps, groups of the old run
# Run 1 is small and old, and run 2 has all the rest. Every 50th batch is an evaluation.
ROWS = """
SET session_replication_role = replica;
SELECT setseed(0);
INSERT INTO rb_datasets (id, run_id, split, source, digest)
SELECT r, r, 'train', 'generated', '' FROM generate_series(1, 2) r;
INSERT INTO rb_tasks (id, run_id, dataset_id, position, epoch, turn, key, prompt, answer)
SELECT t, r, r, t, 1, t, t,
       '[{{"role": "system", "content": "' || repeat('Think it over. ', 20) || '"}}, '
       || '{{"role": "user", "content": "Problem ' || t
       || repeat(' Find the value of x.', 8) || '"}}]',
       t % 100
FROM generate_series(1, {groups} / 4) t, LATERAL (SELECT 1 + (t > {small})::int AS r) run;
INSERT INTO rb_versions (run_id, version, step, abandoned, created_at, kind, gap)
SELECT 2, s, s, false, extract(epoch FROM now()), 'lora', 1e-5 FROM generate_series(1, {steps}) s;
INSERT INTO rb_steps (id, run_id, step, version, reward, loss, trained_tokens, max_staleness,
                      seconds)
SELECT s, 2, s, s, random(), random(), 60000, 1, 30 FROM generate_series(1, {steps}) s;
INSERT INTO rb_metrics SELECT s, 'metric ' || m, random()
FROM generate_series(1, {steps}) s, generate_series(1, 24) m;
INSERT INTO rb_evals (id, run_id, dataset_id, version, on_curve)
SELECT s, 2, 2, s, true FROM generate_series({every}, {steps}, {every}) s;
INSERT INTO rb_groups (id, run_id, task_id, eval_id, epoch, status, given, fence, lost_leases,
                       policy_step, trained_count, trained_step)
SELECT g, 1 + (g > {small})::int,
       CASE WHEN g <= {small} THEN g WHEN held THEN {small} + 1 + g % {batch}
            ELSE {small} + 1 + g % ({groups} / 4 - {small}) END,
       CASE WHEN held THEN s END, 0, CASE WHEN held THEN 'evaluated' ELSE 'trained' END,
       false, 2, 0, s - 1, (NOT held)::int, CASE WHEN NOT held THEN s END
FROM generate_series(1, {groups}) g, LATERAL (SELECT 1 + (g - 1) / {batch} AS s) step,
     LATERAL (SELECT s % {every} = 0 AS held) evaluation;
INSERT INTO rb_uses SELECT trained_step, id FROM rb_groups WHERE run_id = 2 AND trained_count > 0;
INSERT INTO rb_trajectories (id, group_id, origin, ending, seed, policy_version, prompt_tokens,
                             completion_tokens, completion, reward, advantage, left_out, turns)
SELECT j, 1 + (j - 1) / {size}, 'policy',
       CASE WHEN j % 50000 = 7 THEN 'failed_error' WHEN j % 11 = 0 THEN 'length' ELSE 'stop' END,
       j, (j - 1) / ({size} * {batch}), 50, 128,
       repeat('So we see ' || md5(j::text) || ' next. ', 10) || 'The answer is ' || j % 100 || '.',
       CASE WHEN j % 1000 > 0 THEN random() END, random() - 0.5,
       CASE WHEN j % 1000 = 0 THEN 'no_score' END, 1
FROM generate_series(1, {groups} * {size}) j;
INSERT INTO rb_scores (trajectory_id, function, version, counted, value, error)
SELECT id, f, '1', true, reward, CASE WHEN reward IS NULL THEN 'timed out' END
FROM rb_trajectories, unnest(ARRAY['accuracy', 'format']) f;
"""


def cases(groups: int) -> dict[str, tuple[str, Callable[[], Parameters]]]:
    def anywhere(**query: str | float) -> Callable[[], Parameters]:
        """Start at a random depth."""
        return lambda: query | {"after": answer(Page([], (random.randint(SMALL, groups),)))["next"]}

    def step() -> int:
        return random.randint(SMALL // BATCH + 1, groups // BATCH)

    rollouts = "runs/large/trajectories"
    return {
        "runs": ("runs", dict),
        "trajectories: first page": (rollouts, dict),
        "trajectories: any depth": (rollouts, anywhere()),
        "trajectories: a small, old run": ("runs/small/trajectories", dict),
        "by step": (rollouts, lambda: {"step": step()}),
        "by task": (rollouts, lambda: {"task_id": random.randint(SMALL + 1, groups // 4)}),
        "by version": (rollouts, lambda: {"policy_version": step()}),
        "held out": (rollouts, anywhere(split="eval")),
        "by reward, 1 in 10": (rollouts, anywhere(min_reward=0.9)),
        "by reward, 1 in 100,000": (rollouts, lambda: {"min_reward": 0.99999}),
        "by ending, 1 in 11": (rollouts, anywhere(ending="length")),
        "by ending, 1 in 50,000": (rollouts, lambda: {"ending": "failed_error"}),
        "by status, 1 in 1,000": (rollouts, anywhere(status="failed")),
        "by text, 1 in 100": (rollouts, anywhere(text="answer is 42.")),
        "by text, in every system prompt": (rollouts, anywhere(text="think it over")),
        "by text, found nowhere": (rollouts, anywhere(text="aardvark")),
        "scores": ("runs/large/scores", anywhere()),
        "failed scores, 1 in 1,000": ("runs/large/scores", anywhere(failed=True)),
        "steps with metrics": ("runs/large/steps", lambda: {"max_step": step()}),
        "evals": ("runs/large/evals", dict),
        "versions": ("runs/large/versions", dict),
    }


# The viewer's pages, each with an element that it has once it is complete.
PAGES = {
    "": ".chart svg",
    "runs/large": ".chart svg",
    "runs/large/held-out": ".chart svg",
    "runs/large/trajectories": ".footer button",
    "runs/large/trajectories?step=150&split=eval": ".footer button",
    "runs/large/trajectories?text=answer is 42.": ".footer button",
    f"runs/large/groups/{2 * SMALL}": ".member",
    f"runs/large/trajectories/{2 * SMALL * GROUP}": ".neighbours",
    "runs/large/branch": ".command",
    "compare?run=large@50&run=large@150": ".chart svg",
}


def fill(url: str, groups: int) -> None:
    with Store(StoreSettings(database_url=url), Path(), create=True) as store:
        store.ensure_run("small")
        store.ensure_run("large")
    sizes = {"size": GROUP, "batch": BATCH, "every": EVAL_EVERY, "small": SMALL}
    with psycopg.connect(url, autocommit=True) as db:
        db.execute(ROWS.format(groups=groups, steps=groups // BATCH + 1, **sizes))
        db.execute("VACUUM ANALYZE")
        db.execute("CHECKPOINT")


def copy_to_sqlite(url: str, folder: Path) -> None:
    with Store(StoreSettings(), folder, create=True):
        pass
    with psycopg.connect(url) as source, closing(sqlite3.connect(folder / EMBEDDED_FILE)) as target:
        for name, each in schema.metadata.tables.items():
            columns = ", ".join(f'"{column.name}"' for column in each.c)
            with source.cursor("rows") as rows, target:
                rows.itersize = 10_000
                rows.execute(f"SELECT {columns} FROM {name}")
                marks = ", ".join("?" * len(each.c))
                target.executemany(f"INSERT INTO {name} ({columns}) VALUES ({marks})", rows)


def timed(client: httpx.Client, path: str, query: Parameters) -> tuple[float, httpx.Response]:
    began = time.perf_counter()
    response = client.get(path, params=query).raise_for_status()
    return 1000 * (time.perf_counter() - began), response


def measure(client: httpx.Client, groups: int, requests: int) -> None:
    lines = []
    for name, (path, query) in cases(groups).items():
        times, pages = zip(
            *(timed(client, f"/v1/{path}", query()) for _ in range(requests)), strict=True
        )
        items = np.mean([len(page.json()["items"]) for page in pages])
        lines.append([name, *(f"{each:.0f}" for each in (*np.percentile(times, [50, 95]), items))])
    print(table(["list", "p50 ms", "p95 ms", "items a page"], lines))

    times, query = [], {"text": "aardvark"}
    while not times or query["after"]:
        milliseconds, page = timed(client, "/v1/runs/large/trajectories", query)
        times.append(milliseconds)
        query["after"] = page.json()["next"]
    print(f"Searching the whole run for text: {sum(times) / 1000:.1f} s, in {len(times)} pages")
    first, *later = (timed(client, "/metrics", {})[0] for _ in range(11))
    print(f"/metrics: {first:.0f} ms at first, then {np.median(later):.0f} ms")
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


def measure_pages(address: str) -> None:
    lines = []
    with sync_playwright() as playwright:
        chromium = servers.find_binary("chromium")
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        for path, marker in PAGES.items():
            times = []
            for _ in range(5):
                page.goto("about:blank")
                page.goto(f"{address}/#/{path}")
                is_there = "(marker) => document.querySelector(marker) && performance.now()"
                times.append(page.wait_for_function(is_there, arg=marker).json_value())
            lines.append([f"/{path}", f"{np.median(times):.0f}", f"{max(times):.0f}"])
    print(table(["page", "median ms", "longest ms"], lines))


def serve_and_measure(place: list[str], groups: int, requests: int) -> None:
    address = f"http://127.0.0.1:{(port := servers.free_port())}"
    command = [sys.executable, "-m", "rollbook", "serve", *place, "--port", str(port)]
    client = httpx.Client(base_url=address, timeout=120, trust_env=False)
    with subprocess.Popen(command) as server, client:
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    client.get("/v1/runs")
                    break
                time.sleep(0.2)
            measure_pages(address)
            measure(client, groups, requests)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trajectories", type=int, default=1_000_000, help="of the large run")
    parser.add_argument("--requests", type=int, default=60, help="for each list")
    arguments = parser.parse_args()
    groups = SMALL + arguments.trajectories // GROUP
    random.seed(0)
    with servers.postgres() as new_database, TemporaryDirectory() as folder:
        fill(url := new_database(), groups)
        print("Postgres", flush=True)
        serve_and_measure(["--url", url], groups, arguments.requests)
        copy_to_sqlite(url, Path(folder))
        print("SQLite", flush=True)
        serve_and_measure(["--dir", folder], groups, arguments.requests)


if __name__ == "__main__":
    main()
