"""Episodes on real OpenEnv servers, with scripted replies."""

import asyncio
import random

import pytest
from websockets.sync.client import connect

from rollbook.config import load_config
from rollbook.preflight.agent import environment_checker, find_tools
from rollbook_core.errors import ConfigError, DataError
from rollbook_core.types import Task
from tests.support.environments import openenv_servers
from tests.support.episodes import Scripted, call, play_once, player, text_of
from tests.support.servers import free_port

SECRET = str(random.Random(3).randint(1, 9))


@pytest.fixture(scope="module")
def url():
    with openenv_servers() as address:
        yield address


@pytest.fixture
def play(model, url):
    def run(path, *replies, columns=None, **settings):
        engine, columns = Scripted(*replies), {"seed": 3} | (columns or {})
        settings |= {"environment": f"openenv:{url}/{path}", "tool_call_parser": "pythonic"}
        return play_once(model, engine, "", columns, **settings), text_of(engine.prompts[-1])

    return run


def preflight(environment, *overrides):
    own = ["data.train=builtin:seeds", "data.eval=builtin:seeds", "rewards=[environment]"]
    config = load_config("quickstart", [*own, f"sampler.environment={environment}", *overrides])
    environment_checker(config)(Task("1", "", None, {"seed": 1}, "task 1"))
    return find_tools(config)


def test_replies_are_steps_until_the_server_says_done(play):
    trajectory, shown = play("guess", "0", f"<think>0?</think>{SECRET}", "never asked for")
    turns = trajectory.episode.turns
    assert (trajectory.ending, trajectory.episode.reward) == ("done", 0.75)
    assert [(t.observation, t.reward) for t in turns] == [
        ("Try 1 was wrong.", -0.25),
        ("Right.", 1),
    ]
    assert "user\nSeed 3, up to 9.<|end|>" in shown
    assert "secret" not in shown


def test_a_tasks_reset_options_reach_the_server(play):
    trajectory, _ = play("guess", "1", columns={"reset_options": {"highest": 1}})
    assert (trajectory.episode.opening, trajectory.ending) == ("Seed 3, up to 1.", "done")


def test_an_action_of_several_fields_is_json_and_a_bad_one_may_be_tried_again(play):
    good = '```json\n{"steps": 2, "direction": "east"}\n```'
    trajectory, shown = play("walk", "east", '{"steps": "far"}', good)
    first, second, third = trajectory.episode.turns
    assert "position: 0\nhint: Go east.\n\nReply with a JSON object" in shown
    assert first.observation.startswith("That is no action.")
    assert "direction: Field required" in second.observation
    assert (third.observation, trajectory.episode.reward) == ("position: 2", 1)


def test_one_field_of_the_observations_can_be_chosen(play):
    assert play("walk(observation='hint')", "x", max_turns=1)[0].episode.opening.startswith("Go e")


def test_the_servers_tools_are_called_and_pay_and_end_the_episode(play):
    replies = (call("turn", clicks=n) for n in (2, -1, "many", 3, 1))
    trajectory, shown = play("safe", *replies)
    turns = trajectory.episode.turns
    assert "Turn the dial." in shown
    assert turns[0].calls[0].result == "The dial is at 2."
    assert "it only turns one way" in turns[1].calls[0].result
    assert [turn.state for turn in turns] == ["completed", "toolfailed", "toolfailed", "completed"]
    assert [turn.reward for turn in turns] == [-0.25, None, None, 1]
    assert (trajectory.ending, trajectory.episode.reward) == ("done", 0.75)


def test_no_call_is_made_after_the_one_that_ended_the_episode(play):
    trajectory, _ = play("safe", "[spin(clicks=5), spin(clicks=1)]", rename_tools={"turn": "spin"})
    assert "The episode is over." in trajectory.episode.turns[0].calls[1].result
    assert trajectory.episode.reward == 1


def test_answering_without_a_call_earns_zero(play):
    trajectory, _ = play("safe", "<answer>open</answer>")
    assert (trajectory.ending, trajectory.episode.reward) == ("answered", 0)


@pytest.mark.parametrize("path", ["guess", "alone"])
def test_each_episode_of_a_group_has_a_session_even_if_the_server_allows_one(model, url, path):
    async def scenario():
        async with player(model, environment=f"openenv:{url}/{path}", max_turns=2) as play:
            return await play(Scripted("0"), size=5)

    episodes = [each.episode for each in asyncio.run(scenario())]
    assert len({episode.opening for episode in episodes}) == 1
    for episode in episodes:
        assert [turn.observation for turn in episode.turns] == [f"Try {n} was wrong." for n in "12"]


def test_waiting_for_a_session_that_another_holds_has_an_end(model, url):
    with connect(f"ws{url[4:]}/alone/ws", proxy=None, open_timeout=120) as other:
        other.send('{"type": "state"}')
        other.recv()
        trajectory = play_once(model, None, environment=f"openenv:{url}/alone", tool_timeout=1)
    assert trajectory.ending == "failed_error"
    assert " 1 s" in trajectory.episode.error


@pytest.mark.parametrize(
    ("path", "replies", "cause"),
    [
        ("guess", ["0", "raise"], "the disk is full"),
        ("guess", ["0", "die"], "closed the connection"),
        ("safe", [call("turn", clicks=1), call("turn", clicks=666)], "closed the connection"),
    ],
)
def test_a_server_that_fails_or_dies_fails_the_episode(play, path, replies, cause):
    trajectory, _ = play(path, *replies)
    assert trajectory.ending == "failed_error"
    assert cause in trajectory.episode.error


def test_the_tools_are_found_before_a_run_starts(url):
    [tool] = preflight(f"openenv:{url}/safe", "data.system_prompt=Open it.")
    assert tool["function"]["parameters"]["properties"] == {"clicks": {"type": "integer"}}


@pytest.mark.parametrize(
    ("path", "overrides", "message"),
    [
        ("nothing", [], "no OpenEnv server"),
        ("guess(action='text')", [], "its actions are made of message"),
        ("walk(action='steps')", [], "its actions need direction"),
        ("walk(observation='hints')", [], "Did you mean hint"),
        ("guess(sessions='2')", [], "sessions is unknown"),
        ("guess?key=1", [], "no user or query"),
        ("guess", ["sampler.end_on_plain_reply=true"], "has no effect"),
        ("safe", [], "it has no prompt"),
        ("safe", ["data.system_prompt=Go", "sampler.deny_tools=tune"], "tune matches no tool"),
        ("safe", ["data.system_prompt=Go", "sampler.tools=textwrap:dedent"], "takes no others"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_starts(url, path, overrides, message):
    with pytest.raises((ConfigError, DataError), match=message):
        preflight(f"openenv:{url}/{path}", *overrides)


def test_a_server_that_is_down_is_refused_before_a_run_starts():
    with pytest.raises(ConfigError, match="cannot be reached"):
        preflight(f"openenv:http://127.0.0.1:{free_port()}")
