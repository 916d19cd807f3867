"""Scoring groups of completions with the configured rewards."""

import asyncio
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from rollbook_core.errors import DataError, did_you_mean
from rollbook_core.redaction import hide
from rollbook_core.types import Score, Task, Verdict
from rollbook_rewarder.background import Background
from rollbook_rewarder.catalog import build_rewards, refuse_idle_settings
from rollbook_rewarder.episodes import capped_at_limits, verdicts_by_ending
from rollbook_rewarder.isolated.rewards import FunctionReward
from rollbook_rewarder.reward import NOT_APPLICABLE, Failure, Outcome, Request, Reward
from rollbook_rewarder.rules import RuleReward
from rollbook_rewarder.rules.text import show
from rollbook_rewarder.settings import RewarderSettings, RewardSettings

T = TypeVar("T")
_LONGEST_ERROR = 1000
_SYNONYMS = {"agentcpm": "asearcher", "asearcher": "agentcpm"}


class TaskChecker:
    """Refuses a task that the rewards could not score."""

    def __init__(self, scorer: "Scorer") -> None:
        self._scorer, self.versions = scorer, scorer.versions

    def __call__(self, task: Task) -> None:
        if not self._scorer.check(task):
            raise DataError(f"{task.where}: no reward with a weight applies to this task.")


def task_checker(
    rewards: Sequence[RewardSettings], settings: RewarderSettings | None = None
) -> TaskChecker:
    """Check the rewards and find their versions, without loading a model or calling a judge."""
    scorer = Scorer(rewards, settings)
    refuse_idle_settings(rewards, scorer.settings)
    try:  # only a user's function must be loaded to know what it needs
        scorer.start([reward for reward in scorer.rewards if isinstance(reward, FunctionReward)])
    finally:
        scorer.close()
    return TaskChecker(scorer)


def names_of(reward: RewardSettings) -> set[str]:
    """Return the names by which a task's `score_funcs` may choose a reward."""
    name = reward.name
    return {reward.label or name, name, name.rpartition(":")[2], _SYNONYMS.get(name, name)}


@dataclass
class _Column:
    """One reward's scores for a group, by place, and the places still to be scored."""

    reward: Reward
    scores: dict[int, Score]
    places: list[int]
    reference: Any = None

    def fill(self, outcomes: Sequence[Outcome]) -> None:
        for place, outcome in zip(self.places, outcomes, strict=True):
            if isinstance(outcome, float) and not math.isfinite(outcome):
                outcome = Failure(f"returned {outcome}, not a number")
            value, error = (
                (None, hide(outcome.error)[:_LONGEST_ERROR])
                if isinstance(outcome, Failure)
                else (outcome, None)
            )
            self.scores[place] = Score(self.reward.label, self.reward.version, value, error)
        self.places = []


