"""Asking a judge for a verdict, and remembering it."""

import asyncio
import hashlib
import json
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from rollbook_core.models.replies import after_reasoning
from rollbook_core.net.chat_api.client import ChatClient, NoReplyError
from rollbook_core.net.chat_api.model import AttemptError, Content
from rollbook_core.redaction import hide
from rollbook_core.types import Message
from rollbook_rewarder.judges.questions import Question
from rollbook_rewarder.reward import Failure
from rollbook_rewarder.settings import JudgeSettings

_IF_BLIND = " on a task with pictures (judge.show_pictures: false sends the text alone)"


@dataclass(frozen=True)
class Pictures:
    parts: Sequence[Message] = ()

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.parts).encode()).digest()


class Judge:
    def __init__(self, settings: JudgeSettings) -> None:
        self.settings = settings
        self._client = ChatClient(settings)
        self._asking: dict[bytes, asyncio.Task[float | Failure]] = {}
        self._verdicts: OrderedDict[bytes, float] = OrderedDict()

    def connect(self) -> None:
        self._client.connect()

    async def close(self) -> None:
        await self._client.close()

    async def ask(
        self, question: Question, pictures: Pictures, /, **fields: str
    ) -> float | Failure:
        """Equal questions share one request, whether it is finished or still in flight."""
        prompt = question.render(**fields)
        key = hashlib.sha256(
            f"{question.verdict_word}\n{prompt}".encode() + pictures.digest
        ).digest()
        if key in self._verdicts:
            self._verdicts.move_to_end(key)
            return self._verdicts[key]
        if key not in self._asking:
            content = (
                [*pictures.parts, {"type": "text", "text": prompt}] if pictures.parts else prompt
            )
            self._asking[key] = asyncio.create_task(self._verdict(question, content))
            self._asking[key].add_done_callback(partial(self._remember, key))
        return await asyncio.shield(self._asking[key])

    def _remember(self, key: bytes, asked: asyncio.Task[float | Failure]) -> None:
        del self._asking[key]
        if not asked.cancelled() and isinstance(verdict := asked.result(), float):
            self._verdicts[key] = verdict
            if len(self._verdicts) > self.settings.cache_size:
                self._verdicts.popitem(last=False)

    async def _verdict(self, question: Question, prompt: Content) -> float | Failure:
        def read(reply: str) -> float:
            if (verdict := question.read(after_reasoning(reply))) is None:
                raise AttemptError(f"no single verdict in {hide(reply)[:120]!r}")
            return verdict

        try:
            return await self._client.ask(prompt, read, self.settings.timeout or question.timeout)
        except NoReplyError as error:
            advice = "" if isinstance(prompt, str) else _IF_BLIND
            return Failure(f"the judge gave no verdict{advice}. {error}")
