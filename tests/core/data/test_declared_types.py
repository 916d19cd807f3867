"""Files that the real `datasets` package wrote are read as it would read them."""

import base64
import io

import pytest
from PIL import Image

from rollbook_core.errors import DataError

datasets = pytest.importorskip("datasets")


def png(colour):
    Image.new("RGB", (2, 2), colour).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def content(url):
    return base64.b64decode(url.partition(",")[2])


@pytest.fixture(params=["parquet", "saved", "arrow"])
def save(request, tmp_path):
    def save(rows, **features):
        features = datasets.Features(question=datasets.Value("string"), **features)
        dataset = datasets.Dataset.from_list([{"question": "x"} | row for row in rows], features)
        if request.param == "parquet":
            dataset.to_parquet(tmp_path / "a.parquet")
            return str(tmp_path / "a.parquet")
        dataset.save_to_disk(tmp_path / "set")
        return str(tmp_path / "set" / ("*.arrow" if request.param == "arrow" else ""))

    return save


def test_json_and_class_labels_are_decoded_at_any_depth(save, read):
    colour = datasets.ClassLabel(names=["red", "green"])
    row = {"answer": {"n": None}, "kind": 1, "more": {"tags": [1, 0], "all": [[1], {"k": "v"}]}}
    file = save(
        [row, row | {"answer": "Paris", "kind": -1}],
        answer=datasets.Json(),
        kind=colour,
        more={"tags": datasets.List(colour), "all": datasets.List(datasets.Json())},
    )
    first, second = read(file)
    assert (first.answer, second.answer, second.columns["kind"]) == ({"n": None}, "Paris", None)
    more = {"tags": ["green", "red"], "all": [[1], {"k": "v"}]}
    assert first.columns == {"kind": "green", "more": more}


def test_a_class_label_names_a_choice_and_sorts_by_its_number(save, read):
    file = save(
        [{"choices": ["1", "0"], "answer": n, "level": n} for n in (1, 0)],
        choices=datasets.List(datasets.Value("string")),
        answer=datasets.ClassLabel(names=["A", "B"]),
        level=datasets.ClassLabel(names=["low", "high"]),
    )
    assert [task.answer for task in read(file, shuffle=False, order_by="level")] == ["A", "B"]


def test_a_declared_image_is_shown_under_any_name(save, read):
    red, blue, green = png("red"), png("blue"), png("green")
    file = save(
        [{"scan": red, "views": {"sides": [blue]}, "solution_sketch": green}],
        scan=datasets.Image(),
        views={"sides": datasets.List(datasets.Image())},
        solution_sketch=datasets.Image(),
    )
    (task,) = read(file)
    assert list(map(content, task.columns["image_paths"])) == [red["bytes"], blue["bytes"]]
    assert (task.columns["scan"], task.columns["views"]) == (None, {"sides": [None]})
    assert "image_paths" not in read(file, columns={"images": None})[0].columns


def test_a_declared_document_is_refused(save, read):
    file = save([{"paper": {"bytes": b"%PDF\xff", "path": None}}], paper=datasets.Pdf(decode=False))
    with pytest.raises(DataError, match="`paper` holds a document"):
        read(file)


def test_an_image_folder_reads_alike_as_a_folder_and_as_its_table(
    tmp_path, write, read, monkeypatch
):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    images = [write(png(colour)["bytes"], f"set/{colour}.png") for colour in ("red", "blue")]
    table = write("file_name,side_file_name,question\nred.png,blue.png,x\n", "set/metadata.csv")
    for source in (table, str(tmp_path / "set")):
        assert read(source)[0].columns["image_paths"] == images
