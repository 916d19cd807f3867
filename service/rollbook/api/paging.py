"""Query parameters that lists share, and the cursors that carry a page's last key."""

import base64
import json
from typing import Annotated, Literal

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field

from rollbook_core.parsing import load_json
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queries import pages

MAX_ID, MAX_STEP, MAX_PAGE = 2**63 - 1, 2**31 - 1, 1000
Id = Annotated[int, Field(ge=0, le=MAX_ID)]
Count = Annotated[int, Field(ge=0, le=MAX_STEP)]
Words = Annotated[str, Field(max_length=1000)]


class ListQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    limit: int = Field(50, ge=1, le=MAX_PAGE)
    order: Literal["newest", "oldest"] = "newest"
    after: str | None = Field(None, max_length=8000, description="The `next` of the page before.")

    def paging(self, *kinds: type) -> pages.Paging:
        """`kinds` are the types in this list's key."""
        after = _key(self.after, kinds) if self.after else None
        return pages.Paging(self.limit, self.order == "newest", after)


def answer(page: pages.Page) -> JsonObject:
    cursor = page.next and base64.urlsafe_b64encode(json.dumps(page.next).encode()).rstrip(b"=")
    return {"items": page.rows, "next": cursor.decode() if cursor else None}


def _key(cursor: str, kinds: tuple[type, ...]) -> pages.Key:
    try:
        key = load_json(base64.urlsafe_b64decode(cursor + "==").decode())
    except ValueError:
        key = None
    fits = isinstance(key, list) and key and tuple(map(type, key)) == kinds[: len(key)]
    if fits and all(isinstance(each, str) or 0 <= each <= MAX_ID for each in key):
        return tuple(key)
    raise HTTPException(422, "after: this is not the `next` of a page of this list.")
