"""Write tests/stored/NAME.tar.xz: a tiny run as this release stores it, for later ones to open.

Run `python -m scripts.make_stored_run NAME` after a change to a stored format. Never replace one.
"""

import json
import os
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

import rollbook
from tests.support.models import make_model

CONFIG = {
    "run": {"name": "kept", "dir": "run"},
    "model": {"name": "./model", "torch_dtype": "bfloat16"},
    "data": {"train": "tasks.jsonl", "eval": "tasks.jsonl", "max_eval_tasks": 2},
    "sampler": {"max_new_tokens": 8, "num_generations": 4, "top_logprobs": 2, "max_staleness": 0},
    "rewards": ["letters.py:letters"],
    "learner": {"max_steps": 2, "groups_per_step": 2, "learning_rate": 1e-5},
}
REWARD = "def letters(completion):\n    return sum(map(str.isalpha, completion)) / 8\n"


def make_run() -> None:
    make_model(Path("model"), hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    Path("kept.yaml").write_text(yaml.safe_dump(CONFIG))
    Path("letters.py").write_text(REWARD)
    Path("tasks.jsonl").write_text("".join(f'{{"prompt": "Task {n}"}}\n' for n in range(12)))
    rollbook.train("kept.yaml")


def record_views() -> None:
    with closing(sqlite3.connect("run/rollbook.db", isolation_level=None)) as db:
        db.execute("UPDATE rb_workers SET host = 'localhost'")
        db.execute("VACUUM")
        db.row_factory = sqlite3.Row
        names = [row[0] for row in db.execute("SELECT name FROM sqlite_schema WHERE type = 'view'")]
        views = {name: list(map(dict, db.execute(f"SELECT * FROM {name}"))) for name in names}
    Path("views.json").write_text(json.dumps(views))


def main() -> None:
    out = Path("tests/stored", f"{sys.argv[1]}.tar.xz").absolute()
    out.parent.mkdir(exist_ok=True)
    os.environ["RAY_ADDRESS"] = "local"
    with TemporaryDirectory(prefix="rollbook-") as folder:
        os.chdir(folder)
        make_run()
        record_views()
        with tarfile.open(out, "x:xz") as archive:
            for name in sorted(set(os.listdir()) - {"__pycache__"}):
                archive.add(name)


if __name__ == "__main__":
    main()
