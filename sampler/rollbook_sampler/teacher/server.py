"""A teacher that a vLLM server holds. It is sent token ids, so nothing is encoded again."""

import asyncio
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import httpx2

from rollbook_core.errors import UnreachableError, first_line
from rollbook_core.net.chat_api.addresses import is_loopback
from rollbook_core.redaction import hide
from rollbook_core.teaching import TokenScores
from rollbook_core.types import MediaItem, Row
from rollbook_sampler.teacher.settings import TeacherSettings

_ATTEMPTS, _FIRST_PAUSE_SECONDS = 4, 0.25
_REQUESTS_AT_ONCE = 32
_IS_AWAY = (429, 502, 503, 504)


class NoScoreError(Exception):
    """The teacher cannot score this, and asking again would not help."""


class TeacherServer:
    def __init__(self, url: str, settings: TeacherSettings) -> None:
        address, _, self.model = url.partition("#")
        self.root = address.rstrip("/").removesuffix("/v1")
        key = settings.api_key and settings.api_key.get_secret_value().strip()
        self._client = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=settings.timeout,
            trust_env=not is_loopback(urlsplit(url).hostname),
        )
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def close(self) -> None:
        await self._client.aclose()

    async def models(self) -> dict[str, dict[str, Any]]:
        return {each["id"]: each for each in (await self._ask("/v1/models"))["data"]}

    async def decode(self, tokens: list[int]) -> str:
        reply = await self._ask("/detokenize", {"model": self.model, "tokens": tokens})
        return str(reply["prompt"])

    async def score_rows(
        self, rows: Sequence[Row], pictures: Sequence[MediaItem], top_k: int
    ) -> list[TokenScores]:
        return [await self._score(row, top_k) for row in rows]

    async def _score(self, row: Row, top_k: int) -> TokenScores:
        request = {"model": self.model, "prompt": row.tokens.tolist(), "prompt_logprobs": top_k}
        reply = await self._ask("/v1/completions", request | {"max_tokens": 1, "temperature": 0})
        try:
            listed = reply["choices"][0]["prompt_logprobs"]
            lines = [
                {int(token): float(each["logprob"]) for token, each in listed[position].items()}
                for position in row.sampled_positions
            ]
            return TokenScores.of(row.tokens[row.sampled_positions].tolist(), lines, top_k)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise NoScoreError("the server's reply lacks vLLM's `prompt_logprobs`") from None

    async def _ask(self, path: str, body: dict[str, object] | None = None) -> Any:  # JSON
        """A server that is away raises UnreachableError, so that its work is kept for later."""
        error: Exception
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(_FIRST_PAUSE_SECONDS * (2**attempt - 1))
            try:
                async with self._slots:
                    method = "POST" if body else "GET"
                    response = await self._client.request(method, self.root + path, json=body)
                if response.is_success:
                    return response.json()
            except httpx2.RequestError as cause:
                error = self._away(first_line(cause))
                continue
            except ValueError:
                raise NoScoreError(f"the server's reply to {path} is not JSON") from None
            said = f"HTTP {response.status_code}: {' '.join(hide(response.text).split())[:300]}"
            error = self._away(said) if response.status_code in _IS_AWAY else NoScoreError(said)
            if response.status_code not in _IS_AWAY and not response.is_server_error:
                break
        raise error

    def _away(self, cause: str) -> UnreachableError:
        return UnreachableError(f"The teacher at {self.root} does not answer: {cause}.")
