"""A trajectory as bytes: a MessagePack map whose arrays are little-endian 32-bit values.

The map's `format` numbers its layout. A change that this release could not read needs a new number,
and `decode` must then go on reading the old ones, as payloads are never migrated.

A mixture's experts take far more room than all the rest, so the trajectories of a group are stored
as a chain: each leaves out the experts that it begins with in common with the one before it.
"""

import zlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import zip_longest
from typing import NotRequired, TypedDict

import msgpack
import numpy as np
from numpy.typing import ArrayLike

from rollbook_core.errors import StoreError
from rollbook_core.models.prefix_tree import shared_length
from rollbook_core.models.vision.placeholders import from_model_ids, runs_of, to_model_ids
from rollbook_core.types import (
    Episode,
    Experts,
    Grid,
    Ids,
    MediaItem,
    Opening,
    Pruning,
    Row,
    Sampling,
    Span,
    TokenMasks,
    ToolCall,
    Trajectory,
    Turn,
    TurnState,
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
    allowed: NotRequired[tuple[Sequence[int], bytes, bytes]]  # the masks' shape, bits and lines


class _StoredExperts(TypedDict):
    shared: int  # tokens at the start that are as in the previous trajectory's first row
    shape: Sequence[int]  # of the rest
    dtype: str
    gaps: bytes


class _StoredRow(TypedDict):
    tokens: _StoredIds
    spans: Sequence[_StoredSpan]
    unhinted: tuple[int, _StoredIds] | None
    hinted: NotRequired[tuple[int, _StoredIds]]
    pruning: NotRequired[JsonObject]
    experts: NotRequired[_StoredExperts]


def encode(trajectory: Trajectory, previous: Trajectory | None = None) -> bytes:
    """`previous` is the trajectory that is stored just before it in its group."""
    rows = [_encode_row(row, trajectory.pictures) for row in trajectory.rows]
    for stored, row in zip(rows, trajectory.rows, strict=True):
        if (experts := _replayed(trajectory, row)) is not None:
            stored["experts"] = _encode_experts(experts, _opening(previous))
    record: JsonObject = {
        "format": _FORMAT,
        "completion": trajectory.completion,
        "ending": trajectory.ending,
        "origin": trajectory.origin,
        "seed": trajectory.seed,
        "sampling": vars(trajectory.sampling),
        "rows": rows,
        "episode": trajectory.episode and asdict(trajectory.episode),
        "pictures": [asdict(picture) for picture in trajectory.pictures],
    }
    if trajectory.episode:  # beside the turns, whose keys the format fixes
        record["turn_rewards"] = [turn.pop("reward") for turn in record["episode"]["turns"]]
    return bytes(msgpack.packb(record, unicode_errors="surrogatepass"))


def decode(data: bytes, previous: Trajectory | None = None) -> Trajectory:
    """Raise StoreError if the payload is not in a format that this release knows.

    Without `previous`, its rows' experts may lack their beginning.
    """
    record = msgpack.unpackb(data, unicode_errors="surrogatepass", use_list=False)
    _check_format(record.get("format") if isinstance(record, dict) else None)
    pictures = tuple(map(MediaItem.of, record["pictures"]))
    return Trajectory(
        tuple(_decode_row(row, pictures, _opening(previous)) for row in record["rows"]),
        record["completion"],
        record["ending"],
        Sampling(**record["sampling"]),
        record["seed"],
        record["origin"],
        record["episode"] and _decode_episode(record["episode"], record.get("turn_rewards")),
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


def _decode_episode(record: JsonObject, rewards: Sequence[float | None] | None) -> Episode:
    turns = tuple(
        Turn(**turn | {"calls": tuple(ToolCall(**call) for call in turn["calls"])}, reward=reward)
        for turn, reward in zip_longest(record["turns"], rewards or ())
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
    if row.hinted:
        stored["hinted"] = row.hinted.length, _encode_ids(row.hinted.tokens, pictures)
    if row.pruning:
        stored["pruning"] = _encode_pruning(row.pruning)
    return stored


def _decode_row(
    record: _StoredRow, pictures: tuple[MediaItem, ...], opening: Experts | None
) -> Row:
    unhinted, hinted = record["unhinted"], record.get("hinted")
    return Row(
        _decode_ids(record["tokens"], pictures),
        tuple(map(_decode_span, record["spans"])),
        Opening(unhinted[0], _decode_ids(unhinted[1], pictures)) if unhinted else None,
        _decode_pruning(record["pruning"]) if "pruning" in record else None,
        _decode_experts(record["experts"], opening) if "experts" in record else None,
        Opening(hinted[0], _decode_ids(hinted[1], pictures)) if hinted else None,
    )


def _replayed(trajectory: Trajectory, row: Row) -> Experts | None:
    """Return a row's experts if a learner would use them. No others are stored."""
    return row.experts if trajectory.origin == "policy" and row.unhinted is None else None


def _opening(previous: Trajectory | None) -> Experts | None:
    return _replayed(previous, previous.rows[0]) if previous else None


def _encode_experts(experts: Experts, opening: Experts | None) -> _StoredExperts:
    shared = 0
    if opening is not None:
        shared = shared_length(experts.ravel(), opening.ravel()) // experts[0].size
    rest, dtype = experts[shared:], experts.dtype.newbyteorder("<").str
    # The gaps between a token's experts are mostly small. Nothing repeats, so no match is sought.
    gaps = np.diff(rest, prepend=experts.dtype.type(0))
    packer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    packed = packer.compress(_bytes(gaps, dtype)) + packer.flush()
    return {"shared": shared, "shape": rest.shape, "dtype": dtype, "gaps": packed}


def _decode_experts(record: _StoredExperts, opening: Experts | None) -> Experts:
    gaps = np.frombuffer(zlib.decompress(record["gaps"]), record["dtype"])
    rest: Experts = gaps.reshape(record["shape"]).cumsum(-1, dtype=gaps.dtype)
    if opening is None or not record["shared"]:
        return rest
    return np.concatenate([opening[: record["shared"]], rest])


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
    stored: _StoredSpan = {
        "start": span.start,
        "version": span.version,
        "state": span.state,
        "turn": span.turn,
        "logprobs": _bytes(span.logprobs, "<f4"),
        "top_ids": None if span.top_ids is None else _bytes(span.top_ids, "<i4"),
        "top_logprobs": None if span.top_logprobs is None else _bytes(span.top_logprobs, "<f4"),
    }
    if masks := span.allowed:
        bits = zlib.compress(masks.bits.tobytes())
        stored["allowed"] = masks.bits.shape, bits, _bytes(masks.lines, "<i4")
    return stored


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
        _decode_masks(*record["allowed"]) if "allowed" in record else None,
    )


def _decode_masks(shape: Sequence[int], bits: bytes, lines: bytes) -> TokenMasks:
    masks = np.frombuffer(zlib.decompress(bits), np.uint8).reshape(shape)
    return TokenMasks(masks, np.frombuffer(lines, "<i4"))


def _bytes(array: ArrayLike, dtype: str) -> bytes:
    return np.asarray(array, dtype).tobytes()
