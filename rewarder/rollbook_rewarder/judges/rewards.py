"""The four ways in which a judge's verdicts become scores."""

import asyncio
from abc import abstractmethod
from dataclasses import replace
from itertools import combinations
from statistics import fmean

from rollbook_core.data.rows import BadRowError
from rollbook_core.errors import ConfigError, RollbookError
from rollbook_core.models.replies import final_answer
from rollbook_core.redaction import without_keys
from rollbook_core.types import Task, derive_seed
from rollbook_rewarder import context
from rollbook_rewarder.judges import prompts
from rollbook_rewarder.judges.client import Images, Judge
from rollbook_rewarder.reward import Failure, Outcome, Reference, Request, Reward, version_of
from rollbook_rewarder.rules.answers import precision_match
from rollbook_rewarder.rules.references import read_schema, read_texts
from rollbook_rewarder.settings import RewardSettings

_REVISION = 2  # raise it with any change in what a judge is shown


class JudgeReward(Reward[Reference]):
    entry_options = ("judge", "judge_prompt_template")
    rewarder_options = ("judge", "agent_config_path")

    prompt: prompts.JudgePrompt
    # An agent file's template asks for correct or incorrect, which suits only one kind.
    takes_agent_template = False

    def __init__(
        self, settings: RewardSettings, shared_judge: Judge | None, agent_template: str | None
    ) -> None:
        super().__init__(settings)
        judge = Judge(settings.judge) if settings.judge else shared_judge
        if judge is None:
            raise ConfigError(
                f"rewards: {settings.name} needs a judge. Set rewarder.judge.base_url and "
                "rewarder.judge.model, or rewarder.agent_config_path."
            )
        self._judge = judge

        template = settings.judge_prompt_template
        if not template and self.takes_agent_template and judge is shared_judge:
            template = agent_template
        self.prompt = replace(self.prompt, template=template or self.prompt.template)
        try:
            self.prompt.check_template()
        except ValueError as error:
            raise ConfigError(f"rewards: {self.label}: judge_prompt_template {error}.") from None
        self._shows_images = judge.settings.show_pictures and self.prompt.shows_task

        # A model's address and key are not part of what it says.
        models = [endpoint.model for endpoint in judge.settings.models]
        extra_body = without_keys(judge.settings.extra_body)
        self.derived_version = version_of(
            _REVISION, self.prompt.template, models, extra_body, self._shows_images
        )

    @classmethod
    def rewarder_options_for(cls, entry: RewardSettings) -> tuple[str, ...]:
        return () if entry.judge else cls.rewarder_options

    async def start(self) -> None:
        self._judge.connect()

    async def close(self) -> None:
        await self._judge.close()

    async def score(
        self, request: Request, reference: Reference, indices: list[int]
    ) -> list[Outcome]:
        images = Images()
        if self.prompt.shows_task and (missing := context.missing_from_prompt(request)):
            return [Failure(f"the judge cannot be shown the task: {missing}")] * len(indices)
        if self._shows_images and context.shows_media(request):
            try:
                images = Images(await asyncio.to_thread(context.images_as_chat_parts, request))
            except (BadRowError, RollbookError) as error:
                return [Failure(f"the judge cannot be shown the task: {error}")] * len(indices)
        return await self._ask_judge(request, images, reference, indices)

    @abstractmethod
    async def _ask_judge(
        self, request: Request, images: Images, reference: Reference, indices: list[int]
    ) -> list[Outcome]: ...


