"""A trajectory as bytes: a MessagePack map whose arrays are little-endian 32-bit values."""

from dataclasses import asdict, replace
from typing import Any

import msgpack
import numpy as np

from rollbook_core.models.vision.placeholders import marked, runs_of, to_model_ids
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
    Unhinted,
)

_FORMAT = 1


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
    record = msgpack.unpackb(data, unicode_errors="surrogatepass", use_list=False)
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


def _decode_episode(record: dict[str, Any]) -> Episode:
    turns = tuple(
        Turn(**turn | {"calls": tuple(ToolCall(**call) for call in turn["calls"])})
        for turn in record["turns"]
    )
    return replace(Episode(**record), turns=turns)


def _encode_row(row: Row, pictures: tuple[MediaItem, ...]) -> dict[str, Any]:
    unhinted = row.unhinted
    return {
        "tokens": _encode_ids(row.tokens, pictures),
        "spans": [_encode_span(span) for span in row.spans],
        "unhinted": unhinted and (unhinted.length, _encode_ids(unhinted.tokens, pictures)),
    } | ({"pruning": _encode_pruning(row.pruning)} if row.pruning else {})


def _decode_row(record: dict[str, Any], pictures: tuple[MediaItem, ...]) -> Row:
    unhinted = record["unhinted"]
    return Row(
        _decode_ids(record["tokens"], pictures),
        tuple(map(_decode_span, record["spans"])),
        unhinted and Unhinted(unhinted[0], _decode_ids(unhinted[1], pictures)),
        _decode_pruning(record["pruning"]) if "pruning" in record else None,
    )


def _encode_pruning(pruning: Pruning) -> dict[str, Any]:
    """The mask has a bit for each token."""
    return asdict(pruning) | {"kept": np.packbits(pruning.kept).tobytes()}


def _decode_pruning(record: dict[str, Any]) -> Pruning:
    grids = tuple(Grid(**grid) for grid in record["grids"])
    kept = np.unpackbits(np.frombuffer(record["kept"], np.uint8), count=sum(map(len, grids)))
    return Pruning(kept.astype(bool), grids, record["source"])


def _encode_ids(tokens: Ids, pictures: tuple[MediaItem, ...]) -> tuple[Any, ...]:
    """The model's own ids, and which runs of them belong to which picture."""
    return _bytes(to_model_ids(tokens, pictures), "<i4"), runs_of(tokens, pictures)


def _decode_ids(record: tuple[Any, ...], pictures: tuple[MediaItem, ...]) -> Ids:
    return marked(np.frombuffer(record[0], "<i4"), record[1], pictures)


def _encode_span(span: Span) -> dict[str, Any]:
    return {
        "start": span.start,
        "version": span.version,
        "state": span.state,
        "turn": span.turn,
        "logprobs": _bytes(span.logprobs, "<f4"),
        "top_ids": _bytes(span.top_ids, "<i4"),
        "top_logprobs": _bytes(span.top_logprobs, "<f4"),
    }


def _decode_span(record: dict[str, Any]) -> Span:
    logprobs = np.frombuffer(record["logprobs"], "<f4")

    def by_token(key: str, dtype: str) -> Any:
        return record[key] and np.frombuffer(record[key], dtype).reshape(len(logprobs), -1)

    return Span(
        record["start"],
        record["version"],
        logprobs,
        record["state"],
        by_token("top_ids", "<i4"),
        by_token("top_logprobs", "<f4"),
        record["turn"],
    )


def _bytes(array: Any, dtype: str) -> bytes | None:
    return None if array is None else np.asarray(array, dtype).tobytes()
