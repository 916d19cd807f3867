"""TextArena's and Gymnasium's interfaces as one, inside the process of an episode."""

import importlib
import random
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.plugins.loading import load_module

_MISSING_CORPUS = re.compile(r"nltk\.download\('(\w+)'\)")
_PLAYER = 0


class Game(ABC):
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._env: Any = None

    def reset(self, seed: int, options: dict[str, object] | None) -> str:
        # Some draw as they are made, and some never pass their seed on.
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        self._env = self._make()
        return self._begin(seed, options)

    @abstractmethod
    def _begin(self, seed: int, options: dict[str, object] | None) -> str: ...

    @abstractmethod
    def step(self, action: str) -> tuple[str | None, float | None, bool]: ...

    def close(self) -> None:
        if hasattr(self._env, "close"):
            self._env.close()


class TextArenaGame(Game):
    def _begin(self, seed: int, options: dict[str, object] | None) -> str:
        try:
            self._env.reset(num_players=1, seed=seed)
        except (AssertionError, ValueError) as error:
            if "player" not in str(error).lower():
                raise
            raise ConfigError(f"only games for one player can be played ({error})") from None
        if (players := self._env.state.num_players) != 1:  # some ignore the number they are given
            raise ConfigError(f"only games for one player can be played, and it has {players}")
        return self._news()

    def step(self, action: str) -> tuple[str | None, float | None, bool]:
        is_over, _ = self._env.step(action=action)
        if not is_over:
            return self._news() or "Your move.", None, False
        news = self._news()
        rewards, outcomes = self._env.close()
        if outcomes[_PLAYER]["invalid_move"] and isinstance(rewards[_PLAYER], str):
            return news or None, 0.0, True  # a few games give the reason in place of the reward
        return news or None, float(rewards[_PLAYER]), True

    def close(self) -> None:
        """TextArena's `close` only hands over the rewards."""

    def _news(self) -> str:
        """Its wrappers repeat the whole game at each turn, which the conversation already holds."""
        from textarena import ObservationType, Wrapper

        game = self._env
        while isinstance(game, Wrapper):
            game = game.env
        _, messages = game.get_observation()
        own_move = (_PLAYER, ObservationType.PLAYER_ACTION)
        news = [text for sender, text, kind in messages if (sender, kind) != own_move]
        # A few games note the player's move with their arguments in the wrong order.
        return "\n".join(text for text in news if isinstance(text, str))


class GymnasiumGame(Game):
    def _begin(self, seed: int, options: dict[str, object] | None) -> str:
        space = getattr(self._env, "action_space", None)
        if getattr(getattr(space, "dtype", None), "kind", "U") in "biuf":
            raise ConfigError(f"its actions are {space}, and only text can be played")
        match self._env.reset(seed=seed, **({"options": options} if options else {})):
            case (str(observation), _):
                return observation
            case other:
                raise ConfigError(f"it returned {other!r:.80}, not (text, info)")

    def step(self, action: str) -> tuple[str | None, float | None, bool]:
        match self._env.step(action):
            case (str() | None as observation, reward, terminated, truncated, _):
                paid = None if reward is None else float(reward)
                return observation, paid, bool(terminated or truncated)
            case other:
                shape = "(text, reward, terminated, truncated, info)"
                raise ConfigError(f"it returned {other!r:.80}, not {shape}")


def load(kind: str, name: str, options: dict[str, object]) -> Callable[[], Game]:
    """Import all that a game needs, once for all episodes, and return what makes one."""
    if kind == "textarena":
        return partial(TextArenaGame, partial(_textarena(name), **options))
    return partial(GymnasiumGame, partial(_gymnasium(name), **options))


def explained(error: BaseException) -> BaseException:
    if isinstance(error, LookupError) and (corpus := _MISSING_CORPUS.search(str(error))):
        return ConfigError(
            f"it needs NLTK's data `{corpus[1]}`, which a run never downloads. "
            f"Run `python -m nltk.downloader {corpus[1]}` on each machine that samples."
        )
    return error


def _textarena(name: str) -> Callable[..., object]:
    import nltk

    # The word games would ask NLTK's server for their data, some of them in every episode.
    nltk.download = lambda *_, **__: False
    from textarena.envs.registration import ENV_REGISTRY, make

    if name not in ENV_REGISTRY:
        raise ConfigError(f"TextArena has no such game.{did_you_mean(name, ENV_REGISTRY)}")
    _import_entry_point(ENV_REGISTRY[name].entry_point)
    return partial(make, name)


def _gymnasium(name: str) -> Callable[..., object]:
    source, _, identifier = name.rpartition(":")
    # Importing a module is what registers its environments.
    if source and callable(found := getattr(load_module(name), identifier, None)):
        return found
    import gymnasium

    ids = list(gymnasium.registry)
    matching = [each for each in ids if identifier in (each, re.sub(r"-v\d+$", "", each))]
    if not matching:
        hint = did_you_mean(identifier, ids) or (
            " Name the module that registers it too, as in gymnasium:MODULE:ID."
        )
        raise ConfigError(f"Gymnasium has no environment {identifier}.{hint}")
    _import_entry_point(gymnasium.registry[matching[-1]].entry_point)
    # Its checker would warn about every text that holds a space or a comma.
    return partial(gymnasium.make, identifier, disable_env_checker=True)


def _import_entry_point(entry_point: object) -> None:
    if isinstance(entry_point, str):
        importlib.import_module(entry_point.partition(":")[0])
