"""The parent's side of the rewards that run in child processes."""

import asyncio
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollbook_core.data.rows import BadRowError
from rollbook_core.errors import ConfigError, ModelError, RollbookError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.plugins import scripts
from rollbook_core.redaction import MASK, hide, without_keys
from rollbook_core.types import Task
from rollbook_rewarder import conversations, pictures
from rollbook_rewarder.isolated.arguments import Arguments, Convention
from rollbook_rewarder.isolated.pool import Pool, Target
from rollbook_rewarder.isolated.process import CallError
from rollbook_rewarder.reward import Failure, Outcome, Request, Reward, version_of
from rollbook_rewarder.settings import RewardSettings

# An async function is cancelled at its deadline, and killed only if it does not yield.
_GRACE_SECONDS = 1
_SHORTEST_HIDDEN_OPTION = 6  # a shorter one would be found in unrelated words
_MODEL_FILES = ("*.safetensors", "config.json", "tokenizer*", "chat_template*")


class IsolatedReward(Reward):
    def __init__(
        self,
        settings: RewardSettings,
        pool: Pool,
        handler: str,
        seconds: float,
        /,
        **arguments: Any,
    ) -> None:
        super().__init__(settings)
        self._pool = pool
        self._target = Target(f"{__package__}.{handler}", arguments, settings.timeout or seconds)

    async def start(self) -> None:
        try:
            await self._pool.load(self._target)
        except CallError as error:
            cause = self._hide(str(error)).removeprefix(f"{self.settings.name}: ")
            raise ConfigError(f"rewards: {self.settings.name}: {cause}") from None

    async def close(self) -> None:
        await self._pool.close()

    async def _call(self, arguments: Any, size: int = 1) -> list[Outcome]:
        try:
            results = await self._pool.call(self._target, arguments)
        except CallError as error:
            results = [str(error)] * size
        return [Failure(self._hide(each)) if isinstance(each, str) else each for each in results]

    async def _call_each(self, calls: list[Any]) -> list[Outcome]:
        return [outcome for [outcome] in await asyncio.gather(*map(self._call, calls))]

    def _hide(self, text: str) -> str:
        """Mask secrets, and options too, as one may be a key under any name."""
        secrets = [secret.get_secret_value() for secret in self.settings.secrets.values()]
        options = [v for v in _leaves(self.settings.options) if len(v) >= _SHORTEST_HIDDEN_OPTION]
        for value in sorted(filter(None, [*secrets, *options]), key=len, reverse=True):
            for spelling in (value, repr(value)[1:-1], json.dumps(value)[1:-1]):
                text = text.replace(spelling, MASK)
        return hide(text)


class ModelReward(IsolatedReward):
    def __init__(self, settings: RewardSettings) -> None:
        assert settings.model is not None
        max_length = settings.model.max_length
        model = ModelSettings(**settings.model.model_dump(exclude={"max_length", "batch_size"}))
        try:
            folder = model_folder(model)
        except ModelError as error:
            raise ModelError(f"rewards: reward_model: {error}") from None
        arguments = {"folder": folder, "settings": model, "max_length": max_length}
        super().__init__(settings, Pool(1), "model", 300, **arguments)
        self._target.width = settings.model.batch_size
        if settings.version is None:
            files = sorted(file for pattern in _MODEL_FILES for file in folder.glob(pattern))
            self.derived_version = version_of([_digest(file) for file in files], max_length)

    async def score(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        problem = conversations.lost_question(request)
        if pictures.has_pictures(request):
            problem = "the task has a picture, and a reward model reads only text"
        if problem:
            return [Failure(problem)] * len(places)
        chats = [
            [*conversations.whole_question(request, place), *conversations.replies(request, place)]
            for place in places
        ]
        return await self._call_each(chats)


class FunctionReward(IsolatedReward):
    def __init__(self, settings: RewardSettings, pool: Pool, max_async_calls: int) -> None:
        secrets = {name: value.get_secret_value() for name, value in settings.secrets.items()}
        self._max_async_calls = max_async_calls
        fixed = settings.options | secrets
        super().__init__(settings, pool, "function", 60, name=settings.name, fixed=fixed)
        self._target.arguments |= {
            "timeout": self._target.timeout,
            "versioned": settings.version is not None,
            "script": scripts.current(),
        }

    async def start(self) -> None:
        await super().start()
        (signature, source), settings = self._target.facts, self.settings
        self._convention = Convention(signature, settings)
        if problem := self._convention.misfit():
            raise ConfigError(f"rewards: {settings.name} {problem}")
        self.sees_group = signature.sees_group
        if signature.is_async:
            self._target.width = self._max_async_calls
            self._target.timeout += _GRACE_SECONDS
        function, options = settings.name.rpartition(":")[2], without_keys(settings.options)
        self.derived_version = version_of(source, function, options, settings.conversational)

    def read(self, task: Task) -> None:
        self._convention.check(task)

    async def score(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        if not self._convention.reads_images(request.task):
            calls = self._calls(request, places)
        else:
            try:
                calls = await asyncio.to_thread(self._calls, request, places)
            except (BadRowError, RollbookError) as error:
                return [Failure(f"it cannot be given the task's images: {error}")] * len(places)
        if not self.sees_group:
            return await self._call_each(calls)
        outcomes = await self._call(calls[0], len(request.completions))
        return [outcomes[place] for place in places]

    def _calls(self, request: Request, places: list[int]) -> list[tuple[Arguments, int | None]]:
        if self.sees_group:
            return [(self._convention.for_group(request), len(request.completions))]
        return [(self._convention.for_one(request, place), None) for place in places]


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif isinstance(value, str | int):
        yield str(value)


def _digest(file: Path) -> str:
    if re.fullmatch("[0-9a-f]{64}", name := file.resolve().name):
        return name  # the hub's cache names a large file by this same digest
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
