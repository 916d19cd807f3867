"""A reply as it arrives from a sampler: drafts that grow, and then the whole."""

import json
from collections.abc import AsyncIterator
from typing import Any, Literal

from rollbook_core.errors import ConflictError

Json = dict[str, Any]
Part = Literal["reasoning_content", "content"]
_PARTS: tuple[Part, ...] = ("reasoning_content", "content")


class ReplyStream:
    def __init__(self) -> None:
        self.latest: Json = {}  # a draft, and in the end the reply
        self.sent = dict.fromkeys(_PARTS, "")

    async def start(self, updates: AsyncIterator[Json]) -> None:
        """Wait for the first update, so that a refusal can still have its own status."""
        self._updates, self.latest = updates, await anext(updates)

    async def pieces(self) -> AsyncIterator[tuple[Part, str]]:
        """Yield the text that each update adds."""
        update: Json | None = self.latest
        while update is not None:
            self.latest = update
            for part in _PARTS if self._goes_on(update) else ():
                if piece := (update["message"].get(part) or "")[len(self.sent[part]) :]:
                    self.sent[part] += piece
                    yield part, piece
            update = await anext(self._updates, None)

    def check(self, reply: Json) -> None:
        """Refuse a reply that another sampler began anew, after the first had died."""
        if "message" in reply and not self._goes_on(reply):
            raise ConflictError("The reply was sampled again, and changed. Repeat the request.")

    def _goes_on(self, update: Json) -> bool:
        message = update["message"]
        return all((message.get(part) or "").startswith(sent) for part, sent in self.sent.items())


def event(data: Json | str, name: str | None = None) -> str:
    """Return a server-sent event."""
    line = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return f"event: {name}\n{line}" if name else line
