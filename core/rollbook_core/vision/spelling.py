"""From spots in messages, through the chat template, to placeholders and marks."""

from typing import Any

import numpy as np

from rollbook_core.errors import DataError
from rollbook_core.records import Ids, Message, Picture
from rollbook_core.vision.families import Family
from rollbook_core.vision.spots import SPOT, picture_at


class Spelling:
    def __init__(self, family: Family, cut: str) -> None:
        """Text is encoded in two pieces wherever it holds `cut`."""
        self._family, self._cut = family, cut

    def for_template(self, messages: list[Message]) -> list[Message]:
        return [each | {"content": self._parts(each["content"])} for each in messages]

    def with_spots(self, rendered: str, messages: list[Message]) -> str:
        """Put the messages' spots where the template has written placeholders."""
        done = []
        for spot in (each for message in messages for each in SPOT.findall(message["content"])):
            placeholder = self._family.placeholder(picture_at(spot))
            before, found, rendered = rendered.partition(placeholder)
            if not found:
                raise DataError("the model's chat template leaves out an image or a video")
            done += [before, spot]
        return "".join([*done, rendered])

    def spelled_out(self, text: str) -> tuple[str, list[Picture]]:
        """Return text in which every placeholder belongs to one of the pictures."""
        pieces = SPOT.split(text)
        pictures = [picture_at(each) for each in pieces[1::2]]
        pieces[::2] = map(self._quoted, pieces[::2])
        pieces[1::2] = map(self._family.spell, pictures)
        return "".join(pieces), pictures

    def marked(self, ids: Ids, pictures: list[Picture]) -> Ids:
        if not pictures:
            return ids
        counts = [self._family.count_tokens(picture) for picture in pictures]
        ids = ids.astype(np.int64)
        is_placeholder = np.isin(ids, [picture.token_id for picture in pictures])
        ids[is_placeholder] = np.repeat([picture.mark for picture in pictures], counts)
        return ids

    def _parts(self, content: str) -> str | list[dict[str, Any]]:
        pieces = SPOT.split(content)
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
