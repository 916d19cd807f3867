"""Scoring groups of completions with the configured rewards.

Rules run at once, in the caller's thread. The other rewards wait for a judge or a child process, so
they run together on an event loop that the scorer keeps on a thread of its own. A completion's
reward is the weighted sum of its scores.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self, TypeVar

from rollbook_core.errors import TRACEBACK, DataError, did_you_mean
from rollbook_core.redaction import hide
from rollbook_core.types import Score, Task, Verdict
from rollbook_rewarder.episodes import capped_at_limits, verdicts_by_ending
from rollbook_rewarder.isolated.rewards import FunctionReward
from rollbook_rewarder.registry import build_rewards, check_rewarder_options
from rollbook_rewarder.reward import NOT_APPLICABLE, Detailed, Failure, Outcome, Request, Reward
from rollbook_rewarder.rules import RuleReward
from rollbook_rewarder.rules.references import show
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_rewarder.unit_tests.reward import UnitTestReward

T = TypeVar("T")
_MAX_ERROR_LENGTH = 1000
_MAX_LINE_LENGTH, _LINES_AT_EACH_END = 300, 10  # of a traceback
_SYNONYMS = {"agentcpm": "asearcher", "asearcher": "agentcpm"}


class Scorer:
    """Use it in a `with` block, from any thread."""

    def __init__(
        self, rewards: Sequence[RewardSettings], settings: RewarderSettings | None = None
    ) -> None:
        self.settings = settings or RewarderSettings()
        self.rewards = build_rewards(rewards, self.settings)
        self._loop: _LoopThread | None = None
        # A label means its own reward alone. Any other name may mean several.
        self._by_name = {reward.label: [reward] for reward in self.rewards}
        labels = set(self._by_name)
        for reward in self.rewards:
            for name in names_of(reward.settings) - labels:
                self._by_name.setdefault(name, []).append(reward)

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
                self._loop = self._loop or _LoopThread()
                self._loop.submit(reward.start()).result()

    def close(self) -> None:
        async def close_rewards() -> None:
            for reward in self.rewards:
                await reward.close()

        if self._loop:
            self._loop.close(close_rewards())
            self._loop = None

    @property
    def versions(self) -> dict[str, str]:
        """Each reward's, by label. That of a user's function is known once it has started."""
        return {reward.label: reward.version for reward in self.rewards}

    @property
    def reads_token_ids(self) -> bool:
        return any(isinstance(reward, FunctionReward) for reward in self.rewards)

    def check(self, task: Task) -> bool:
        """Refuse a task whose reference is malformed. Return whether a weighted reward applies."""
        applies = False
        culprit = "score_funcs"
        try:
            for reward in self._rewards_for(task):
                culprit = reward.label
                if reward.read_reference(task) is not NOT_APPLICABLE and reward.settings.weight:
                    applies = True
        except ValueError as error:
            ending = "" if str(error).endswith("?") else "."
            raise DataError(f"{task.where or task.key}: {culprit} {error}{ending}") from error
        return applies

    def score(self, request: Request) -> list[Verdict]:
        return self.submit(request).result()

    def submit(self, request: Request) -> Future[list[Verdict]]:
        """Begin scoring a group. The result has a verdict for each of `request.indices`."""
        decided = verdicts_by_ending(request)
        indices = [index for index in request.indices if index not in decided]
        all_scores = [self._score_at_once(reward, request, indices) for reward in self.rewards]
        if any(scores.pending for scores in all_scores):
            assert self._loop is not None, "the scorer was not started"
            return self._loop.submit(_score_pending(request, all_scores))
        done: Future[list[Verdict]] = Future()
        done.set_result(_verdicts(request, all_scores))
        return done

    def score_stream(self, work: Iterable[tuple[T, Request]]) -> Iterator[tuple[T, list[Verdict]]]:
        """Score several groups at a time, and yield them in their order."""
        pending: deque[tuple[T, Future[list[Verdict]]]] = deque()
        for item, request in work:
            pending.append((item, self.submit(request)))
            while pending and (len(pending) >= self.settings.max_groups or pending[0][1].done()):
                oldest, result = pending.popleft()
                yield oldest, result.result()
        for item, result in pending:
            yield item, result.result()

    def _rewards_for(self, task: Task) -> list[Reward]:
        """Return the rewards that the task's `score_funcs` names, or all if it has none."""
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

    def _score_at_once(self, reward: Reward, request: Request, indices: list[int]) -> "_Scores":
        """Find the scores that need no waiting, and leave the others pending."""
        scores = _Scores(reward, by_index={}, pending=[])
        for index in indices:
            if stored := request.stored_scores.get((index, reward.label, reward.version)):
                scores.by_index[index] = stored
            else:
                scores.pending.append(index)
        if not scores.pending:
            return scores
        try:
            if reward in self._rewards_for(request.task):
                scores.reference = reward.read_reference(request.task)
        except ValueError as error:
            scores.fill([Failure(f"task {request.task.key}: {error}")] * len(scores.pending))
            return scores
        if scores.reference is NOT_APPLICABLE:
            scores.fill([None] * len(scores.pending))
        elif isinstance(reward, RuleReward):
            scores.fill(reward.score_now(request, scores.reference, scores.pending))
        return scores


