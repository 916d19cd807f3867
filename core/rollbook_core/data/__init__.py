"""Reading tasks from files and data sets.

`read_tasks` is the way in. `sources` expands what the config names, `formats` reads rows from each
file, and `schemas` turns a row into a prompt, an answer and columns for the rewards. `reader` runs
those steps for a split, with `mixture` for a YAML list of sources. Tasks that are posted to a run
(`posted`) and rows with completions to score (`completions`) go through the same schemas.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from rollbook_core.data.formats import read_rows
from rollbook_core.data.media import has_media
from rollbook_core.data.reader import Findings, Reader, sorted_by_column, validation_filter
from rollbook_core.data.settings import DataSettings
from rollbook_core.types import Split, Task

__all__ = ["DataSettings", "Findings", "has_media", "read_rows", "read_tasks", "source_of"]


def source_of(data: DataSettings, split: Split) -> str | None:
    """Return where a split's tasks come from, in words for people; None if it has none."""
    if split == "train":
        return data.train
    if data.val_split_ratio:
        return f"{data.val_split_ratio * 100:g}% of {data.train}"
    return ", ".join(data.eval.values()) if isinstance(data.eval, dict) else data.eval


def read_tasks(
    data: DataSettings,
    split: Split,
    seed: int,
    *,
    skipped: Counter[str] | None = None,
    findings: Findings | None = None,
    clamps_boxes: bool = True,
) -> Iterator[Task]:
    """Stream a split's tasks, the same ones on every call. A bad row raises DataError.

    Of several held-out sets, pass one at a time: see `DataSettings.held_out_sets`.

    As the stream is read, `skipped` gains the rows left out, by reason. A split held out by
    `val_split_ratio` adds none, because its rows are counted with the training split. Without
    `clamps_boxes`, a mixture's boxes show how far they reach beyond their images.
    """
    assert source_of(data, split) is not None
    is_val_split = split == "eval" and data.eval is None
    counts = Counter[str]() if skipped is None or is_val_split else skipped
    tasks = Reader(
        data, "train" if is_val_split else split, seed, counts, findings or Findings(), clamps_boxes
    ).tasks()
    if data.val_split_ratio:
        in_split = validation_filter(
            Reader(data, "train", seed).tasks(), data.val_split_ratio, seed, split
        )
        tasks = filter(in_split, tasks)
    if split == "eval":
        return islice(tasks, data.max_eval_tasks)
    return sorted_by_column(tasks, data.order_by) if data.order_by else tasks
