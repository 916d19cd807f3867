"""What a run remembers of an environment's name."""

import pytest

from rollbook_sampler.environments.names import code_of, without_location


@pytest.mark.parametrize(
    ("name", "remembered", "code"),
    [
        ("/a/game.py:Game", "game.py:Game", "/a/game.py:Game"),
        ("gymnasium:/a/game.py:Game(size=3)", "game.py:Game(size=3)", "/a/game.py:Game"),
        ("openenv:http://127.0.0.1:1", "openenv", "openenv"),
        ("openenv:http://127.0.0.1:2(action='a')", "openenv(action='a')", "openenv(action='a')"),
    ],
)
def test_it_keeps_its_options_and_follows_its_code_but_may_move(name, remembered, code):
    assert (without_location(name), code_of(name)) == (remembered, code)
