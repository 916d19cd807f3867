"""Trajectories as JSONL or Parquet: the `trajectories` view, plus ids, log-probs and versions."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook.export import writing
from rollbook_core.models.vision.placeholders import runs_of, to_model_ids
from rollbook_core.parsing import replace_surrogates
from rollbook_core.types import Row, Span, Trajectory
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queries import reports
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.store import Run

if TYPE_CHECKING:
    import pyarrow as pa

FORMATS = (".jsonl", ".parquet")
_ROWS_PER_BATCH = 1000


def export_trajectories(run: Run, out: Path) -> int:
    """Write every trajectory of a run, and return how many there were."""
    with writing(out) as partial:
        write = _write_parquet if out.suffix.lower() == ".parquet" else _write_jsonl
        return write(reports.all_trajectories(run), partial)


def _write_jsonl(found: Iterator[tuple[RowDict, Trajectory]], file: Path) -> int:
    count = 0
    with file.open("w") as stream:
        for line, trajectory in found:
            exact = {"completion": trajectory.completion}
            print(json.dumps(line | exact | _tokens(trajectory)), file=stream)
            count += 1
    return count


def _write_parquet(found: Iterator[tuple[RowDict, Trajectory]], file: Path) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema, count = _parquet_schema(), 0
    with pq.ParquetWriter(file, schema) as writer:
        rows = (line | _storable(_tokens(each)) for line, each in found)
        while batch := list(islice(rows, _ROWS_PER_BATCH)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
            count += len(batch)
    return count


def _tokens(trajectory: Trajectory) -> JsonObject:
    rows = [_row(row, trajectory) for row in trajectory.rows]
    turns = trajectory.episode and [asdict(turn) for turn in trajectory.episode.turns]
    return {"sampling": asdict(trajectory.sampling), "rows": rows, "episode": turns}


def _row(row: Row, trajectory: Trajectory) -> JsonObject:
    pictures = trajectory.pictures
    media = [
        {"start": start, "length": length, **asdict(pictures[place])}
        for start, length, place in runs_of(row.tokens, pictures)
    ]
    return {
        "tokens": to_model_ids(row.tokens, pictures).tolist(),
        "spans": [_span(span) for span in row.spans],
        "media": media,
        "pruning": row.pruning and row.pruning.described(),
    }


def _storable(values: JsonObject) -> JsonObject:
    """A tool may return half a surrogate pair, which Parquet cannot hold."""
    text = replace_surrogates(json.dumps(values["episode"], ensure_ascii=False))
    return values | {"episode": json.loads(text)}


def _span(span: Span) -> JsonObject:
    top_logprobs = None
    if span.top_logprobs is not None:
        top_logprobs = [_finite(each) for each in span.top_logprobs.tolist()]
    return {
        "start": span.start,
        "version": span.version,
        "turn": span.turn,
        "trained": span.trained,
        "logprobs": _finite(span.logprobs.tolist()),
        "top_ids": None if span.top_ids is None else span.top_ids.tolist(),
        "top_logprobs": top_logprobs,
    }


def _finite(logprobs: list[float]) -> list[float | None]:
    """JSON has no NaN and no infinity."""
    return [each if math.isfinite(each) else None for each in logprobs]


def _parquet_schema() -> "pa.Schema":
    import pyarrow as pa

    def columns(kind: pa.DataType, names: str) -> list[tuple[str, pa.DataType]]:
        return [(name, kind) for name in names.split()]

    ids, floats = pa.list_(pa.int32()), pa.list_(pa.float32())
    span = [
        *columns(pa.int64(), "start version turn"),
        ("trained", pa.bool_()),
        ("logprobs", floats),
        ("top_ids", pa.list_(ids)),
        ("top_logprobs", pa.list_(floats)),
    ]
    sampling = [
        *columns(pa.int64(), "max_new_tokens top_k top_logprobs"),
        *columns(pa.float64(), "temperature top_p min_p"),
        *columns(pa.float64(), "presence_penalty frequency_penalty repetition_penalty"),
        ("stop_token_ids", ids),
    ]
    shown = [
        *columns(pa.int64(), "start length token_id"),
        ("digest", pa.string()),
        *columns(ids, "size original_size"),
        ("times", pa.list_(pa.float64())),
    ]
    grid = [("digest", pa.string()), *columns(pa.int64(), "columns rows"), ("kept", ids)]
    row = [
        ("tokens", ids),
        ("spans", pa.list_(pa.struct(span))),
        ("media", pa.list_(pa.struct(shown))),
        ("pruning", pa.struct([("source", pa.string()), ("grids", pa.list_(pa.struct(grid)))])),
    ]
    call = [*columns(pa.string(), "id name arguments result failure"), ("seconds", pa.float64())]
    turn = [
        *columns(pa.string(), "text state observation rewrite"),
        ("reward", pa.float64()),
        ("calls", pa.list_(pa.struct(call))),
    ]
    return pa.schema(
        [
            *columns(pa.string(), "run split status reason origin ending prompt answer completion"),
            *columns(pa.int64(), "trajectory_id task_id group_id eval_id epoch seed"),
            *columns(pa.int64(), "policy_version policy_step trained_count trained_step"),
            *columns(pa.int64(), "prompt_tokens completion_tokens turns"),
            *columns(pa.string(), "final_answer episode_error"),
            ("episode", pa.list_(pa.struct(turn))),
            *columns(pa.float64(), "reward advantage"),
            ("sampling", pa.struct(sampling)),
            ("rows", pa.list_(pa.struct(row))),
        ]
    )
