"""Between ids with pictures' marks, as in memory, and the model's own ids, as stored."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rollbook_core.errors import DataError
from rollbook_core.models.vision.families import Family
from rollbook_core.models.vision.media_tags import MEDIA_TAG, picture_at
from rollbook_core.types import Ids, MediaItem, Message


class Run(NamedTuple):
    """Consecutive placeholders of one picture. A tiled image or a clip may have several runs."""

    start: int
    length: int
    picture: int  # its place in the list of pictures


def runs_of(tokens: Ids, pictures: Sequence[MediaItem]) -> list[Run]:
    if not pictures:
        return []
    places = {picture.mark: place for place, picture in enumerate(pictures)}
    edges = np.flatnonzero(np.diff(np.minimum(tokens, 0), prepend=0, append=0)).tolist()
    return [
        Run(start, stop - start, places[int(tokens[start])])
        for start, stop in pairwise(edges)
        if tokens[start] < 0
    ]


def to_model_ids(tokens: Ids, pictures: Sequence[MediaItem]) -> Ids:
    """Return the ids as the model's processor gives them."""
    plain = np.array(tokens)
    for start, length, place in runs_of(tokens, pictures):
        plain[start : start + length] = pictures[place].token_id
    return plain


def marked(tokens: Ids, runs: Sequence[Sequence[int]], pictures: Sequence[MediaItem]) -> Ids:
    if runs:
        tokens = tokens.astype(np.int64)
    for start, length, place in runs:
        tokens[start : start + length] = pictures[place].mark
    return tokens


class PlaceholderExpander:
    def __init__(self, family: Family, cut: str) -> None:
        """Text is encoded in two pieces wherever it holds `cut`."""
        self._family, self._cut = family, cut

    def for_template(self, messages: list[Message]) -> list[Message]:
        return [each | {"content": self._parts(each["content"])} for each in messages]

    def with_media_tags(self, rendered: str, messages: list[Message]) -> str:
        """Put the messages' spots where the template has written placeholders."""
        done = []
        for media_tag in (
            each for message in messages for each in MEDIA_TAG.findall(message["content"])
        ):
            placeholder = self._family.placeholder(picture_at(media_tag))
            before, found, rendered = rendered.partition(placeholder)
            if not found:
                raise DataError("the model's chat template leaves out an image or a video")
            done += [before, media_tag]
        return "".join([*done, rendered])

    def expand_placeholders(self, text: str) -> tuple[str, list[MediaItem]]:
        """Return text in which every placeholder belongs to one of the pictures."""
        pieces = MEDIA_TAG.split(text)
        pictures = [picture_at(each) for each in pieces[1::2]]
        pieces[::2] = map(self._quoted, pieces[::2])
        pieces[1::2] = map(self._family.spell, pictures)
        return "".join(pieces), pictures

    def marked(self, ids: Ids, pictures: list[MediaItem]) -> Ids:
        if not pictures:
            return ids
        counts = [self._family.count_tokens(picture) for picture in pictures]
        ids = ids.astype(np.int64)
        is_placeholder = np.isin(ids, [picture.token_id for picture in pictures])
        ids[is_placeholder] = np.repeat([picture.mark for picture in pictures], counts)
        return ids

    def _parts(self, content: str) -> str | list[dict[str, Any]]:
        pieces = MEDIA_TAG.split(content)
        if len(pieces) == 1 and self._family.template_takes_text:
            return self._quoted(content)
        return [
            {"type": self._family.part_type(picture_at(piece))}
            if place % 2
            else {"type": "text", "text": self._quoted(piece)}
            for place, piece in enumerate(pieces)
            if piece or len(pieces) == 1
        ]

    def _quoted(self, text: str) -> str:
        for token in self._family.placeholder_tokens:
            text = text.replace(token, token[0] + self._cut + token[1:])
        return text
