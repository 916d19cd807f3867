"""Asking a list of models in turn, with bounded retries."""

import asyncio
import random
from collections.abc import Callable
from typing import TypeVar

from rollbook_core.net.chat_api.model import LONGEST_WAIT_SECONDS, AttemptError, ChatModel, Content
from rollbook_core.net.chat_api.settings import ChatSettings

T = TypeVar("T")


class NoReplyError(Exception):
    """Every model failed. The message gives each one's last cause, and no key."""


class ChatClient:
    def __init__(self, settings: ChatSettings) -> None:
        self._settings = settings
        self._models: list[ChatModel] = []
        self._slots = asyncio.Semaphore(settings.max_concurrency)

    def connect(self) -> None:
        settings = self._settings
        self._models = self._models or [ChatModel(m, settings.extra_body) for m in settings.models]

    async def close(self) -> None:
        while self._models:
            await self._models.pop().client.close()

    async def ask(self, prompt: Content, read: Callable[[str], T], seconds: float) -> T:
        """Return what `read` makes of a reply. It raises `AttemptError` to get another."""
        causes = []
        for model in self._models:
            delay = self._settings.retry_delay
            for attempt in range(1, self._settings.max_retries + 1):
                try:
                    async with self._slots:
                        reply = await model.reply(prompt, seconds)
                    return read(reply)
                except AttemptError as error:
                    if attempt == self._settings.max_retries or not error.retryable:
                        causes.append(f"{model.name}, attempt {attempt}: {error}")
                        break
                # Jitter keeps requests that failed together from returning together.
                await asyncio.sleep(delay * random.uniform(1, 1.25))
                delay = min(delay * self._settings.backoff_factor, LONGEST_WAIT_SECONDS)
        raise NoReplyError("; ".join(causes))
