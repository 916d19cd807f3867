"""What every kind of rollout starts from: a task's messages, sampling settings and seeds.

A prompt may hold a hint, which begins with `<EXPERIENCE>`. With `remove_experience` the sampler
sees it and the learner does not, so a rollout also encodes its prompt without the hints.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Self

from rollbook_core.errors import ConfigError, DataError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.tokenizer import Prompt, Tokenizer
from rollbook_core.models.vision.media_tags import prompt_of
from rollbook_core.teaching import Teaching
from rollbook_core.types import HINT_TAG, Ids, Message, Sampling, Task, as_messages, derive_seed
from rollbook_sampler.engines import UnusableTaskError
from rollbook_sampler.job import SamplerJob
from rollbook_sampler.settings import SamplerSettings
from rollbook_storage.queues.sampling import Assignment


class Prompting:
    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: SamplerSettings,
        system_prompt: str | None = None,
        seed: int = 0,
        teaching: Teaching | None = None,
    ) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        self._system_prompt, self._seed, self._teaching = system_prompt, seed, teaching
        stops = set(tokenizer.eos_token_ids)
        for token in settings.stop_tokens:
            if (token_id := tokenizer.token_id(token)) is None:
                raise ConfigError(f"sampler.stop_tokens: {token!r} is not one token of this model.")
            stops.add(token_id)
        shared = settings.model_dump(include={field.name for field in fields(Sampling)})
        self._sampling = Sampling(**shared, stop_token_ids=tuple(sorted(stops)))

    @classmethod
    def for_job(cls, job: SamplerJob) -> Self:
        tokenizer = Tokenizer(
            model_folder(job.model),
            trust_remote_code=job.model.trust_remote_code,
            template_kwargs=job.template_kwargs,
        )
        return cls(tokenizer, job.settings, job.system_prompt, job.seed, job.teaching)

    def messages(self, task: Task) -> list[Message]:
        return as_messages(prompt_of(task), self._system_prompt)

    def teacher_hint(self, work: Assignment) -> str | None:
        if self._teaching is None or work.split != "train":
            return None
        try:
            return self._teaching.hint_for(work.task)
        except DataError as error:
            raise UnusableTaskError(f"bad_prompt: {error}") from error

    def checked(self, encode: Callable[[], Prompt]) -> Prompt:
        """Encode a task's first prompt, and refuse one that cannot be sampled from."""
        try:
            prompt = encode()
        except DataError as error:
            raise UnusableTaskError(f"bad_prompt: {error}") from error
        limit, room = self.settings.max_prompt_tokens, self.fitted(self._sampling, prompt.ids)
        if (limit and len(prompt.ids) > limit) or room.max_new_tokens < 1:
            raise UnusableTaskError("prompt_too_long")
        if not len(prompt.ids):
            raise UnusableTaskError("bad_prompt: it has no tokens")
        return prompt

    def sampling(self, work: Assignment) -> Sampling:
        if work.split == "eval" and self.settings.eval_temperature is not None:
            return replace(self._sampling, temperature=self.settings.eval_temperature)
        return self._sampling

    def fitted(self, sampling: Sampling, prompt: Ids) -> Sampling:
        """Shorten the reply to what the model's context has room for."""
        if not (context := self.tokenizer.context_length):
            return sampling
        return replace(sampling, max_new_tokens=min(sampling.max_new_tokens, context - len(prompt)))

    def seed(self, work: Assignment, slot: int | str) -> int:
        """From the task's place in the data, so that sampling it again gives the same rollouts."""
        return derive_seed(self._seed, work.split, work.position, work.epoch, slot)


def hints_in(messages: list[Message]) -> list[str]:
    """Return the tag and all after it, from each message up to the user's first."""
    roles = [message["role"] for message in messages]
    opening = messages[: roles.index("user") + 1] if "user" in roles else messages
    parts = (message["content"].partition(HINT_TAG) for message in opening)
    return [tag + rest for _, tag, rest in parts if tag]


def without_hints(hints: list[str], messages: list[Message]) -> list[Message]:
    for hint in sorted(hints, key=len, reverse=True):
        messages = [each | {"content": each["content"].replace(hint, "")} for each in messages]
    return messages
