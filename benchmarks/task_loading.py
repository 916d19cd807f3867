"""Time loading a large task file as a run does: read and hash it, then read and store it."""

import argparse
import hashlib
import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from rollbook_core.data import DataSettings, read_tasks
from rollbook_storage.queues.tasks import TaskOrder, add_dataset
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store


def write_tasks(path: Path, rows: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(rows):
            crates, pears = draw.randint(2, 999), draw.randint(2, 999)
            question = (
                f"A market stall receives {crates} crates, and each crate holds {pears} pears. "
                "How many pears does the stall receive in all?"
            )
            row = {"id": number, "question": question, "answer": str(crates * pears), "level": 1}
            file.write(json.dumps(row) + "\n")


def load(file: Path, run_dir: Path) -> dict[str, float]:
    data, digest, count = DataSettings(train=str(file)), hashlib.sha256(), 0
    start, cpu_start = time.perf_counter(), time.process_time()
    for task in read_tasks(data, "train", seed=0):
        digest.update(json.dumps([task.key, task.prompt, task.answer, task.columns]).encode())
        count += 1
    hashed = time.perf_counter()
    with Store(StoreSettings(), run_dir, create=True) as store:
        run, tasks = store.ensure_run("benchmark"), read_tasks(data, "train", seed=0)
        add_dataset(run, "train", str(file), digest.hexdigest(), tasks, TaskOrder(seed=0))
    end = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "tasks": count,
        "file_mib": file.stat().st_size / 2**20,
        "read_and_hash_seconds": hashed - start,
        "read_and_store_seconds": end - hashed,
        "seconds": end - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "peak_mib": peak / (2**20 if sys.platform == "darwin" else 2**10),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--rows", type=int, default=1_000_000, help="Rows to generate.")
    source.add_argument("--file", type=Path, help="A task file of your own.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        file = arguments.file or Path(scratch, "tasks.jsonl")
        if arguments.file is None:
            write_tasks(file, arguments.rows)
        figures = load(file, Path(scratch, "run"))
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
