"""TextArena's games and Gymnasium's environments, from the real packages, with scripted replies."""

import asyncio
import importlib.util
import random
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rollbook.config import load_config
from rollbook.preflight.agent import environment_checker
from rollbook_core.errors import ConfigError, DataError
from rollbook_core.types import Task
from rollbook_sampler.environments.games import load
from tests.support.episodes import Scripted, player
from tests.support.stage import until

GYMS = Path(__file__).with_name("gyms.py")


def play(model, environment, *groups, **settings):
    """Play groups side by side. Each is its replies, its size and its task's columns."""

    async def scenario():
        async with player(model, environment=environment, **settings) as play_group:
            return await asyncio.gather(
                *(play_group(Scripted(*said), "", size, **task) for said, size, task in groups)
            )

    return asyncio.run(scenario())


def story(trajectory):
    return trajectory.episode.opening, *(turn.observation for turn in trajectory.episode.turns)


def preflight(environment, *overrides, **columns):
    config = load_config("quickstart", [f"sampler.environment={environment}", *overrides])
    environment_checker(config)(Task("1", "", None, columns, "task 1"))


def test_a_textarena_game_is_played_with_its_options_and_pays_at_its_end(model):
    secret = random.Random(5).randint(1, 50)
    replies = ["no move", "[1]", f"<think>[2]?</think>{secret}"]
    game = "textarena:GuessTheNumber-v0(max_number=50)"
    [won], [unfinished] = play(
        model, game, (replies, 1, {"seed": 5}), (["[1]", "[2]", "[3]"], 1, {"seed": 5}), max_turns=3
    )
    opening, refusal, hint, _ = story(won)
    assert "between 1 and 50" in opening
    assert refusal.startswith("You attempted an invalid move")
    assert hint == "The target number is higher."  # and not the whole game again
    assert (won.ending, won.episode.reward) == ("done", 1)
    assert (unfinished.ending, unfinished.episode.reward) == ("turns_limit_error", None)


def test_a_group_gets_one_game_though_it_draws_from_the_global_state_at_each_move(model):
    import textarena

    groups = [(["[down]"], 3, {"seed": seed}) for seed in (1, 2)]
    first, second = play(model, "textarena:2048-v0", *groups, max_turns=3)
    assert len(set(map(story, first))) == len(set(map(story, second))) == 1
    assert story(first[0]) != story(second[0])
    alone = textarena.make("2048-v0-raw")
    alone.reset(num_players=1, seed=1)
    for _ in range(3):
        alone.get_observation()
        alone.step("[down]")
    assert alone.get_observation()[1][-1][1] in story(first[0])[-1]


def test_a_registered_gymnasium_environment_keeps_its_options_and_its_time_limit(model):
    group = (["go"], 3, {"reset_options": {"level": 2}})
    before = set(psutil.Process().children())
    [episodes] = play(model, f"gymnasium:{GYMS}:Dice-v0(sides=1000000)", group)
    [(opening, *rolls)] = set(map(story, episodes))
    assert opening.endswith("{'level': 2}")
    assert len(set(rolls)) == 3
    assert {(each.ending, each.episode.reward) for each in episodes} == {("done", 1.5)}
    assert set(psutil.Process().children()) <= before


def test_a_game_that_fails_costs_only_its_own_episode(model):
    causes = {
        "die": "ended its process",
        "raise": "raised KeyError",
        "four": "not (text, reward, terminated, truncated, info)",
    }
    groups = [(["go", reply], 1, {}) for reply in ("stop", *causes)]
    [whole], *failed = play(model, f"gymnasium:{GYMS}:Dice", *groups)
    assert (whole.ending, whole.episode.reward) == ("done", 0.75)
    for [trajectory], cause in zip(failed, causes.values(), strict=True):
        assert trajectory.ending == "failed_error"
        assert cause in trajectory.episode.error


def test_what_a_game_has_started_ends_with_it(model, tmp_path_factory):
    file = tmp_path_factory.mktemp("game") / "pid"
    play(model, f"gymnasium:{GYMS}:Dice", ([str(file)], 1, {}), max_new_tokens=200)
    with suppress(psutil.NoSuchProcess):
        program = psutil.Process(int(file.read_text()))
        until(lambda: program.status() == psutil.STATUS_ZOMBIE)
    assert file.exists()


def test_a_game_that_hangs_fails_its_episode(model):
    [[stuck]] = play(model, f"gymnasium:{GYMS}:Dice", (["hang"], 1, {}), tool_timeout=0.5)
    assert stuck.ending == "failed_error"
    assert "did not return in 0.5 s" in stuck.episode.error


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("gymnasium:CartPole-v1", "only text can be played"),
        (f"gymnasium:{GYMS}:Dice(faces=3)", "unexpected keyword argument 'faces'"),
        ("gymnasium:Dice-v0(sides=many)", "sides must be a number, text in quotes"),
        ("textarena:", "a name must follow"),
        ("http://127.0.0.1:8000", "as in openenv:http"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused_before_a_run_starts(environment, message):
    with pytest.raises(ConfigError, match=message):
        preflight(environment)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("TicTacToe-v0", "only games for one player"),
        ("QuantumTicTacToe-v0", "only games for one player"),
        ("Sudoko-v0", "Did you mean Sudoku-v0"),
    ],
)
def test_a_game_for_two_or_an_unknown_one_is_refused(name, message):
    with pytest.raises(ConfigError, match=message):
        load("textarena", name, {})().reset(0, None)


def test_a_game_that_garbles_its_own_log_and_reward_can_be_played():
    game = load("textarena", "Countdown-v0", {})()
    game.reset(0, None)
    assert "invalid move" in game.step("pass")[0]
    assert game.step("pass")[1:] == (0, True)


def test_a_word_game_says_what_to_download_and_downloads_nothing(tmp_path, monkeypatch):
    # In the game's process, NLTK finds no data, and a look-up of any host would be noted.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def refuse(event, _):\n"
        "    if event in ('socket.getaddrinfo', 'socket.connect'):\n"
        f"        open({str(tmp_path / 'asked')!r}, 'w').close()\n"
        "        raise OSError\n"
        "sys.addaudithook(refuse)\n"
        "import nltk\n"
        "nltk.data.path.clear()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"python -m nltk\.downloader words"):
        preflight("textarena:Hangman-v0")
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"seed": "a"}, "task 1: `seed` must be"), ({"reset_options": {"a": 1}}, "takes no `reset_")],
)
def test_a_task_that_a_game_cannot_take_is_refused(columns, message):
    with pytest.raises(DataError, match=message):
        preflight("textarena:2048-v0", **columns)


@pytest.mark.parametrize(
    "name", ["textarena:2048-v0", "gymnasium:A-v0", "openenv:http://127.0.0.1"]
)
def test_a_missing_extra_is_named(name, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=f"make setup EXTRAS={name.partition(':')[0]}`"):
        preflight(name)
