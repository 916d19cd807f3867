"""A trajectory as bytes: a MessagePack map whose arrays are little-endian 32-bit values."""

from dataclasses import asdict
from typing import Any

import msgpack
import numpy as np

from rollbook_core.records import Row, Sampling, Span, Trajectory

_FORMAT = 1


def encode(trajectory: Trajectory) -> bytes:
    record = {
        "format": _FORMAT,
        "completion": trajectory.completion,
        "ending": trajectory.ending,
        "origin": trajectory.origin,
        "seed": trajectory.seed,
        "sampling": asdict(trajectory.sampling),
        "rows": [
            {"tokens": _bytes(row.tokens, "<i4"), "spans": [_encode_span(s) for s in row.spans]}
            for row in trajectory.rows
        ],
    }
    return bytes(msgpack.packb(record, unicode_errors="surrogatepass"))


def decode(data: bytes) -> Trajectory:
    record = msgpack.unpackb(data, unicode_errors="surrogatepass", use_list=False)
    rows = tuple(
        Row(np.frombuffer(row["tokens"], "<i4"), tuple(map(_decode_span, row["spans"])))
        for row in record["rows"]
    )
    sampling = Sampling(**record["sampling"])
    return Trajectory(
        rows, record["completion"], record["ending"], sampling, record["seed"], record["origin"]
    )


def _encode_span(span: Span) -> dict[str, Any]:
    return {
        "start": span.start,
        "version": span.version,
        "state": span.state,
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
    )


def _bytes(array: Any, dtype: str) -> bytes | None:
    return None if array is None else np.asarray(array, dtype).tobytes()
