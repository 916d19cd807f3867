"""The four ways in which a judge's verdicts become scores."""

import asyncio
from dataclasses import replace
from itertools import combinations
from statistics import fmean
from typing import Any

from rollbook_core.data.rows import BadRowError
from rollbook_core.errors import ConfigError, RollbookError
from rollbook_core.models.replies import final_answer
from rollbook_core.redaction import without_keys
from rollbook_core.types import Task, derive_seed
from rollbook_rewarder import conversations, pictures
from rollbook_rewarder.judges import questions
from rollbook_rewarder.judges.client import Judge, Pictures
from rollbook_rewarder.reward import Failure, Outcome, Request, Reward, version_of
from rollbook_rewarder.rules.answers import precision_match
from rollbook_rewarder.rules.text import read_schema, read_texts
from rollbook_rewarder.settings import RewardSettings

_REVISION = 2  # raise it with any change in what a judge is shown


class JudgeReward(Reward):
    question: questions.Question

    def __init__(self, settings: RewardSettings, judge: Judge, template: str | None) -> None:
        super().__init__(settings)
        self._judge = judge
        self.question = replace(self.question, template=template or self.question.template)
        try:
            self.question.check_template()
        except ValueError as error:
            raise ConfigError(f"rewards: {self.label}: judge_prompt_template {error}.") from None
        # A model's address and key are not part of what it says.
        models = [endpoint.model for endpoint in judge.settings.models]
        self._shows_pictures = judge.settings.show_pictures and self.question.shows_task
        extra_body = without_keys(judge.settings.extra_body)
        self.derived_version = version_of(
            _REVISION, self.question.template, models, extra_body, self._shows_pictures
        )

    async def start(self) -> None:
        self._judge.connect()

    async def close(self) -> None:
        await self._judge.close()

    async def score(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        shown = Pictures()
        if self.question.shows_task and (lost := conversations.lost_question(request)):
            return [Failure(f"the judge cannot be shown the task: {lost}")] * len(places)
        if self._shows_pictures and pictures.has_pictures(request):
            try:
                shown = Pictures(await asyncio.to_thread(pictures.as_chat_parts, request))
            except (BadRowError, RollbookError) as error:
                return [Failure(f"the judge cannot be shown the task: {error}")] * len(places)
        return await self._score(request, shown, reference, places)

    async def _score(
        self, request: Request, shown: Pictures, reference: Any, places: list[int]
    ) -> list[Outcome]:
        raise NotImplementedError


class Graded(JudgeReward):
    question = questions.GRADE

    def read(self, task: Task) -> Any:
        return read_texts(task)

    async def _score(
        self, request: Request, shown: Pictures, reference: Any, places: list[int]
    ) -> list[Outcome]:
        async def one(place: int) -> Outcome:
            candidate = self._candidate(
                request.task, reference, conversations.reply(request, place)
            )
            if not isinstance(candidate, str):
                return candidate
            asked = conversations.whole_question(request, place)
            asked += conversations.earlier_turns(request, place)
            return await self._judge.ask(
                self.question,
                shown,
                question=conversations.transcript(asked),
                labeled_answer=" OR ".join(reference),
                pred_answer=candidate.strip(),
            )

        return await asyncio.gather(*map(one, places))

    def _candidate(self, task: Task, accepted: list[str], completion: str) -> str | float:
        """Return what the judge is to assess, or the score if it need not be asked."""
        return completion


class ExactOrGraded(Graded):
    def _candidate(self, task: Task, accepted: list[str], completion: str) -> str | float:
        if precision_match(completion, [text.lower() for text in accepted]):
            return 1.0
        return completion


class Correctness(Graded):
    question = questions.CORRECTNESS

    def read(self, task: Task) -> Any:
        read_schema(task)
        return read_texts(task)

    def _candidate(self, task: Task, accepted: list[str], completion: str) -> str | float:
        return final_answer(completion, read_schema(task)) or 0.0


class Pairwise(JudgeReward):
    """The share of its matches that a completion wins: 1 or 0 in a group of two."""

    question = questions.PREFERENCE
    sees_group = True

    async def _score(
        self, request: Request, shown: Pictures, reference: Any, places: list[int]
    ) -> list[Outcome]:
        members = range(len(request.completions))
        asked = {
            conversations.transcript(conversations.whole_question(request, p)) for p in members
        }
        if len(asked) > 1:
            problem = "the group's episodes opened differently; seed `reset` with its `seed`"
            return [Failure(problem)] * len(places)
        texts = [
            conversations.transcript(conversations.replies(request, p)).strip() for p in members
        ]
        if len(texts) == 1:  # a held-out task has one rollout, which meets the reference instead
            if request.task.answer in (None, ""):
                return [None]
            texts.append(str(request.task.answer).strip())
        pairs = [p for p in combinations(range(len(texts)), 2) if not set(p).isdisjoint(places)]
        verdicts = await asyncio.gather(
            *(self._match(request, shown, texts, *pair) for pair in pairs)
        )
        results: list[list[float | Failure]] = [[] for _ in texts]
        for (one, other), won in zip(pairs, verdicts, strict=True):
            results[one].append(won)
            results[other].append(won if isinstance(won, Failure) else 1 - won)
        return [_share(results[place]) for place in places]

    async def _match(
        self, request: Request, shown: Pictures, texts: list[str], one: int, other: int
    ) -> float | Failure:
        swapped = derive_seed(request.seed, one, other) % 2
        first, second = (other, one) if swapped else (one, other)
        verdict = await self._judge.ask(
            self.question,
            shown,
            question=conversations.transcript(conversations.whole_question(request, one)),
            first=texts[first],
            second=texts[second],
        )
        return 1 - verdict if swapped and not isinstance(verdict, Failure) else verdict


def _share(results: list[float | Failure]) -> Outcome:
    failures = [each for each in results if isinstance(each, Failure)]
    return failures[0] if failures else fmean(each for each in results if isinstance(each, float))


JUDGE_REWARDS: dict[str, type[JudgeReward]] = {
    "llm": Graded,
    "precision_match_or_llm": ExactOrGraded,
    "agentcpm": Correctness,
    "asearcher": Correctness,
    "pairwise": Pairwise,
}
