"""Tasks that a program holds must be the tasks that the same rows give from a file."""

import base64
import datetime
import io
import json
import re

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

from rollbook_core.data import DataSettings, read_tasks
from rollbook_core.data.formats.objects import offered
from rollbook_core.errors import DataError

ROWS = [
    {
        "prompt": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"Q{n}"},
        ],
        "answer": str(n),
        "level": n,
        "rating": None if n else 0.5,
        "is_hard": bool(n),
        "tags": ["a", "b"][: n + 1],
        "details": {"source": "x", "sizes": [1, 2]},
        "day": datetime.date(2024, 1, n + 1) if n else None,
    }
    for n in range(2)
]
FORMS = {
    "list": list,
    "generator": iter,
    "pandas": pd.DataFrame,
    "pandas from Arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "pandas with an index": lambda rows: pd.DataFrame(rows).convert_dtypes().set_index("level"),
    "polars": pl.DataFrame,
    "lazy polars": pl.LazyFrame,
    "Arrow": pa.Table.from_pylist,
    "Dataset": datasets.Dataset.from_list,
    "selected rows": lambda rows: datasets.Dataset.from_list(rows[::-1]).select([1, 0]),
}


def tasks_of(source):
    tasks = read_tasks(DataSettings(train=source), "train", 0)
    return [(task.key, task.prompt, task.answer, task.columns) for task in tasks]


def tasks_in(data):
    with offered({"python:rows": data}):
        first = tasks_of("python:rows")
        assert tasks_of("python:rows") == first
        return first


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_tasks_of_the_file(form, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps(row, default=str) + "\n" for row in ROWS))
    assert tasks_in(FORMS[form](ROWS)) == tasks_of(str(file))


def test_a_transform_is_applied_and_numpy_values_and_sets_become_plain():
    dataset = datasets.Dataset.from_dict({"text": ["a"]})
    shouted = dataset.with_transform(lambda batch: {"prompt": [t.upper() for t in batch["text"]]})
    assert tasks_in(shouted) == tasks_in(["A"])
    row = {"prompt": np.str_("Q"), "n": np.int64(1), "v": np.eye(1), "s": {"b", "a"}, "t": (1, 2)}
    assert (
        json.dumps(tasks_in([row])[0][3]) == '{"n": 1, "v": [[1.0]], "s": ["a", "b"], "t": [1, 2]}'
    )


def test_pictures_keep_their_pixels_wherever_a_row_holds_them():
    picture = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    rows = [{"prompt": "What is it?", "image": picture}]
    parts = [{"type": "image", "image": picture}, {"type": "text", "text": "What is it?"}]
    for data in [
        rows,
        pd.DataFrame(rows),
        datasets.Dataset.from_list(rows),
        [{"prompt": "What is it?", "images": [picture]}],
        [{"prompt": [{"role": "user", "content": parts}]}],
    ]:
        [encoded] = re.findall(r'base64,([^"]+)', json.dumps(tasks_in(data)))
        found = Image.open(io.BytesIO(base64.b64decode(encoded)))
        assert found.tobytes() == picture.tobytes()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"prompt": "a"}, {"prompt": "b", "check": len}], "row 2: `check` holds a builtin"),
        ([1], "row 1: the row is neither a dict nor a prompt"),
        ([], "holds no tasks"),
        (7, "is a int. Give a list"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "Choose one of.*train"),
    ],
)
def test_what_is_no_task_is_refused_by_its_place(data, message):
    with pytest.raises(DataError, match=f"python:rows.*{message}"):
        tasks_in(data)


def test_another_program_is_told_that_it_lacks_the_rows():
    with pytest.raises(DataError, match="given in Python"):
        tasks_of("python:rows")
