import json
from pathlib import Path

import pytest
import yaml

from rollbook.cli import main
from tests.support import local_workers

REWARDS = '''
def letters(completion):
    """Something that a tiny random model can learn in a few steps."""
    return sum(c.isascii() and c.isalpha() for c in completion) / 8

def constant(completion):
    return 1.0

def broken(completion):
    raise ValueError("the checker is broken")

def flaky(completion):
    if len(completion) % 4 == 0:
        raise TimeoutError("no answer")
    return letters(completion)
'''


class Project:
    """A user's folder: a config, task files and a reward function."""

    def __init__(self, folder, model, capsys=None):
        self.folder, self._capsys = folder, capsys
        (folder / "mine.py").write_text(REWARDS)
        self.write_tasks(
            "train.jsonl", [{"prompt": f"Task {i}", "answer": "abc"} for i in range(200)]
        )
        self.write_tasks("eval.jsonl", [{"question": f"Q{i}", "answer": "abc"} for i in range(48)])
        config = {
            "model": {"name": str(model)},
            "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
            "sampler": {"max_new_tokens": 8},
            "rewards": ["mine.py:letters"],
            "learner": {"max_steps": 4, "groups_per_step": 3, "learning_rate": 5e-3},
        }
        (folder / "toy.yaml").write_text(yaml.safe_dump(config))

    def write_tasks(self, name, rows):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(self, *words):
        self._capsys.readouterr()
        status, captured = main([str(word) for word in words]), self._capsys.readouterr()
        assert status == 0, captured.err
        return captured.out

    def train(self, *overrides):
        return self.run("train", "toy.yaml", *overrides)

    def refusal(self, *words):
        self._capsys.readouterr()
        assert main([str(word) for word in words]) == 1
        message = self._capsys.readouterr().err
        assert "Traceback" not in message
        return message

    def failure(self, *words):
        """Return the report of a command that finds something wrong."""
        self._capsys.readouterr()
        assert main([str(word) for word in words]) == 1
        return self._capsys.readouterr().out

    def sql(self, query, run="toy", url=None):
        where = ["--url", url] if url else ["--dir", self.folder / "runs" / run]
        lines = self.run("sql", *where, "--json", query).splitlines()
        return [tuple(json.loads(line).values()) for line in lines]

    def value(self, query, **where):
        [(only,)] = self.sql(query, **where)
        return only


@pytest.fixture
def on_ray(tmp_path, tiny_model, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.delenv("ROLLBOOK_DATABASE_URL", raising=False)
    return Project(Path(tmp_path), tiny_model, capsys)


@pytest.fixture
def project(on_ray, monkeypatch):
    local_workers.install(monkeypatch)
    return on_ray
