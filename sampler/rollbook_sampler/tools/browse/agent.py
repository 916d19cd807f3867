"""Condensing a browse tool's result, and summarising a context that is being reset."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rollbook_core.errors import RollbookError
from rollbook_core.models.replies import after_reasoning
from rollbook_core.net.chat_api.client import ChatClient, NoReplyError
from rollbook_core.net.chat_api.model import AttemptError
from rollbook_core.types import Message
from rollbook_sampler.tools.browse import pages, prompts
from rollbook_sampler.tools.browse.lengths import NamedTokenizer, TextTokenizer, cut
from rollbook_sampler.tools.browse.settings import BrowseSettings

logger = logging.getLogger(__name__)

_WANTS_EVERYTHING = ("full content", "complete content", "raw content", "entire content")
_GENERAL_PURPOSE = "Find what helps to answer the question."


class SummaryError(RollbookError):
    """None of the browse agent's models gave a summary."""


class BrowseAgent:
    def __init__(self, settings: BrowseSettings, tokenizer: TextTokenizer) -> None:
        self._settings, self._tokenizer = settings, tokenizer
        self._client = ChatClient(settings)
        if settings.enable_logging:
            logger.setLevel(logging.INFO)
            if not logger.hasHandlers():  # Python's fallback prints warnings only
                logger.addHandler(logging.StreamHandler())

    async def __aenter__(self) -> Self:
        if name := self._settings.tokenizer_path:
            self._tokenizer = await asyncio.to_thread(NamedTokenizer, name)
        self._client.connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def condense(
        self, tool_name: str, arguments: Mapping[str, Any], content: str, question: str
    ) -> str:
        """Return a browse tool's result cut, and summarised if long; any other as it is."""
        settings = self._settings
        if tool_name not in settings.browse_tools:
            return content
        given = arguments.get("purpose") or arguments.get("goal")
        default = settings.default_purpose.get(tool_name) or _GENERAL_PURPOSE
        purpose = prompts.as_text(given or default)
        if any(phrase in purpose.lower() for phrase in _WANTS_EVERYTHING):
            return content
        whole, wrap = pages.unwrap(content)
        [text], length = await self._cut([whole])
        if settings.status and length > settings.min_prompt_length:
            text = await self._summarise_pages(question, purpose, text)
        return content if text == whole else wrap(text)

    async def summarise(self, question: str, messages: Sequence[Message]) -> str:
        """Return a Markdown summary of the assistant and tool messages, or raise `SummaryError`."""
        steps = [message for message in messages if message["role"] in ("assistant", "tool")]
        texts, _ = await self._cut([prompts.message_text(step) for step in steps])
        history = [(step["role"], text) for step, text in zip(steps, texts, strict=True)]
        return await self._ask(prompts.history_prompt(question, history), f"{len(steps)} messages")

    async def _summarise_pages(self, question: str, purpose: str, text: str) -> str:
        async def one(page: str) -> str:
            subject = f"a page of {len(page)} characters"
            try:
                return await self._ask(prompts.page_prompt(question, purpose, page), subject)
            except SummaryError as error:
                logger.warning("A page is kept as it is: %s", error)
                return page

        return pages.SEPARATOR.join(await asyncio.gather(*map(one, pages.split_pages(text))))

    async def _cut(self, texts: list[str]) -> tuple[list[str], int]:
        limit = self._settings.max_prompt_length
        return await asyncio.to_thread(cut, self._tokenizer, texts, limit)

    async def _ask(self, prompt: str, subject: str) -> str:
        try:
            summary = await self._client.ask(prompt, _read_summary, self._settings.timeout)
        except NoReplyError as error:
            raise SummaryError(f"the browse agent gave no summary. {error}") from None
        if self._settings.enable_logging:
            logger.info("Summary of %s: %r", subject, summary)
        return summary


def _read_summary(reply: str) -> str:
    if not (summary := after_reasoning(reply).strip()):
        raise AttemptError("the summary is empty")
    return summary
