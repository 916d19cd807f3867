"""The teacher's loop: lease scored groups, and store a teacher's log-probs of their tokens.

A rollout that its teacher cannot score gets an error and no log-probs. An engine that crashes, or a
server that is away, ends this worker instead, and its groups wait for the next one.
"""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace

import numpy as np

from rollbook_core.errors import DataError, RunError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_core.teaching import TeacherScore, Teaching, TokenScores
from rollbook_core.types import NO_SCORE, Row, Trajectory
from rollbook_sampler.engines import Engine
from rollbook_sampler.job import start_weights
from rollbook_sampler.settings import SamplerSettings
from rollbook_sampler.teacher.server import NoScoreError, TeacherServer
from rollbook_sampler.teacher.settings import ENGINE_OPTIONS, PinnedTeacher, TeacherSettings
from rollbook_storage.queues.groups import Group, Record
from rollbook_storage.queues.teaching import TeachingQueue
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run

_GROUPS_AT_ONCE = 16
_WINDOW, _FEWEST_TO_JUDGE = 64, 16  # rollouts, for the failure rate
_MOST_FOR_ENGINES = 0.85  # of a GPU

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TeacherJob:
    teaching: Teaching
    teachers: Mapping[str, PinnedTeacher]
    settings: TeacherSettings  # with its engine chosen
    student: ModelSettings
    student_vocabulary_size: int
    has_gpu: bool = False


