"""The parent's side of a user's function and of a reward model, and what they share with `math`."""

import asyncio
import hashlib
import json
import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollbook_core.data.rows import BadRowError
from rollbook_core.errors import ConfigError, ModelError, RollbookError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.plugins import scripts
from rollbook_core.redaction import MASK, hide, without_keys
from rollbook_core.types import Episode, Task
from rollbook_rewarder import context
from rollbook_rewarder.isolated.arguments import CallingConvention
from rollbook_rewarder.isolated.pool import CallError, HandlerSpec, ProcessPool
from rollbook_rewarder.isolated.protocol import FunctionCall, LoggedResult, Result
from rollbook_rewarder.reward import (
    Detailed,
    Failure,
    Outcome,
    Reference,
    Request,
    Reward,
    version_of,
)
from rollbook_rewarder.settings import RewardSettings

_FUNCTION_TIMEOUT = 60
_MODEL_TIMEOUT = 300
# An async function is cancelled at its deadline, and killed only if it does not yield.
_GRACE_SECONDS = 1
_SHORTEST_HIDDEN_OPTION = 6  # a shorter one would be found in unrelated words
_MODEL_FILES = ("*.safetensors", "config.json", "tokenizer*", "chat_template*")


class IsolatedReward(Reward[Reference]):
    """A reward whose calls go to a handler in a pool's processes."""

    def __init__(self, settings: RewardSettings, pool: ProcessPool, handler: HandlerSpec) -> None:
        super().__init__(settings)
        self._pool = pool
        self._handler = handler

    async def start(self) -> None:
        try:
            await self._pool.load(self._handler)
        except CallError as error:
            cause = self._hide(str(error)).removeprefix(f"{self.settings.name}: ")
            raise ConfigError(f"rewards: {self.settings.name}: {cause}") from None

    async def close(self) -> None:
        await self._pool.close()

    async def _call(self, call: object, num_results: int = 1) -> list[Outcome]:
        try:
            results = await self._pool.call(self._handler, call)
        except CallError as error:
            results = [str(error)] * num_results
        return list(map(self._outcome, results))

    def _outcome(self, result: Result) -> Outcome:
        if isinstance(result, str):
            return Failure(self._hide(result))
        value, logged = result if isinstance(result, LoggedResult) else (result, None)
        if not isinstance(value, list):
            return value if logged is None else Detailed(value, logged)
        given = [each for each in value if each is not None]
        return Detailed(sum(given) if given else None, logged, value)

    async def _call_each(self, calls: Sequence[object]) -> list[Outcome]:
        """Run calls that give one result each."""
        return [outcome for [outcome] in await asyncio.gather(*map(self._call, calls))]

    def _hide(self, text: str) -> str:
        """Mask secrets, and options too, as one may be a key under any name."""
        secrets = [secret.get_secret_value() for secret in self.settings.secrets.values()]
        options = [v for v in _leaves(self.settings.options) if len(v) >= _SHORTEST_HIDDEN_OPTION]
        for value in sorted(filter(None, [*secrets, *options]), key=len, reverse=True):
            for spelling in (value, repr(value)[1:-1], json.dumps(value)[1:-1]):
                text = text.replace(spelling, MASK)
        return hide(text)


