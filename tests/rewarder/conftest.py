from textwrap import dedent

import pytest

from tests.support.chat_server import scripted_chat


@pytest.fixture
def judge():
    with scripted_chat() as server:
        yield server


@pytest.fixture
def plugin(tmp_path):
    """A function that writes a user's file and returns the name of its function `f`."""

    def write(source, file="mine.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(dedent(source))
        return f"{tmp_path / file}:f"

    return write