class Teacher:
    def __init__(self, run: Run, job: TeacherJob) -> None:
        self._run, self._job = run, job
        self._recent_errors: deque[str | None] = deque(maxlen=_WINDOW)
        self._has_warned = False
        self._student_family = family_of(model_folder(job.student))
        self._families = {
            name: family_of(model_folder(each.model))
            for name, each in job.teachers.items()
            if isinstance(each.model, ModelSettings)
        }

    def run(self) -> None:
        with WorkerSession(self._run, "teacher") as session:
            asyncio.run(self._work(session))

    async def _work(self, session: WorkerSession) -> None:
        async with AsyncExitStack() as stack:
            models = {each.version: each.model for each in self._job.teachers.values()}
            self._scorers = {key: await self._start(stack, each) for key, each in models.items()}
            queue = TeachingQueue(session)
            while not session.should_stop():
                if not (leased := queue.claim(_GROUPS_AT_ONCE)):
                    await asyncio.to_thread(session.wait, "scored groups")
                    continue
                session.set_waiting_for(None)
                taught = await asyncio.gather(*map(self._teach, leased.values()))
                queue.submit(dict(zip(leased, taught, strict=True)))
                # After the write, so that the errors are on record when the run stops.
                self._check_failures([record for records in taught for record in records])

    async def _start(
        self, stack: AsyncExitStack, model: ModelSettings | str
    ) -> Engine | TeacherServer:
        if isinstance(model, str):
            server = TeacherServer(model, self._job.settings)
            stack.push_async_callback(server.close)
            return server
        settings, read = self._engine_settings(), self._run.media.get
        engine = await settings.backend.start(model_folder(model), model, settings, read)
        stack.push_async_callback(engine.close)
        if weights := start_weights(model):
            await engine.update(0, weights)
        return engine

    def _engine_settings(self) -> SamplerSettings:
        own = self._job.settings
        options = own.model_dump(include=set(ENGINE_OPTIONS), exclude_defaults=True)
        if own.engine != "vllm":
            return SamplerSettings(**options, cuda_graphs=False)
        # A scored prompt is never read from the cache.
        arguments = {
            "max_logprobs": max(self._job.teaching.top_k, 1),
            "enable_prefix_caching": False,
        }
        options["vllm_args"] = arguments | own.vllm_args
        if share := own.inf_mem_ratio or (self._job.has_gpu and _MOST_FOR_ENGINES):
            options["inf_mem_ratio"] = share / len(self._families)
        return SamplerSettings(**options)

    async def _teach(self, group: Group) -> list[Record]:
        """Return the records that needed a new score, each with it."""
        due = [
            r for r in group.records if r.left_out != NO_SCORE and r.trajectory.completion_tokens
        ]
        try:
            name = self._job.teaching.teacher_of(group.task)
        except DataError as error:
            return [replace(r, teacher=TeacherScore("", "", None, str(error))) for r in due]
        version = self._job.teachers[name].version
        due = [
            r for r in due if not (r.teacher and r.teacher.tokens and r.teacher.version == version)
        ]
        outcomes = await self._score(name, [record.trajectory for record in due])
        return [
            replace(record, teacher=TeacherScore(name, version, None, outcome))
            if isinstance(outcome, str)
            else replace(record, teacher=TeacherScore(name, version, outcome))
            for record, outcome in zip(due, outcomes, strict=True)
        ]

    async def _score(self, name: str, rollouts: list[Trajectory]) -> list[TokenScores | str]:
        """Return each one's scores, or why it has none."""
        scorer, top_k = self._scorers[self._job.teachers[name].version], self._job.teaching.top_k
        found: dict[Trajectory, TokenScores | str] = {
            each: why for each in rollouts if (why := self._why_not(name, each))
        }

        async def score(together: list[Trajectory]) -> None:
            rows = [row for each in together for row in _rows(each)]
            pictures = list({picture for each in together for picture in each.pictures})
            try:
                scores = iter(await scorer.score_rows(rows, pictures, top_k))
            except NoScoreError as error:
                found.update(dict.fromkeys(together, str(error)))
                return
            for each in together:
                found[each] = self._checked(TokenScores.joined([next(scores) for _ in _rows(each)]))

        # An engine runs a group's prompt once. A server gets each rollout apart, as each may fail.
        if possible := [each for each in rollouts if each not in found]:
            is_server = isinstance(scorer, TeacherServer)
            await asyncio.gather(*map(score, [[e] for e in possible] if is_server else [possible]))
        return [found[each] for each in rollouts]

    def _why_not(self, name: str, rollout: Trajectory) -> str | None:
        teacher, rows = self._job.teachers[name], _rows(rollout)
        longest = max(len(row.tokens) for row in rows)
        # vLLM needs room for one more token.
        is_vllm = name not in self._families or self._job.settings.engine == "vllm"
        if teacher.context_length and longest + is_vllm > teacher.context_length:
            return (
                f"its {longest} tokens do not fit the teacher's context of {teacher.context_length}"
            )
        highest = max(int(row.tokens.max()) for row in rows)
        if teacher.vocabulary_size and highest >= teacher.vocabulary_size:
            return f"the teacher has no token {highest}"
        family, own = self._families.get(name), self._student_family
        for picture in rollout.pictures:
            if not (family and own) or family.name != own.name:
                return "the teacher cannot be shown its pictures"
            if family.expand_placeholder(picture) != own.expand_placeholder(picture):
                return "the teacher makes other tokens of its pictures than the student"
        return None

    def _checked(self, scores: TokenScores) -> TokenScores | str:
        if not np.isfinite(scores.logprobs).all() or np.isnan(scores.top_logprobs).any():
            return "the teacher's log-probs are not finite"
        # Models with one tokenizer may pad its vocabulary to different sizes.
        is_known = scores.top_ids < self._job.student_vocabulary_size
        top_logprobs = np.where(is_known, scores.top_logprobs, np.float32(-np.inf))
        return TokenScores(scores.logprobs, scores.top_ids * is_known, top_logprobs)

    def _check_failures(self, records: Sequence[Record]) -> None:
        recent, most = self._recent_errors, self._job.settings.max_failure_rate
        recent.extend(record.teacher.error for record in records if record.teacher)
        if not (errors := Counter(filter(None, recent))):
            return
        [(commonest, _)] = errors.most_common(1)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The teacher could not score a rollout: %s", commonest)
        if len(recent) >= _FEWEST_TO_JUDGE and (rate := errors.total() / len(recent)) > most:
            raise RunError(
                f"The teacher could not score {rate:.0%} of the last {len(recent)} rollouts "
                f"(teacher.max_failure_rate is {most:g}). The commonest cause: {commonest}"
            )


def _rows(trajectory: Trajectory) -> list[Row]:
    return [row.as_taught() for row in trajectory.rows if row.sampled_tokens]
