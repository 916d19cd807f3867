"""A trajectory as bytes: a MessagePack map whose arrays are little-endian 32-bit values."""

from dataclasses import asdict, replace
from typing import Any

import msgpack
import numpy as np

from rollbook_core.records import (
    Episode,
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
        "sampling": asdict(trajectory.sampling),
        "rows": [_encode_row(row) for row in trajectory.rows],
        "episode": trajectory.episode and asdict(trajectory.episode),
    }
    return bytes(msgpack.packb(record, unicode_errors="surrogatepass"))


def decode(data: bytes) -> Trajectory:
    record = msgpack.unpackb(data, unicode_errors="surrogatepass", use_list=False)
    return Trajectory(
        tuple(map(_decode_row, record["rows"])),
        record["completion"],
        record["ending"],
        Sampling(**record["sampling"]),
        record["seed"],
        record["origin"],
        record["episode"] and _decode_episode(record["episode"]),
    )


def _decode_episode(record: dict[str, Any]) -> Episode:
    turns = tuple(
        Turn(**turn | {"calls": tuple(ToolCall(**call) for call in turn["calls"])})
        for turn in record["turns"]
    )
    return replace(Episode(**record), turns=turns)


def _encode_row(row: Row) -> dict[str, Any]:
    return {
        "tokens": _bytes(row.tokens, "<i4"),
        "spans": [_encode_span(span) for span in row.spans],
        "unhinted": row.unhinted and (row.unhinted.length, _bytes(row.unhinted.tokens, "<i4")),
    }


def _decode_row(record: dict[str, Any]) -> Row:
    unhinted = record["unhinted"]
    return Row(
        np.frombuffer(record["tokens"], "<i4"),
        tuple(map(_decode_span, record["spans"])),
        unhinted and Unhinted(unhinted[0], np.frombuffer(unhinted[1], "<i4")),
    )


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
