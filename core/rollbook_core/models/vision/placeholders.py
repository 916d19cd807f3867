"""From the media tags in a message to placeholder ids among its tokens, and to the model's ids.

`PlaceholderExpander` takes a conversation through four steps:

1. Each media tag becomes an image or video part, which is what a chat template expects.
2. The template writes one placeholder for each part, and the tags are put back in their place.
3. Each tag is expanded to the family's text, with a placeholder token for each of its features.
4. After encoding, those tokens are replaced by the picture's own negative placeholder id.

Rows keep those ids for as long as they are in memory. The store, exports and vLLM need the model's
own ids, and the functions at the end of this file convert between the two.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rollbook_core.errors import DataError
from rollbook_core.models.vision.families import Family
from rollbook_core.models.vision.media_tags import MEDIA_TAG, picture_at
from rollbook_core.types import Ids, MediaItem, Message


class PlaceholderExpander:
    def __init__(self, family: Family, token_break: str) -> None:
        """Text is encoded in two pieces wherever it holds `token_break`."""
        self._family, self._token_break = family, token_break

    def for_template(self, messages: list[Message]) -> list[Message]:
        return [each | {"content": self._parts(each["content"])} for each in messages]

    def with_media_tags(self, rendered: str, messages: list[Message]) -> str:
        """Put the messages' media tags where the template has written placeholders."""
        tags = [tag for message in messages for tag in MEDIA_TAG.findall(message["content"])]
        done = []
        for number, tag in enumerate(tags):
            placeholder = self._family.placeholder(picture_at(tag))
            before, found, rendered = rendered.partition(placeholder)
            if not found:
                raise DataError("the model's chat template leaves out an image or a video")
            done += [before, self._family.label(number), tag]
        return "".join([*done, rendered])

    def expand(self, text: str) -> tuple[str, list[MediaItem]]:
        """Return text in which every placeholder belongs to one of the pictures."""
        pieces = MEDIA_TAG.split(text)
        pictures = [picture_at(each) for each in pieces[1::2]]
        pieces[::2] = map(self._quoted, pieces[::2])
        pieces[1::2] = map(self._family.expand_placeholder, pictures)
        return "".join(pieces), pictures

    def with_placeholder_ids(self, ids: Ids, pictures: list[MediaItem]) -> Ids:
        if not pictures:
            return ids
        counts = [self._family.count_tokens(picture) for picture in pictures]
        ids = ids.astype(np.int64)
        is_placeholder = np.isin(ids, [picture.token_id for picture in pictures])
        ids[is_placeholder] = np.repeat([picture.placeholder_id for picture in pictures], counts)
        return ids

    def _parts(self, content: str) -> str | list[dict[str, str]]:
        pieces = MEDIA_TAG.split(content)
        if len(pieces) == 1 and self._family.template_takes_text:
            return self._quoted(content)
        opens_with_text = len(pieces) == 1 or (
            self._family.clip_opens_with_text and picture_at(pieces[1]).times
        )
        return [
            {"type": self._family.part_type(picture_at(piece))}
            if index % 2
            else {"type": "text", "text": self._quoted(piece)}
            for index, piece in enumerate(pieces)
            if piece or (index == 0 and opens_with_text)
        ]

    def _quoted(self, text: str) -> str:
        """Keep a placeholder token that the text itself holds from being encoded as one."""
        for token in self._family.placeholder_tokens:
            text = text.replace(token, token[0] + self._token_break + token[1:])
        return text


class Run(NamedTuple):
    """Consecutive placeholders of one picture. A tiled image or a clip may have several runs."""

    start: int
    length: int
    picture: int  # its index in the list of pictures


def runs_of(tokens: Ids, pictures: Sequence[MediaItem]) -> list[Run]:
    if not pictures:
        return []
    indices = {picture.placeholder_id: index for index, picture in enumerate(pictures)}
    edges = np.flatnonzero(np.diff(np.minimum(tokens, 0), prepend=0, append=0)).tolist()
    return [
        Run(start, stop - start, indices[int(tokens[start])])
        for start, stop in pairwise(edges)
        if tokens[start] < 0
    ]


def to_model_ids(tokens: Ids, pictures: Sequence[MediaItem]) -> Ids:
    """Return the ids as the model's processor gives them."""
    plain = np.array(tokens)
    for start, length, index in runs_of(tokens, pictures):
        plain[start : start + length] = pictures[index].token_id
    return plain


def from_model_ids(
    tokens: Ids, runs: Sequence[Sequence[int]], pictures: Sequence[MediaItem]
) -> Ids:
    """Undo `to_model_ids`, given what `runs_of` found before it."""
    if runs:
        tokens = tokens.astype(np.int64)
    for start, length, index in runs:
        tokens[start : start + length] = pictures[index].placeholder_id
    return tokens
