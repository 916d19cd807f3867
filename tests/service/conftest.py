import io
import json
import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from fastapi.testclient import TestClient
from PIL import Image

from rollbook.api.app import create_app
from rollbook.cli import main
from rollbook_core.errors import TRACEBACK
from rollbook_core.types import Grid, MediaItem, Pruning
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support import local_workers
from tests.support.records import SimulatedRun, trajectory
from tests.support.showcase import Showcase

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
        assert message.count("Traceback") == message.count(TRACEBACK)  # only a reward's own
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
    monkeypatch.delenv("ROLLBOOK_LAUNCHER", raising=False)
    return Project(Path(tmp_path), tiny_model, capsys)


@pytest.fixture
def project(on_ray, monkeypatch):
    local_workers.install(monkeypatch)
    return on_ray


@pytest.fixture(scope="session")
def _finished_runs():
    return {}


@pytest.fixture
def trained(project, _finished_runs, tmp_path_factory):
    """Like `project.train` in a fresh project, but later tests get a copy of the same run."""

    def train_or_copy(*overrides):
        if overrides in _finished_runs:
            shutil.copytree(_finished_runs[overrides], "runs")
        else:
            project.train(*overrides)
            _finished_runs[overrides] = shutil.copytree(
                "runs", tmp_path_factory.mktemp("run") / "runs"
            )

    return train_or_copy


@pytest.fixture(scope="module", params=["embedded", "servers"])
def shown(request, tmp_path_factory, tiny_model):
    """A live run, and two others whose rows must never show. Tests leave it as it is."""
    embedded = request.param == "embedded"
    settings = StoreSettings() if embedded else request.getfixturevalue("new_server_store")()
    with (
        Store(settings, tmp_path_factory.mktemp("shown"), create=True) as store,
        ExitStack() as stack,
    ):
        store.backend.prepare()
        showcase = Showcase(stack, store, tiny_model)
        SimulatedRun(stack, store, StalenessBudget(2, 0, 100), name="other").step()
        store.ensure_run("unstarted")
        yield showcase


@pytest.fixture(scope="module")
def client(shown):
    with TestClient(create_app(shown.store), base_url="http://127.0.0.1") as opened:
        yield opened


@pytest.fixture
def app_with_mask(tmp_path):
    """One group on a white picture of two tiles. The third token is the first of line two."""
    with Store(StoreSettings(), tmp_path, create=True) as store, ExitStack() as stack:
        store.backend.prepare()
        played = SimulatedRun(stack, store, StalenessBudget(1, 0, 9))
        Image.new("RGB", (128, 64), "white").save(png := io.BytesIO(), "PNG")
        picture = MediaItem(played.run.media.put(png.getvalue()), (128, 64), (128, 64), 0)
        mask = Pruning(np.isin(range(8), [2, 5]), (Grid(picture.digest, 4, 2, 2),), "predictor")
        plain = trajectory(pictures=(picture,))
        rollout = replace(plain, rows=(replace(plain.rows[0], pruning=mask),))
        played.sampler.submit({work.lease: [rollout] * 2 for work in played.claim()})
        yield create_app(store)
