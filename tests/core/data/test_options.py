from collections import Counter

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from rollbook_core.data import DataSettings, source_of
from rollbook_core.data.reader import validation_filter
from rollbook_core.errors import DataError
from rollbook_core.types import Task
from rollbook_storage.db import schema
from rollbook_storage.queues.tasks import TASK_COLUMNS, TaskOrder, add_dataset, task_from

ROWS = [{"q": f"q{n}", "a": n, "level": str(n % 3 * 5)} for n in range(40)]


def test_the_validation_split_follows_the_seed(write, read):
    file = write(ROWS)
    held_out = read(file, "eval", val_split_ratio=0.1)
    trained = read(file, val_split_ratio=0.1)
    assert len(held_out) == 4
    assert sorted(task.answer for task in held_out + trained) == list(range(40))
    assert held_out[:2] == read(file, "eval", val_split_ratio=0.1, max_eval_tasks=2)
    assert held_out != read(file, "eval", seed=1, val_split_ratio=0.1)
    assert source_of(DataSettings(train=file, val_split_ratio=0.1), "eval") == f"10% of {file}"
    assert source_of(DataSettings(train=file), "eval") is None


def test_each_named_set_has_its_own_files_and_image_folders():
    named = {"a": ["1.csv", "2.csv"], "gone": None, 2024: "3.csv"}
    sets = DataSettings(train="t.csv", eval=named, eval_image_folders="x:y:z").held_out_sets()
    assert {name: (each.eval, each.eval_image_folders) for name, each in sets.items()} == {
        "a": ("1.csv:2.csv", "x:y"),
        "2024": ("3.csv", "z"),
    }
    assert list(DataSettings(train="t.csv", eval=["1.csv", "2.csv"]).held_out_sets()) == ["eval"]
    with pytest.raises(ValidationError, match="cannot name a set"):
        DataSettings(train="t.csv", eval={"a/b": "1.csv"})


@given(st.lists(st.integers(0, 9)), st.floats(0.001, 0.999), st.integers(0, 99))
def test_no_prompt_is_in_both_splits_and_neither_is_empty(numbers, ratio, seed):
    tasks = [Task(str(key), f"q{n}") for key, n in enumerate([0, 1, *numbers])]
    trained, held_out = (
        {task.prompt for task in filter(validation_filter(tasks, ratio, seed, split), tasks)}
        for split in ("train", "eval")
    )
    assert trained
    assert held_out
    assert trained ^ held_out == {task.prompt for task in tasks}


def test_a_curriculum_sorts_by_number_and_keeps_ties_in_order(write, read):
    file = write(ROWS[:6])
    for order_by, expected in (("level", [0, 3, 1, 4, 2, 5]), ("-level", [2, 5, 1, 4, 0, 3])):
        assert [t.answer for t in read(file, shuffle=False, order_by=order_by)] == expected
    with pytest.raises(DataError, match=r"line 1.*Did you mean level"):
        read(file, shuffle=False, order_by="levels")


def test_bad_rows_are_skipped_on_request_and_counted_once(write, read):
    file, skipped = write('{"q": "x"}\n{\n{"a": 1}\n}\n{"q": "y"}\n'), Counter()
    options = {"skipped": skipped, "skip_bad_rows": True, "val_split_ratio": 0.5}
    tasks = read(file, **options) + read(file, "eval", **options)
    assert {task.prompt for task in tasks} == {"x", "y"}
    assert skipped == {"not valid JSON": 2, "the row has no prompt": 1}
    with pytest.raises(DataError, match=r"Every row was skipped.*line 1: the row has no prompt"):
        read(write([{"a": 1}]), skip_bad_rows=True)


def test_shards_are_read_in_order(tmp_path, write, read):
    files = [write(ROWS[n : n + 1], f"part-{n}.jsonl") for n in range(2)]
    assert [task.key for task in read(f"{tmp_path}/part-*.jsonl")] == ["part-0/1", "part-1/1"]
    assert [task.answer for task in read(files[::-1])] == [1, 0]


@pytest.mark.parametrize(
    "options",
    [
        {"max_eval_tasks": 1},
        {"val_split_ratio": 0.1, "eval": "b.jsonl"},
        {"order_by": "level"},
        {"hf_config": "main"},
        {"eval_split": "test", "train": "hf:owner/name"},
        {"sampling_seed": 1},
        {"skip_bad_rows": True, "train": "builtin:arithmetic"},
        {"image_folders": "a:b"},
        {"encoding": "nonesuch"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_cannot_act_is_refused(options):
    with pytest.raises(ValidationError, match=next(iter(options))):
        DataSettings(**{"train": "a.jsonl"} | options)


@pytest.mark.parametrize("options", [{"image_folders": "x"}, {"prompt_type": "v2"}])
def test_a_media_option_needs_media(write, read, options):
    with pytest.raises(DataError, match="has no effect"):
        read(write(ROWS), **options)


def test_tasks_come_back_from_the_store_unchanged(store, write, read):
    chat = [{"role": "user", "content": "100% \ud83d"}]
    tasks = read(write([{"q": "x\0?", "a": 0, "n": [1.5]}, {"prompt": chat}, {"q": "é", "a": "y"}]))
    run = store.ensure_run("run")
    add_dataset(run, "train", "file", "digest", tasks, TaskOrder(seed=0))
    with run.read() as db:
        rows = db.execute(sa.select(*TASK_COLUMNS).order_by(schema.tasks.c.position))
        assert list(map(task_from, rows)) == tasks