class Scorer:
    """Use it in a `with` block, from any thread. Rules run in the caller's; the rest do not."""

    def __init__(
        self, rewards: Sequence[RewardSettings], settings: RewarderSettings | None = None
    ) -> None:
        self.settings = settings or RewarderSettings()
        self.rewards = build_rewards(rewards, self.settings)
        self._background: Background | None = None
        self._by_name = {reward.label: [reward] for reward in self.rewards}
        for reward in self.rewards:
            for other in names_of(reward.settings):
                if all(other != each.label for each in self.rewards):
                    self._by_name.setdefault(other, []).append(reward)

    def __enter__(self) -> Self:
        try:
            self.start(self.rewards)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self, rewards: Sequence[Reward]) -> None:
        for reward in rewards:
            if not isinstance(reward, RuleReward):
                self._background = self._background or Background()
                self._background.submit(reward.start()).result()

    def close(self) -> None:
        async def close_rewards() -> None:
            for reward in self.rewards:
                await reward.close()

        if self._background:
            self._background.close(close_rewards())
            self._background = None

    @property
    def versions(self) -> dict[str, str]:
        """Each reward's, by label. That of a user's function is known once it has started."""
        return {reward.label: reward.version for reward in self.rewards}

    @property
    def reads_token_ids(self) -> bool:
        return any(isinstance(reward, FunctionReward) for reward in self.rewards)

    def check(self, task: Task) -> bool:
        """Refuse a task whose reference is malformed. Return whether a weighted reward applies."""
        applies, label = False, "score_funcs"
        try:
            for reward in self._chosen(task):
                label = reward.label
                applies |= reward.read(task) is not NOT_APPLICABLE and reward.settings.weight != 0
        except ValueError as error:
            ending = "" if str(error).endswith("?") else "."
            raise DataError(f"{task.where or task.key}: {label} {error}{ending}") from None
        return applies

    def score(self, request: Request) -> list[Verdict]:
        return self.submit(request).result()

    def submit(self, request: Request) -> Future[list[Verdict]]:
        """Begin scoring a group. The result has a verdict for each wanted completion."""
        settled = verdicts_by_ending(request)
        places = [place for place in request.places if place not in settled]
        columns = [self._begin(reward, request, places) for reward in self.rewards]
        if any(column.places for column in columns):
            assert self._background is not None, "the scorer was not started"
            return self._background.submit(_finish(request, columns))
        done: Future[list[Verdict]] = Future()
        done.set_result(_verdicts(request, columns))
        return done

    def in_order(self, work: Iterable[tuple[T, Request]]) -> Iterator[tuple[T, list[Verdict]]]:
        """Score a stream of groups, several at a time."""
        pending: deque[tuple[T, Future[list[Verdict]]]] = deque()
        for item, request in work:
            pending.append((item, self.submit(request)))
            while pending and (len(pending) >= self.settings.max_groups or pending[0][1].done()):
                oldest, result = pending.popleft()
                yield oldest, result.result()
        yield from ((item, result.result()) for item, result in pending)

    def _chosen(self, task: Task) -> list[Reward]:
        names = task.columns.get("score_funcs")
        if names is None:
            return self.rewards
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"must be a list of names, not {show(names)}")
        if unknown := [name for name in names if name not in self._by_name]:
            labels = ", ".join(reward.label for reward in self.rewards)
            hint = did_you_mean(unknown[0], self._by_name) or " Add it there"
            if task.where and not hint.endswith("?"):
                hint += ", or ignore it with data.columns.score_funcs=null (--column score_funcs=)"
            raise ValueError(
                f"names {show(unknown[0])}, which is not in `rewards` ({labels}).{hint}"
            )
        return [reward for name in names for reward in self._by_name[name]]

    def _begin(self, reward: Reward, request: Request, places: list[int]) -> _Column:
        keys = {place: (place, reward.label, reward.version) for place in places}
        known = {place: request.known[key] for place, key in keys.items() if key in request.known}
        column = _Column(reward, known, [place for place in keys if place not in known])
        if not column.places:
            return column
        try:
            chosen = reward in self._chosen(request.task)
            column.reference = reward.read(request.task) if chosen else NOT_APPLICABLE
        except ValueError as error:
            column.fill([Failure(f"task {request.task.key}: {error}")] * len(column.places))
            return column
        if column.reference is NOT_APPLICABLE:
            column.fill([None] * len(column.places))
        elif isinstance(reward, RuleReward):
            column.fill(reward.score_now(request, column.reference, column.places))
        return column


async def _finish(request: Request, columns: list[_Column]) -> list[Verdict]:
    async def fill(column: _Column) -> None:
        column.fill(await column.reward.score(request, column.reference, column.places))

    await asyncio.gather(*(fill(column) for column in columns if column.places))
    return _verdicts(request, columns)


def _verdicts(request: Request, columns: list[_Column]) -> list[Verdict]:
    weights = [column.reward.settings.weight for column in columns]
    settled = verdicts_by_ending(request)

    def add_up(place: int) -> Verdict:
        scores = tuple(column.scores[place] for column in columns)
        return Verdict(_total(scores, weights), scores)

    verdicts = {place: settled.get(place) or add_up(place) for place in request.places}
    return list(capped_at_limits(request, verdicts).values())


def _total(scores: Sequence[Score], weights: Sequence[float]) -> float | None:
    """A sum with a failed term is unknown, and so is one with no terms: neither is a zero."""
    terms = []
    for score, weight in zip(scores, weights, strict=True):
        if weight and score.error is not None:
            return None
        if weight and score.value is not None:
            terms.append(weight * score.value)
    return total if terms and math.isfinite(total := sum(terms)) else None