class GradedReward(JudgeReward[list[str]]):
    """How close a completion is in meaning to an accepted answer, from 0 to 1."""

    prompt = prompts.GRADE

    def read_reference(self, task: Task) -> list[str]:
        return read_texts(task)

    async def _ask_judge(
        self, request: Request, images: Images, reference: list[str], indices: list[int]
    ) -> list[Outcome]:
        async def grade(index: int) -> Outcome:
            reply = context.final_reply(request, index)
            candidate = self._candidate(request.task, reference, reply)
            if not isinstance(candidate, str):
                return candidate
            asked = context.full_prompt(request, index) + context.earlier_turns(request, index)
            return await self._judge.ask(
                self.prompt,
                images,
                question=context.transcript(asked),
                labeled_answer=" OR ".join(reference),
                pred_answer=candidate.strip(),
            )

        return await asyncio.gather(*map(grade, indices))

    def _candidate(self, task: Task, accepted: list[str], completion: str) -> str | float:
        """Return what the judge is to assess, or the score if it need not be asked."""
        return completion


class ExactOrGradedReward(GradedReward):
    """1 for a match of the text, and otherwise the judge's grade."""

    def _candidate(self, task: Task, accepted: list[str], completion: str) -> str | float:
        if precision_match(completion, [text.lower() for text in accepted]):
            return 1.0
        return completion


class CorrectnessReward(GradedReward):
    """1 if the judge calls the final answer correct, and otherwise 0."""

    prompt = prompts.CORRECTNESS
    takes_agent_template = True

    def read_reference(self, task: Task) -> list[str]:
        read_schema(task)
        return read_texts(task)

    def _candidate(self, task: Task, accepted: list[str], completion: str) -> str | float:
        return final_answer(completion, read_schema(task)) or 0.0


class PairwiseReward(JudgeReward[None]):
    """A completion's win rate against the others of its group: 1 or 0 in a group of two."""

    prompt = prompts.PREFERENCE
    scores_whole_group = True

    def read_reference(self, task: Task) -> None:
        return None

    async def _ask_judge(
        self, request: Request, images: Images, reference: None, indices: list[int]
    ) -> list[Outcome]:
        members = range(len(request.completions))
        questions = {context.transcript(context.full_prompt(request, i)) for i in members}
        if len(questions) > 1:
            problem = "the group's episodes opened differently; seed `reset` with its `seed`"
            return [Failure(problem)] * len(indices)
        [question] = questions
        texts = [context.transcript(context.reply_messages(request, i)).strip() for i in members]
        all_pairs = list(combinations(members, 2))
        # Among themselves they would always win half, so held-out rollouts meet the reference.
        if len(texts) == 1 or request.is_held_out:
            if request.task.answer in (None, ""):
                return [None] * len(indices)
            all_pairs = [(one, len(texts)) for one in members]
            texts.append(str(request.task.answer).strip())

        async def wins(one: int, other: int) -> float | Failure:
            # Judges favour a position, so the order is drawn.
            is_swapped = derive_seed(request.seed, one, other) % 2 == 1
            first, second = (other, one) if is_swapped else (one, other)
            verdict = await self._judge.ask(
                self.prompt, images, question=question, first=texts[first], second=texts[second]
            )
            return _opposite(verdict) if is_swapped else verdict

        pairs = [(one, other) for one, other in all_pairs if one in indices or other in indices]
        verdicts = await asyncio.gather(*(wins(one, other) for one, other in pairs))
        results: list[list[float | Failure]] = [[] for _ in texts]
        for (one, other), won in zip(pairs, verdicts, strict=True):
            results[one].append(won)
            results[other].append(_opposite(won))
        return [_win_rate(results[index]) for index in indices]


def _opposite(won: float | Failure) -> float | Failure:
    return won if isinstance(won, Failure) else 1 - won


def _win_rate(results: list[float | Failure]) -> Outcome:
    wins = []
    for result in results:
        if isinstance(result, Failure):
            return result
        wins.append(result)
    return fmean(wins)


JUDGE_REWARDS: dict[str, type[JudgeReward]] = {
    "llm": GradedReward,
    "precision_match_or_llm": ExactOrGradedReward,
    "agentcpm": CorrectnessReward,
    "asearcher": CorrectnessReward,
    "pairwise": PairwiseReward,
}
