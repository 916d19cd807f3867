import json
import shutil

import numpy as np
import pytest

from rollbook.cli import main
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.scripted import hacked_run


@pytest.fixture(scope="session")
def _default_layout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layout")
    for name in ("empty", "hacked", "mended"):
        if name != "empty":
            shutil.copytree(folder / "empty", folder / "runs" / name)
        place = folder / ("empty" if name == "empty" else f"runs/{name}")
        with Store(StoreSettings(), place, create=True) as store:
            if name != "empty":
                hacked_run(store, np.random.default_rng(0), name, mended=name == "mended")
    return folder


@pytest.fixture
def here(_default_layout, tmp_path, monkeypatch):
    """A working directory with runs/hacked, runs/mended, and a store without runs in empty."""
    monkeypatch.chdir(shutil.copytree(_default_layout, tmp_path / "here"))
    monkeypatch.delenv("ROLLBOOK_DATABASE_URL", raising=False)
    return tmp_path / "here"


@pytest.fixture
def empty(here):
    with Store(StoreSettings(), here / "empty") as store:
        yield store


@pytest.fixture
def rollbook(here, capsys):
    """Run a command, and return what it printed: parsed with --json, and its error if it fails."""

    def run(*words, status=0):
        assert main(list(words)) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        if status:
            return printed.err
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run
