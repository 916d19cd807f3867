"""Time adding tasks over HTTP, from the Python client through `rollbook serve` to the database."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import rollbook
from rollbook.config import load_config
from rollbook_storage.queries.user_sql import read_only_query
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import servers


def tasks(count: int) -> Iterator[dict[str, object]]:
    draw = random.Random(0)
    for _ in range(count):
        days, miles = draw.randint(2, 999), draw.randint(2, 999)
        yield {
            "prompt": f"A barge is under way for {days} days, and covers {miles} miles on each of "
            "them. How many miles does the barge cover in all?",
            "answer": days * miles,
            "columns": {"level": draw.randint(1, 5)},
            "priority": draw.randint(0, 9),
        }


def start_service(stack: ExitStack, database_url: str) -> str:
    command = [sys.executable, "-m", "rollbook", "serve", "--url", database_url, "--port", "0"]
    service = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(service.terminate)
    assert service.stderr is not None
    return service.stderr.readline().split()[-1]


def measure(client: rollbook.Client, count: int, batch: int) -> None:
    """The client gives every task an idempotency key, and the service checks every answer."""
    began = time.perf_counter()
    client.add_tasks(tasks(count), batch=batch)
    seconds = time.perf_counter() - began
    print(f"bulk: {count:,} tasks in {seconds:.1f} s, {count / seconds:,.0f} a second")
    singles = []
    for task in tasks(200):
        began = time.perf_counter()
        client.add_task(**task)
        singles.append(1000 * (time.perf_counter() - began))
    print(f"singly: median {statistics.median(singles):.1f} ms, slowest {max(singles):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="an empty database (default: a Postgres started here)")
    parser.add_argument("--tasks", type=int, default=200_000)
    parser.add_argument("--batch", type=int, default=2000)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        url = arguments.url or stack.enter_context(servers.postgres())()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = stack.enter_context(Store(StoreSettings(database_url=url), folder, create=True))
        run = store.ensure_run("enqueue")
        with run.write() as db:
            run.update(db, config=load_config("quickstart").for_the_record())
        client = stack.enter_context(rollbook.Client(start_service(stack, url), run.name))
        measure(client, arguments.tasks, arguments.batch)
        with read_only_query(store.database, "SELECT count(*) FROM tasks") as (_, rows):
            print(f"stored: {next(iter(rows))[0]:,}")


if __name__ == "__main__":
    main()