class FunctionReward(IsolatedReward[None]):
    """A user's function. Its signature and version are known once a child has loaded it."""

    entry_options = ("timeout", "options", "secrets", "conversational")
    rewarder_options = ("processes", "max_async_calls")

    def __init__(self, settings: RewardSettings, pool: ProcessPool, max_async_calls: int) -> None:
        secrets = {name: value.get_secret_value() for name, value in settings.secrets.items()}
        timeout = settings.timeout or _FUNCTION_TIMEOUT
        arguments: dict[str, object] = {
            "name": settings.name,
            "options": settings.options | secrets,
            "timeout": timeout,
            "has_fixed_version": settings.version is not None,
            "script": scripts.current(),
        }
        super().__init__(settings, pool, HandlerSpec("function", arguments, timeout))
        self._max_async_calls = max_async_calls

    async def start(self) -> None:
        await super().start()
        settings, info = self.settings, self._handler.info
        assert info is not None
        self._convention = CallingConvention(info.signature, settings)
        if problem := self._convention.why_not_callable():
            raise ConfigError(f"rewards: {settings.name} {problem}")
        self.scores_whole_group = info.signature.scores_whole_group
        if info.signature.is_async:
            self._handler.batch_size = self._max_async_calls
            self._handler.timeout += _GRACE_SECONDS
        function = settings.name.rpartition(":")[2]
        self.derived_version = version_of(
            info.source_digest, function, without_keys(settings.options), settings.conversational
        )

    def read_reference(self, task: Task) -> None:
        self._convention.check(task)

    async def score(self, request: Request, reference: None, indices: list[int]) -> list[Outcome]:
        if not self._convention.reads_images(request.task):
            calls = self._calls(request, indices)
        else:
            try:
                calls = await asyncio.to_thread(self._calls, request, indices)
            except (BadRowError, RollbookError) as error:
                return [Failure(f"it cannot be given the task's images: {error}")] * len(indices)
        if self.scores_whole_group:
            whole = await self._call(calls[0], len(request.completions))
            outcomes = [whole[index] for index in indices]
        else:
            outcomes = await self._call_each(calls)
        return list(map(_fitting_its_turns, outcomes, map(request.episode, indices)))

    def _calls(self, request: Request, indices: list[int]) -> list[FunctionCall]:
        if self.scores_whole_group:
            return [FunctionCall(self._convention.for_group(request), len(request.completions))]
        return [FunctionCall(self._convention.for_one(request, index), None) for index in indices]


class ModelReward(IsolatedReward[None]):
    """A sequence classifier's score of the whole conversation."""

    entry_options = ("timeout", "model")

    def __init__(self, settings: RewardSettings) -> None:
        assert settings.model is not None
        max_length = settings.model.max_length
        model = ModelSettings(**settings.model.model_dump(exclude={"max_length", "batch_size"}))
        try:
            folder = model_folder(model)
        except ModelError as error:
            raise ModelError(f"rewards: reward_model: {error}") from None
        handler = HandlerSpec(
            "reward_model",
            {"folder": folder, "settings": model, "max_length": max_length},
            timeout=settings.timeout or _MODEL_TIMEOUT,
            batch_size=settings.model.batch_size,
        )
        super().__init__(settings, ProcessPool(1), handler)
        if settings.version is None:
            files = sorted(file for pattern in _MODEL_FILES for file in folder.glob(pattern))
            self.derived_version = version_of([_digest(file) for file in files], max_length)

    def read_reference(self, task: Task) -> None:
        return None

    async def score(self, request: Request, reference: None, indices: list[int]) -> list[Outcome]:
        problem = context.missing_from_prompt(request)
        if context.shows_media(request):
            problem = "the task has a picture, and a reward model reads only text"
        if problem:
            return [Failure(problem)] * len(indices)
        chats = [
            [*context.full_prompt(request, index), *context.reply_messages(request, index)]
            for index in indices
        ]
        return await self._call_each(chats)


def _fitting_its_turns(outcome: Outcome, episode: Episode | None) -> Outcome:
    if not isinstance(outcome, Detailed) or outcome.by_turn is None:
        return outcome
    if episode is None:
        listed = reprlib.repr(outcome.by_turn)
        return Failure(f"returned {listed}, not a number. Only an episode takes one for each turn")
    if len(outcome.by_turn) != len(episode.turns):
        return Failure(f"returned {len(outcome.by_turn)} scores for {len(episode.turns)} turns")
    return outcome


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from _leaves(each)
    elif isinstance(value, str | int):
        yield str(value)


def _digest(file: Path) -> str:
    if re.fullmatch("[0-9a-f]{64}", name := file.resolve().name):
        return name  # the hub's cache names a large file by this same digest
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
