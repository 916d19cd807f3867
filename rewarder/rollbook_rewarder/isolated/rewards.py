"""The parent's side of the rewards that run in child processes."""

import asyncio
from typing import Any

from rollbook_core.errors import ConfigError, ModelError, did_you_mean
from rollbook_core.hub import model_folder
from rollbook_core.records import Task
from rollbook_core.settings import ModelSettings
from rollbook_rewarder import episodes
from rollbook_rewarder.isolated.pool import Pool, Target
from rollbook_rewarder.isolated.process import CallError
from rollbook_rewarder.reward import Failure, Outcome, Request, Reward, version_of
from rollbook_rewarder.settings import RewardSettings

# Names that other trainers and datasets give to the completion and the reference.
_COMPLETION_NAMES = ("completion", "solution_str")
_ANSWER_NAMES = ("answer", "solution", "ground_truth", "reference")
_GROUP_NAMES = ("completions", "prompts", "completion_ids")
_TRL_EXTRAS = ("trainer_state", "log_metric", "log_extra")
# An async function is cancelled at its deadline, and killed only if it does not yield.
_GRACE_SECONDS = 1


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
        for secret in filter(None, self.settings.secrets.values()):
            text = text.replace(secret.get_secret_value(), "***")
        return text


class ModelReward(IsolatedReward):
    def __init__(self, settings: RewardSettings) -> None:
        assert settings.model is not None
        self._max_length = settings.model.max_length
        model = ModelSettings(**settings.model.model_dump(exclude={"max_length", "batch_size"}))
        try:
            folder = model_folder(model)
        except ModelError as error:
            raise ModelError(f"rewards: reward_model: {error}") from None
        arguments = {"folder": folder, "settings": model, "max_length": self._max_length}
        super().__init__(settings, Pool(1), "model", 300, **arguments)
        self._target.width = settings.model.batch_size

    async def start(self) -> None:
        await super().start()
        self.derived_version = version_of(self._target.facts, self._max_length)

    async def score(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        prompt = request.task.prompt
        return await self._call_each([(prompt, request.completions[place]) for place in places])


class FunctionReward(IsolatedReward):
    def __init__(self, settings: RewardSettings, pool: Pool, max_async_calls: int) -> None:
        secrets = {name: value.get_secret_value() for name, value in settings.secrets.items()}
        self._fixed, self._max_async_calls = settings.options | secrets, max_async_calls
        super().__init__(settings, pool, "function", 60, name=settings.name, fixed=self._fixed)
        self._target.arguments |= {
            "timeout": self._target.timeout,
            "versioned": settings.version is not None,
        }

    async def start(self) -> None:
        await super().start()
        facts, settings = self._target.facts, self.settings
        names = set(facts["names"])
        self.sees_group = names.isdisjoint(_COMPLETION_NAMES) and not names.isdisjoint(_GROUP_NAMES)
        if problem := self._misfit(facts):
            raise ConfigError(f"rewards: {settings.name} {problem}")
        given = (*_GROUP_NAMES, *_TRL_EXTRAS) if self.sees_group else _COMPLETION_NAMES
        always = {*given, "prompt", "question", "completion_ids", "episode", *self._fixed}
        self._needed = [name for name in facts["required"] if name not in always]
        if facts["is_async"]:
            self._target.width = self._max_async_calls
            self._target.timeout += _GRACE_SECONDS
        self.derived_version = version_of(
            facts["source"],
            settings.name.rpartition(":")[2],
            settings.options,
            settings.conversational,
        )

    def read(self, task: Task) -> None:
        for name in self._needed:
            if name not in task.columns and (name not in _ANSWER_NAMES or task.answer is None):
                has = ["prompt", *(["answer"] if task.answer is not None else []), *task.columns]
                raise ValueError(f"takes `{name}`, but the task has only {', '.join(has)}")

    async def score(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        task, ids = request.task, request.token_ids
        size = len(request.completions)
        named = (name for name in _ANSWER_NAMES if name in self._target.facts["names"])
        shared = {"answer": task.answer}
        shared |= dict.fromkeys(named if task.answer is not None else (), task.answer)
        if "question" in self._target.facts["names"]:  # that column may have become the prompt
            shared["question"] = task.prompt
        rows = [{**shared, **columns} for columns in request.columns or [task.columns] * size]
        if "episode" in self._target.facts["names"]:
            rows = [{"episode": episodes.describe(request, p)} | row for p, row in enumerate(rows)]
        if self.sees_group:
            outcomes = await self._call((self._group_arguments(request, rows), size), size)
            return [outcomes[place] for place in places]
        names = [name for name in _COMPLETION_NAMES if name in self._target.facts["names"]]
        own = (
            rows[place]
            | dict.fromkeys(["completion", *names], request.completions[place])
            | {"prompt": task.prompt, "completion_ids": ids[place] if ids else None}
            for place in places
        )
        return await self._call_each([(each, None) for each in own])

    def _group_arguments(self, request: Request, rows: list[dict[str, Any]]) -> dict[str, Any]:
        prompt, size = request.task.prompt, len(request.completions)
        completions: list[Any] = list(request.completions)
        conversational = self.settings.conversational
        if conversational or (conversational is None and not isinstance(prompt, str)):
            completions = [[{"role": "assistant", "content": text}] for text in completions]
            prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names} | {
            "prompt": [prompt] * size,
            "prompts": [prompt] * size,
            "completions": completions,
            "completion_ids": request.token_ids,
            "trainer_state": request.step,
        }

    def _misfit(self, facts: dict[str, Any]) -> str | None:
        names = facts["names"]
        if facts["positional"]:
            return (
                f"takes `{facts['positional'][0]}` by position only; arguments are given by name."
            )
        if not (self.sees_group or facts["takes_any"] or set(names) & set(_COMPLETION_NAMES)):
            return f"must take `completion` or `completions`, but takes ({', '.join(names)})."
        for option in self._fixed:
            if option in (*_COMPLETION_NAMES, *_GROUP_NAMES, "prompt", "answer"):
                return f"is given `{option}` with each call, so it cannot be an option."
            if option not in names and not facts["takes_any"]:
                return f"takes no option `{option}`.{did_you_mean(option, names)}"
        if self.settings.conversational is not None and not self.sees_group:
            return "does not take `completions`, so conversational has no effect. Remove it."
        return None
