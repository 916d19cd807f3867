"""Asking a judge for a verdict, and caching it."""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from cachetools import LRUCache

from rollbook_core.errors import ConfigError
from rollbook_core.models.replies import after_reasoning
from rollbook_core.net.chat_api.agent_config import agent_settings, read_agent
from rollbook_core.net.chat_api.client import ChatClient, NoReplyError
from rollbook_core.net.chat_api.model import AttemptError, Content
from rollbook_core.redaction import hide
from rollbook_core.types import Message
from rollbook_rewarder.judges.prompts import JudgePrompt
from rollbook_rewarder.reward import Failure
from rollbook_rewarder.settings import JudgeSettings

_IF_NO_VISION = " on a task with pictures (judge.show_pictures: false sends the text alone)"


@dataclass(frozen=True)
class Images:
    parts: Sequence[Message] = ()

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.parts).encode()).digest()


class Judge:
    def __init__(self, settings: JudgeSettings) -> None:
        self.settings = settings
        self._client = ChatClient(settings)
        self._in_flight: dict[bytes, asyncio.Task[float | Failure]] = {}
        self._cache: LRUCache[bytes, float] = LRUCache(settings.cache_size)

    def connect(self) -> None:
        self._client.connect()

    async def close(self) -> None:
        await self._client.close()

    async def ask(self, prompt: JudgePrompt, images: Images, /, **fields: str) -> float | Failure:
        """Equal questions share one request, whether it is finished or still in flight."""
        text = prompt.render(**fields)
        key = hashlib.sha256(f"{prompt.verdict_word}\n{text}".encode() + images.digest).digest()
        if key in self._cache:
            return self._cache[key]
        if key not in self._in_flight:
            content = [*images.parts, {"type": "text", "text": text}] if images.parts else text
            self._in_flight[key] = asyncio.create_task(self._request(prompt, content))
            self._in_flight[key].add_done_callback(partial(self._remember, key))
        return await asyncio.shield(self._in_flight[key])

    def _remember(self, key: bytes, asked: asyncio.Task[float | Failure]) -> None:
        del self._in_flight[key]
        if asked.cancelled() or not self.settings.cache_size:
            return
        if isinstance(verdict := asked.result(), float):
            self._cache[key] = verdict

    async def _request(self, prompt: JudgePrompt, content: Content) -> float | Failure:
        def parse(reply: str) -> float:
            if (verdict := prompt.parse(after_reasoning(reply))) is None:
                raise AttemptError(f"no single verdict in {hide(reply)[:120]!r}")
            return verdict

        try:
            return await self._client.ask(content, parse, self.settings.timeout or prompt.timeout)
        except NoReplyError as error:
            advice = "" if isinstance(content, str) else _IF_NO_VISION
            return Failure(f"the judge gave no verdict{advice}. {error}")


def read_scorer_agent(path: str) -> tuple[JudgeSettings, str | None]:
    """Return the judge and its prompt template."""
    where = f"rewarder.agent_config_path: {path}"
    agent = read_agent(path, "scorer_agent", where)
    if not isinstance(template := agent.pop("judge_prompt_template", None), str | None):
        raise ConfigError(f"{where}: scorer_agent.judge_prompt_template must be text.")
    return agent_settings(JudgeSettings, agent, "scorer_agent", where), template
