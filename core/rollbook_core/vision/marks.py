"""Between ids with pictures' marks, as in memory, and the model's own ids, as stored."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rollbook_core.records import Ids, Picture


class Run(NamedTuple):
    """Consecutive placeholders of one picture. A tiled image or a clip may have several runs."""

    start: int
    length: int
    picture: int  # its place in the list of pictures


def runs_of(tokens: Ids, pictures: Sequence[Picture]) -> list[Run]:
    if not pictures:
        return []
    places = {picture.mark: place for place, picture in enumerate(pictures)}
    edges = np.flatnonzero(np.diff(np.minimum(tokens, 0), prepend=0, append=0)).tolist()
    return [
        Run(start, stop - start, places[int(tokens[start])])
        for start, stop in pairwise(edges)
        if tokens[start] < 0
    ]


def unmarked(tokens: Ids, pictures: Sequence[Picture]) -> Ids:
    """Return the ids as the model's processor gives them."""
    plain = np.array(tokens)
    for start, length, place in runs_of(tokens, pictures):
        plain[start : start + length] = pictures[place].token_id
    return plain


def marked(tokens: Ids, runs: Sequence[Sequence[int]], pictures: Sequence[Picture]) -> Ids:
    if runs:
        tokens = tokens.astype(np.int64)
    for start, length, place in runs:
        tokens[start : start + length] = pictures[place].mark
    return tokens
