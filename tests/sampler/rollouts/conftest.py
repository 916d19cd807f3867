from pathlib import Path

import pytest

from tests.support.episodes import play_once
from tests.support.models import make_model


@pytest.fixture(scope="session")
def toys():
    return Path(__file__).with_name("toys.py")


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


@pytest.fixture
def play(roomy_model, toys):
    def run(engine, *, model=roomy_model, tools=("add", "echo", "page", "broken"), **settings):
        if tools:
            settings = {"tool_call_parser": "pythonic"} | settings
        named = [f"{toys}:{name}" for name in tools]
        return play_once(model, engine, tools=named, **settings)

    return run