class TaskChecker:
    """Refuses a task that the rewards could not score."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self.versions = scorer.versions

    def __call__(self, task: Task) -> None:
        if not self._scorer.check(task):
            raise DataError(f"{task.where}: no reward with a weight applies to this task.")


def task_checker(
    rewards: Sequence[RewardSettings], settings: RewarderSettings | None = None
) -> TaskChecker:
    """Check the rewards and find their versions, without loading a model or calling a judge."""
    scorer = Scorer(rewards, settings)
    check_rewarder_options(scorer.rewards, scorer.settings)
    # A user's function must be loaded to know what it needs, and a sandbox tried before a run.
    tried = (FunctionReward, UnitTestReward)
    try:
        scorer.start([reward for reward in scorer.rewards if isinstance(reward, tried)])
    finally:
        scorer.close()
    return TaskChecker(scorer)


def names_of(reward: RewardSettings) -> set[str]:
    """Return the names by which a task's `score_funcs` may choose a reward."""
    name = reward.name
    return {reward.label or name, name, name.rpartition(":")[2], _SYNONYMS.get(name, name)}


@dataclass
class _Scores:
    """One reward's scores for a group, and the indices that it has yet to score."""

    reward: Reward
    by_index: dict[int, Score]
    pending: list[int]
    reference: object = NOT_APPLICABLE

    def fill(self, outcomes: Sequence[Outcome]) -> None:
        label, version = self.reward.label, self.reward.version
        for index, outcome in zip(self.pending, outcomes, strict=True):
            if isinstance(outcome, float) and not math.isfinite(outcome):
                outcome = Failure(f"returned {outcome}, not a number")
            if isinstance(outcome, Failure):
                self.by_index[index] = Score(label, version, None, _shortened(hide(outcome.error)))
            elif isinstance(outcome, Detailed):
                self.by_index[index] = Score(label, version, **vars(outcome))
            else:
                self.by_index[index] = Score(label, version, outcome)
        self.pending = []


def _shortened(error: str) -> str:
    """A long traceback keeps both ends: the user's own function, and where the error arose."""
    message, heading, frames = error.partition(TRACEBACK)
    lines = [line[:_MAX_LINE_LENGTH] for line in frames.splitlines()]
    if len(lines) > 2 * _LINES_AT_EACH_END:
        lines[_LINES_AT_EACH_END:-_LINES_AT_EACH_END] = ["  ..."]
    return message[:_MAX_ERROR_LENGTH] + heading + "\n".join(lines)


async def _score_pending(request: Request, all_scores: list[_Scores]) -> list[Verdict]:
    async def fill(scores: _Scores) -> None:
        scores.fill(await scores.reward.score(request, scores.reference, scores.pending))

    await asyncio.gather(*(fill(scores) for scores in all_scores if scores.pending))
    return _verdicts(request, all_scores)


def _verdicts(request: Request, all_scores: list[_Scores]) -> list[Verdict]:
    weights = [scores.reward.settings.weight for scores in all_scores]
    decided = verdicts_by_ending(request)
    verdicts = {}
    for index in request.indices:
        if index in decided:
            verdicts[index] = decided[index]
        else:
            own = tuple(scores.by_index[index] for scores in all_scores)
            verdicts[index] = Verdict(_weighted_sum(own, weights), own)
    return list(capped_at_limits(request, verdicts).values())


def _weighted_sum(scores: Sequence[Score], weights: Sequence[float]) -> float | None:
    """A sum with a failed term is unknown, and so is one with no terms: neither is a zero."""
    terms = []
    for score, weight in zip(scores, weights, strict=True):
        if weight and score.error is not None:
            return None
        if weight and score.value is not None:
            terms.append(weight * score.value)
    total = sum(terms)
    return total if terms and math.isfinite(total) else None


class _LoopThread:
    """An event loop on a thread of its own, for callers that have none or a different one."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rewards", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[object, object, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self, clean_up: Coroutine[object, object, None]) -> None:
        """Cancel the work in flight, run `clean_up`, and end the thread."""

        async def finish() -> None:
            while others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.gather(*others, return_exceptions=True)
            await clean_up

        try:
            self.submit(finish()).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
