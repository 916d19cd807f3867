"""A trajectory as bytes: a MessagePack map whose arrays are little-endian 32-bit values.

The map's `format` numbers its layout. A change that this release could not read needs a new number,
and `decode` must then go on reading the old ones, as payloads are never migrated.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NotRequired, TypedDict

import msgpack
import numpy as np
from numpy.typing import ArrayLike

from rollbook_core.errors import StoreError
from rollbook_core.models.vision.placeholders import from_model_ids, runs_of, to_model_ids
from rollbook_core.types import (
    Episode,
    Grid,
    Ids,
    MediaItem,
    Pruning,
    Row,
    Sampling,
    Span,
    ToolCall,
    Trajectory,
    Turn,
    TurnState,
    Unhinted,
)
from rollbook_storage.db.columns import JsonObject

_FORMAT = 1

# The model's own token ids, and which runs of them belong to which picture.
_StoredIds = tuple[bytes, Sequence[Sequence[int]]]


class _StoredSpan(TypedDict):
    start: int
    version: int
    state: TurnState
    turn: int
    logprobs: bytes
    top_ids: bytes | None
    top_logprobs: bytes | None


class _StoredRow(TypedDict):
    tokens: _StoredIds
    spans: Sequence[_StoredSpan]
    unhinted: tuple[int, _StoredIds] | None
    pruning: NotRequired[JsonObject]


def encode(trajectory: Trajectory) -> bytes:
    record = {
        "format": _FORMAT,
        "completion": trajectory.completion,
        "ending": trajectory.ending,
        "origin": trajectory.origin,
        "seed": trajectory.seed,
        "sampling": vars(trajectory.sampling),
        "rows": [_encode_row(row, trajectory.pictures) for row in trajectory.rows],
        "episode": trajectory.episode and asdict(trajectory.episode),
        "pictures": [asdict(picture) for picture in trajectory.pictures],
    }
    return bytes(msgpack.packb(record, unicode_errors="surrogatepass"))


def decode(data: bytes) -> Trajectory:
    """Raise StoreError if the payload is not in a format that this release knows."""
    record = msgpack.unpackb(data, unicode_errors="surrogatepass", use_list=False)
    _check_format(record.get("format") if isinstance(record, dict) else None)
    pictures = tuple(map(MediaItem.of, record["pictures"]))
    return Trajectory(
        tuple(_decode_row(row, pictures) for row in record["rows"]),
        record["completion"],
        record["ending"],
        Sampling(**record["sampling"]),
        record["seed"],
        record["origin"],
        record["episode"] and _decode_episode(record["episode"]),
        pictures,
    )


def _check_format(number: object) -> None:
    if number == _FORMAT:
        return
    if isinstance(number, int) and number > _FORMAT:
        raise StoreError(
            f"A stored trajectory was written by a newer Rollbook (format {number}; this one reads "
            f"format {_FORMAT}). Upgrade Rollbook to read it."
        )
    raise StoreError(
        f"A stored trajectory has the unknown format {number!r:.40} (this Rollbook reads format "
        f"{_FORMAT}), so it is probably damaged."
    )


def _decode_episode(record: JsonObject) -> Episode:
    turns = tuple(
        Turn(**turn | {"calls": tuple(ToolCall(**call) for call in turn["calls"])})
        for turn in record["turns"]
    )
    return replace(Episode(**record), turns=turns)


def _encode_row(row: Row, pictures: tuple[MediaItem, ...]) -> _StoredRow:
    stored: _StoredRow = {
        "tokens": _encode_ids(row.tokens, pictures),
        "spans": [_encode_span(span) for span in row.spans],
        "unhinted": None,
    }
    if row.unhinted:
        stored["unhinted"] = row.unhinted.length, _encode_ids(row.unhinted.tokens, pictures)
    if row.pruning:
        stored["pruning"] = _encode_pruning(row.pruning)
    return stored


def _decode_row(record: _StoredRow, pictures: tuple[MediaItem, ...]) -> Row:
    unhinted = record["unhinted"]
    return Row(
        _decode_ids(record["tokens"], pictures),
        tuple(map(_decode_span, record["spans"])),
        Unhinted(unhinted[0], _decode_ids(unhinted[1], pictures)) if unhinted else None,
        _decode_pruning(record["pruning"]) if "pruning" in record else None,
    )


def _encode_pruning(pruning: Pruning) -> JsonObject:
    """The mask has a bit for each token."""
    return asdict(pruning) | {"kept": np.packbits(pruning.kept).tobytes()}


def _decode_pruning(record: JsonObject) -> Pruning:
    grids = tuple(Grid(**grid) for grid in record["grids"])
    kept = np.unpackbits(np.frombuffer(record["kept"], np.uint8), count=sum(map(len, grids)))
    return Pruning(kept.astype(bool), grids, record["source"])


def _encode_ids(tokens: Ids, pictures: tuple[MediaItem, ...]) -> _StoredIds:
    return _bytes(to_model_ids(tokens, pictures), "<i4"), runs_of(tokens, pictures)


def _decode_ids(record: _StoredIds, pictures: tuple[MediaItem, ...]) -> Ids:
    return from_model_ids(np.frombuffer(record[0], "<i4"), record[1], pictures)


def _encode_span(span: Span) -> _StoredSpan:
    return {
        "start": span.start,
        "version": span.version,
        "state": span.state,
        "turn": span.turn,
        "logprobs": _bytes(span.logprobs, "<f4"),
        "top_ids": None if span.top_ids is None else _bytes(span.top_ids, "<i4"),
        "top_logprobs": None if span.top_logprobs is None else _bytes(span.top_logprobs, "<f4"),
    }


def _decode_span(record: _StoredSpan) -> Span:
    logprobs = np.frombuffer(record["logprobs"], "<f4")
    ids, values, by_token = record["top_ids"], record["top_logprobs"], (len(logprobs), -1)
    return Span(
        record["start"],
        record["version"],
        logprobs,
        record["state"],
        np.frombuffer(ids, "<i4").reshape(by_token) if ids else None,
        np.frombuffer(values, "<f4").reshape(by_token) if values else None,
        record["turn"],
    )


def _bytes(array: ArrayLike, dtype: str) -> bytes:
    return np.asarray(array, dtype).tobytes()
