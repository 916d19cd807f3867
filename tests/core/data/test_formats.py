import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook_core.data import read_rows
from rollbook_core.data.formats import json_cursor
from rollbook_core.data.rows import MAX_ROW_CHARS
from rollbook_core.errors import DataError

ROWS = [{"question": "Où, dit-il; où?", "answer": "ici"}, {"question": "a\nb", "answer": "0"}]
PAIRS = [(row["question"], row["answer"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Où, dit-il; où?",ici\n"a\nb",0\n'
GOOD = '{"q": "x"}'
TEXTS = {
    "a.jsonl": JSONL,
    "blank-lines.jsonl": "\n \n" + JSONL.replace("}\n", "}\n\n"),
    "joined.jsonl": JSONL.replace("\n{", "\n\ufeff{"),
    "lines.json": JSONL,
    "no-suffix": JSONL,
    "array.json": json.dumps(ROWS, indent=1),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": [1], "data": ROWS, "about": {}}, indent=1),
    "keyed.json": json.dumps(dict(zip("xy", ROWS, strict=True))),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "a.csv": CSV,
    "a.tsv": 'question\tanswer\nOù, dit-il; où?\tici\n"a\nb"\t0',
    "semicolons.csv": 'sep=;\nQuestion;ANSWER\n"Où, dit-il; où?";ici\n;\n"a\nb";0\n',
    "fenced.csv": f"```csv\n{CSV}```\n",
    "fenced.jsonl": f"```jsonl\n{JSONL}```\n",
    "fenced.json": f"```json\n{json.dumps(ROWS, indent=1)}\n```\n",
    "commented.json": f"// by hand\n{json.dumps({'data': ROWS}, indent=1)}",
    "titled.csv": "Quiz, week 3, draft\nQuestion\n\n" + CSV,
    "padded.csv": ' question , answer ,\n"Où, dit-il; où?" , ici ,\n"a\nb", 0,\n',
    "indexed.csv": ',question,answer\n0,"Où, dit-il; où?",ici\n,question,answer\n1,"a\nb",0\n',
}
SAVED = {
    "utf-8": str.encode,
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    ".gz": lambda text: gzip.compress(text.encode()),
    ".bz2": lambda text: bz2.compress(text.encode("utf-8-sig")),
    ".xz": lambda text: lzma.compress(text.encode("utf-16"), preset=0),
}


@pytest.mark.parametrize("name", TEXTS)
def test_how_a_file_was_saved_changes_nothing(write, read, name):
    for way, save in SAVED.items():
        suffix = way if way.startswith(".") else ""
        tasks = read(write(save(TEXTS[name]), name + suffix))
        assert [(task.prompt, task.answer) for task in tasks] == PAIRS, way


def test_a_legacy_encoding_is_never_guessed(write, read):
    file = write(CSV.encode("cp1252"), "a.csv")
    with pytest.raises(DataError, match=r"line 2: the text is not UTF-8.*data\.encoding"):
        read(file)
    marked = write(CSV.encode("utf-8-sig"), "b.csv")
    assert {task.prompt for task in read([file, marked], encoding="cp1252")} == set(dict(PAIRS))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_unusual_json_values_are_read_exactly(write, name):
    text = '{"big": 18446744073709551617, "gap": NaN, "far": -Infinity, "half": "\\ud83d!"}'
    ((_, row),) = read_rows(write(text if name == "a.jsonl" else f"[{text}]", name))
    assert row == {"big": 2**64 + 1, "gap": None, "far": "-Infinity", "half": "\ud83d!"}


def test_a_document_goes_on_after_a_row_that_repeats_a_key(write, read):
    skipped, file = Counter(), write(f'[{{"q": "y", "q": "z"}}, {GOOD}]', "a.json")
    assert [task.prompt for task in read(file, skipped=skipped, skip_bad_rows=True)] == ["x"]
    assert skipped == {"a key occurs twice": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n\n{"q": \n', "line 3: not valid JSON"),
        ("a.jsonl", GOOD + "\n[1]\n", "line 2: the row is not a JSON object"),
        ("a.jsonl", GOOD + GOOD, "line 1: not valid JSON: more follows"),
        ("a.jsonl", '{"q": "x", "a": 1, "a": 2}', "line 1: a key occurs twice: `a`"),
        ("a.jsonl", '{"q": "x", "a": ' + "[" * 64 + "]" * 64 + "}", "limit of 64 levels"),
        ("a.jsonl", '{"q": ' + "[" * 10**5, "limit of 64 levels"),
        ("a.jsonl", "\n", "holds no tasks"),
        ("a.json", "[" * 10**5, "limit of 64 levels"),
        ("a.json", f"[\n{GOOD},\n3]", r"line 3 \(row 2\): the row is not a JSON object"),
        ("a.json", f"[\n{GOOD}\n{GOOD}]", "line 3: not valid JSON: expected `,`"),
        ("a.json", f"[\n{GOOD},\n", "line 3: not valid JSON: the file ends too early"),
        ("a.json", f'{{"train": [{GOOD}], "test": [{GOOD}]}}', "both `train` and `test`"),
        ("a.csv", 'q,answer\n"x\ny",1\nx, y,2\n', "line 4: the row has more cells"),
        ("a.csv", "q,answer\nx,1\nTotal,1\n", "line 3: the row is a spreadsheet's total"),
        ("a.json", "mine\n[]", "line 1: not valid JSON: Expecting value at 'mine'"),
        ("a.csv", "q;answer\nx;1.200\n", "line 2: .*two meanings.*Write 1200 or 1.2000"),
        ("a.csv", "q,answer\nx\n", "line 2: the row has fewer cells"),
        ("a.csv", 'q,answer\n"x,1\ny,2\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "q,answer,answer\nx,1,2\n", "two columns are named `answer`"),
        ("a.csv", "x,y\n1,2\n", r"its columns are x, y.*data\.columns\.prompt"),
        ("a.xlsx", b"PK\x03\x04\x14" + bytes(9), "save a workbook's sheet as CSV"),
        ("a.jsonl", gzip.compress(JSONL.encode(), mtime=1), "Name a file after its format"),
        ("a.json", '[{"q": "x", "a": ' + "[" * 64 + "]" * 64 + "}]", "limit of 64 levels"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.parquet", b"PAR1 cut short", "not a readable Parquet file"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cannot be read"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(write, read, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(write(content, name))


def test_an_overlong_row_is_refused_or_skipped(write, read):
    long = json.dumps({"q": "x" * MAX_ROW_CHARS})
    with pytest.raises(DataError, match=r"line 1.*longer than the limit"):
        read(write(f"[{long}]", "a.json"))
    skipped = Counter()
    (task,) = read(write(f"{long}\n{GOOD}"), skipped=skipped, skip_bad_rows=True)
    assert task.where.endswith("line 2")
    assert skipped.total() == 1


def test_plain_tsv_keeps_its_quotes(write, read):
    assert read(write('q\tanswer\n"Hi" means?\thello\n', "a.tsv"))[0].prompt == '"Hi" means?'


def test_read_rows_interprets_nothing(write):
    file = write("Completion;Answer\n#### 3;\n", "a.csv")
    assert list(read_rows(file)) == [(f"{file}, line 2", {"Completion": "#### 3", "Answer": None})]


def test_a_json_array_streams(write):
    file = write(json.dumps([{"q": "x" * 2000}] * 4000), "a.json")
    tracemalloc.start()
    count = sum(1 for _ in read_rows(file))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < 4_000_000


STRINGS = st.text('x"\\\né😀', max_size=30)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | STRINGS


@given(st.lists(SCALARS | st.lists(SCALARS, max_size=3), max_size=6), st.integers(1, 9))
def test_json_values_survive_any_chunk_boundary(items, chunk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_cursor, "_CHUNK", chunk)
        values = json_cursor.JsonCursor(io.StringIO(json.dumps(items, indent=1)), "a.json")
        assert [values.value()[0] for _ in values.items()] == items


CELLS = st.text('xé,;|\t"\n ', min_size=1, max_size=8).map(lambda text: f"<{text}>")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_table_that_csv_writes_reads_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("prompt", "answer"), *rows])
    assert [tuple(row.values()) for _, row in read_rows(path)] == rows


def test_parquet_values_become_json(tmp_path, read):
    row = {"prompt": "x", "answer": decimal.Decimal("1.50"), "day": datetime.date(2020, 1, 2)}
    row |= {"gap": float("nan"), "images": [{"bytes": b"\x89PNG", "path": "gone.png"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    (task,) = read(str(tmp_path / "a.parquet"))
    image = "data:application/octet-stream;base64,iVBORw=="
    assert task.columns == {"day": "2020-01-02", "gap": None, "image_paths": [image]}
    assert (task.answer, task.where[-16:]) == ("1.50", "a.parquet, row 1")


def test_data_sets_are_read_by_split(tmp_path, write, read, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write(ROWS[:1], "set/train.jsonl")
    write(ROWS[1:], "set/test.jsonl")
    source = f"hf:{tmp_path / 'set'}"
    assert [task.answer for task in read(source)] == ["ici"]
    assert [task.answer for task in read(source, "eval", eval=source)] == ["0"]
    with pytest.raises(DataError, match="no split named extra, only train, test"):
        read(source, train_split="extra")

    saved = str(tmp_path / "saved")
    datasets.Dataset.from_list(ROWS).save_to_disk(saved)
    assert [(task.prompt, task.answer) for task in read(saved)] == PAIRS
    with pytest.raises(DataError, match="no split named validation"):
        read(saved, "eval", eval=saved)


def test_a_mistyped_name_is_never_taken_for_a_hub_id(tmp_path, write, read, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    monkeypatch.chdir(tmp_path)
    write(ROWS, "data/train.jsonl")
    with pytest.raises(DataError, match=r"no such file\. Did you mean train\.jsonl"):
        read("data/trian.jsonl")
    with pytest.raises(DataError, match=r"no such file.*write hf:owner/name"):
        read("owner/name")
    with pytest.raises(DataError, match="pip install datasets"):
        read("hf:owner/name")


def test_reading_jsonl_loads_no_heavy_library(write):
    code = (
        "import sys; from rollbook_core.data import *;"
        f"list(read_tasks(DataSettings(train={write(ROWS)!r}), 'train', 0));"
        "print({'torch', 'pyarrow', 'datasets', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("above", ["", "Quiz, week three\n", "Duration,30 min\n", "Question,\n\n"])
@pytest.mark.parametrize("header", ["prompt,answer", "Prompt,Opposite", "word,opposite"])
def test_a_data_row_is_never_taken_for_the_header(write, header, above):
    rows = [["hot", "cold"], ["input", "output"], ["question", "solution"]]
    file = write(f"{above}{header}\n" + "\n".join(map(",".join, rows)), "a.csv")
    assert [list(row.values()) for _, row in read_rows(file)] == rows


def test_a_prompt_outside_a_documents_rows_is_refused(write, read):
    with pytest.raises(DataError, match="`passage` stands outside the rows"):
        read(write(json.dumps({"passage": "Once.", "questions": ROWS}), "a.json"))


def test_a_tasks_source_is_its_own_file(tmp_path, write, read):
    first, second = write(JSONL, "a.jsonl"), write(JSONL, "b.jsonl")
    entries = [{"json_path": name, "mapper": "auto"} for name in ("a.jsonl", "b.jsonl")]
    mixture = write(json.dumps({"datasets": entries}), "mix.yaml")
    for source in (f"{first}:{second}", f"{tmp_path}/*.jsonl", mixture):
        assert [task.source for task in read(source)] == [first, first, second, second]


@pytest.mark.parametrize("name", ["t.parquet.gzip", "t.PQ", "t.snappy.parquet", "t.parquet.gz"])
def test_parquet_is_read_under_the_names_that_people_give_it(name, tmp_path, read):
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": ["Hi"]}), tmp_path / name, compression="gzip"
    )
    assert [task.prompt for task in read(str(tmp_path / name))] == ["Hi"]
