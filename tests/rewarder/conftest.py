from textwrap import dedent

import pytest

from tests.rewarder.support import scorer_of
from tests.support.chat_server import scripted_chat


@pytest.fixture
def judge():
    with scripted_chat() as server:
        yield server


@pytest.fixture(scope="module")
def math_scorer():
    """It is shared, since its process takes a second to load sympy."""
    with scorer_of("math", processes=1) as scorer:
        yield scorer


@pytest.fixture
def plugin(tmp_path):
    """A function that writes a user's file and returns the name of its function `f`."""

    def write(source, file="mine.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(dedent(source))
        return f"{tmp_path / file}:f"

    return write
