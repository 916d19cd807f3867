"""Watch a real run: for anything that grows, or for how soon a killed sampler's work is taken up.

python -m benchmarks.endurance steps [--steps 2000]    a tiny model
python -m benchmarks.endurance takeover [--kills 3]    the quickstart
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import sqlalchemy as sa

from rollbook_core.errors import StoreError
from rollbook_storage.db.columns import DbRow
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.models import make_model

_WINDOWS = 10
_REWARD = "def letters(completion):\n    return sum(map(str.isalpha, completion)) / 8\n"


@contextmanager
def running(folder: Path, *words: str) -> Iterator[psutil.Popen]:
    command = [sys.executable, "-m", "rollbook", "train", "quickstart", f"run.dir={folder}", *words]
    environment = os.environ | {"RAY_ADDRESS": "local"}
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    try:
        yield driver
    finally:
        with suppress(psutil.NoSuchProcess):
            driver.terminate()
        driver.wait()


def wait_for(driver: psutil.Popen, folder: Path, query: str) -> list[DbRow]:
    while driver.poll() is None:
        with suppress(StoreError), Store(StoreSettings(), folder) as store:
            with store.database.read() as db:
                rows = db.execute(sa.text(query)).all()
            if rows:
                return list(rows)
        time.sleep(0.25)
    raise SystemExit("the run ended early")


def steps(folder: Path, count: int) -> None:
    (folder / "mine.py").write_text(_REWARD)
    words = [f"model.name={make_model(folder / 'model')}", "model.use_peft=false", "data.eval=null"]
    words += [f"rewards=[{folder}/mine.py:letters]", "sampler.max_new_tokens=8"]
    words += ["learner.save_total_limit=2"]  # a history would hide blobs that leak
    words += ["learner.eval_steps=null", "learner.learning_rate=1e-6"]
    words += ["learner.groups_per_step=2", "sampler.num_generations=4", "learner.max_steps=1000000"]
    print("step  median s  MiB, all processes  open files  blobs, MiB  database, MiB")
    with running(folder, *words) as driver:
        for last in range(size := count // _WINDOWS, count + 1, size):
            wait_for(driver, folder, f"SELECT 1 FROM runs WHERE step >= {last}")
            window = f"SELECT seconds FROM steps WHERE step > {last - size} AND step <= {last}"
            seconds = statistics.median(each for (each,) in wait_for(driver, folder, window))
            family = [driver, *driver.children(recursive=True)]
            memory = sum(each.memory_full_info().pss for each in family) >> 20
            files = sum(each.num_fds() for each in family)
            blobs, rows = _mib(folder, "blobs/**/*"), _mib(folder, "rollbook.db")
            print(f"{last:4}  {seconds:8.3f}  {memory:18}  {files:10}  {blobs:10.1f}  {rows:13.1f}")


def takeover(folder: Path, kills: int) -> None:
    held = """SELECT g.id, w.id, w.pid FROM rb_groups g JOIN rb_workers w ON w.id = g.worker_id
              WHERE g.status = 'sampling' AND g.lost_leases = 0"""
    with running(folder, "learner.eval_on_start=false") as driver:
        for _ in range(kills):
            group, worker, pid = wait_for(driver, folder, held)[0]
            next(each for each in driver.children(recursive=True) if each.pid == pid).kill()
            killed = time.monotonic()
            taken = f"status <> 'queued' AND coalesce(worker_id, 0) <> {worker}"
            wait_for(driver, folder, f"SELECT 1 FROM rb_groups WHERE id = {group} AND {taken}")
            print(f"taken up after {time.monotonic() - killed:.1f} s", flush=True)


def _mib(folder: Path, pattern: str) -> float:
    total = 0
    for file in folder.glob(pattern):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "takeover"])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "steps":
            steps(Path(folder), arguments.steps)
        else:
            takeover(Path(folder), arguments.kills)


if __name__ == "__main__":
    main()
