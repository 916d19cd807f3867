"""One request to one model."""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from rollbook_core.errors import first_line
from rollbook_core.net.chat_api.addresses import is_loopback
from rollbook_core.net.chat_api.settings import Endpoint
from rollbook_core.redaction import hide

if TYPE_CHECKING:
    import httpx2

Content = str | list[dict[str, Any]]  # of a message: text, or parts with images

LONGEST_WAIT_SECONDS = 300
_RETRYABLE_STATUSES = (408, 409, 425, 429)


class AttemptError(Exception):
    def __init__(self, cause: str, *, retryable: bool = True) -> None:
        super().__init__(cause)
        self.retryable = retryable


class ChatModel:
    def __init__(self, endpoint: Endpoint, extra_body: dict[str, Any]) -> None:
        import openai

        self.name = f"{endpoint.model} at {endpoint.base_url}"
        self._endpoint, self._body = endpoint, {"temperature": 0} | extra_body
        self._uses_default_temperature = "temperature" not in extra_body
        self._key = endpoint.api_key.get_secret_value() if endpoint.api_key else None
        self._not_before = 0.0
        # Nothing is taken from OPENAI_* variables, which are meant for one particular host.
        custom = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
        ambient = (line.partition(":")[0].strip() for line in custom)
        names = {"OpenAI-Organization", "OpenAI-Project", *ambient}
        headers: Any = {name: openai.Omit() for name in names if name.lower() != "authorization"}
        url = urlsplit(endpoint.base_url)
        if self._key and url.query:  # Azure's dated API takes a key in a header of its own
            headers["api-key"] = self._key
        path = url.path.rstrip("/").removesuffix("/chat/completions")  # as Azure's portal gives it
        self.client = openai.AsyncOpenAI(
            base_url=url._replace(path=path, query="").geturl(),
            default_query=dict(parse_qsl(url.query)),
            api_key=self._key or "none",
            max_retries=0,
            timeout=None,
            default_headers=headers | {"Authorization": f"Bearer {self._key or 'none'}"},
            http_client=openai.DefaultAsyncHttpxClient(
                follow_redirects=False,
                trust_env=not is_loopback(url.hostname),
            ),
        )
        self._completions = self.client.chat.completions  # a slow import, kept out of the timeout

    async def reply(self, prompt: Content, seconds: float) -> str:
        import openai

        while (pause := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        body = self._body
        messages: Any = [{"role": "user", "content": prompt}]
        try:
            async with asyncio.timeout(seconds):
                response = await self._completions.create(
                    model=self._endpoint.model,
                    messages=messages,
                    extra_body={name: value for name, value in body.items() if value is not None},
                )
            choice = response.choices[0]
            text, ending = self._hide(_text_of(choice.message.content)), choice.finish_reason
        except TimeoutError:
            raise AttemptError(f"no reply in {seconds:g} s") from None
        except openai.APIStatusError as error:
            if (accepted := self._without_refused(body, error.response)) != body:
                self._body = accepted
                return await self.reply(prompt, seconds)
            raise self._refusal(error.response) from None
        except openai.APIError as error:
            raise AttemptError(self._hide(first_line(error.__cause__ or error))) from None
        except (ValueError, TypeError, AttributeError, LookupError):
            raise AttemptError("the reply is not a chat completion") from None
        if ending == "length":
            raise AttemptError(f"the reply was cut short: {hide(text)[:120]!r}")
        return text

    def _without_refused(self, body: dict[str, Any], response: "httpx2.Response") -> dict[str, Any]:
        """Reasoning models take no temperature, and know `max_tokens` by another name."""
        if response.status_code not in (400, 422):
            return body
        said, body = response.text.lower(), dict(body)
        if "max_tokens" in body and "max_completion_tokens" in said and "support" in said:
            body.setdefault("max_completion_tokens", body.pop("max_tokens"))
        elif self._uses_default_temperature and "temperature" in said:
            body.pop("temperature", None)
        return body

    def _refusal(self, response: "httpx2.Response") -> AttemptError:
        status, wait = response.status_code, _retry_after(response.headers)
        cause = f"HTTP {status}: {' '.join(hide(self._hide(response.text)).split())[:200]}"
        if wait > LONGEST_WAIT_SECONDS:
            return AttemptError(f"{cause} (asked to wait {wait:.0f} s)", retryable=False)
        # The pause is the server's wish, so it holds for every request to it.
        self._not_before = max(self._not_before, time.monotonic() + wait)
        return AttemptError(cause, retryable=status >= 500 or status in _RETRYABLE_STATUSES)

    def _hide(self, text: str) -> str:
        # A dummy key such as "1" or "x" is no secret, and hiding it would garble verdicts.
        return text.replace(self._key, "***") if self._key and len(self._key) > 4 else text


def _text_of(content: object) -> str:
    """Some reasoning models reply with a list of parts, in which thoughts are not `text`."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    if not isinstance(content, str | None):
        raise TypeError(content)
    return content or ""


def _retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a server asks for, as a number or as a date."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0
