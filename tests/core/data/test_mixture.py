from collections import Counter

import pytest
import yaml
from PIL import Image

from rollbook_core.errors import DataError

MUG = {"question": "Colour?", "answer": "red", "image": "17.png", "dataset": "shop"}


@pytest.fixture
def mixture(tmp_path, write):
    (tmp_path / "datas/cot/shop").mkdir(parents=True)
    Image.new("RGB", (200, 100)).save(tmp_path / "datas/cot/shop/17.png")
    write([{"question": f"q{n}", "answer": n} for n in range(20)], "shop.jsonl")

    def mixture(*entries):
        entries = [{"json_path": "shop.jsonl", "mapper": "auto"} | entry for entry in entries]
        return write(yaml.safe_dump({"datasets": entries}), "mix.yaml")

    return mixture


def test_entries_are_sampled_and_joined_in_order(mixture, read):
    strategies = ["first:2", "end:2", "random:99"]
    tasks = read(mixture(*({"sampling_strategy": strategy} for strategy in strategies)))
    assert [task.answer for task in tasks] == [0, 1, 18, 19, *range(20)]
    assert len({task.key for task in tasks}) == 24


def test_the_nearest_seed_decides_a_random_sample(mixture, read):
    def answers(entry, **options):
        return [
            t.answer for t in read(mixture({"sampling_strategy": "random:5"} | entry), **options)
        ]

    sample = answers({}, seed=1)
    assert len(set(sample)) == 5
    assert sample != answers({}, seed=2)
    assert sample == answers({}, seed=2, sampling_seed=1)
    assert sample == answers({"sampling_seed": 1}, sampling_seed=2)


@pytest.mark.parametrize(
    ("entry", "box", "expected"),
    [
        ({"bbox_type": "xyxy"}, [20, 10, 120, 60], [0.1, 0.1, 0.6, 0.6]),
        ({"bbox_type": "xyxy"}, [-90, 10, 900, 60], [0, 0.1, 1, 0.6]),
        ({"bbox_type": "xywh"}, [20, 10, 100, 50], [0.1, 0.1, 0.6, 0.6]),
        ({"bbox_type": "xyxy_norm1000"}, [100, 100, 600, 600], [0.1, 0.1, 0.6, 0.6]),
        ({"mapper": "cot_train_fullmask"}, [20, 10, 120, 60], [0, 0, 1, 1]),
        ({"additional_mappers": []}, [20, 10, 120, 60], [20, 10, 120, 60]),
    ],
)
def test_rows_are_mapped_and_filtered(tmp_path, mixture, write, read, entry, box, expected):
    write(b"not an image", "datas/cot/shop/bad.png")
    names = ["17.png", "gone.png", "bad.png"]
    write([MUG | {"image": name, "bboxs": [box]} for name in names], "shop.jsonl")
    usual = {"mapper": "cot_train", "additional_mappers": ["norm_bboxes"], "prompt": "{} One word."}
    skipped = Counter()
    (task,) = read(mixture(usual | {"score_funcs": ["precision_match"]} | entry), skipped=skipped)
    assert (task.prompt, task.answer) == ("Colour? One word.", "red")
    assert task.columns["bboxes"] == [expected]
    assert task.columns["image_paths"] == [f"{tmp_path}/datas/cot/shop/17.png"]
    assert task.columns["score_funcs"] == ["precision_match"]
    assert skipped == {"the image does not open (image_exist)": 2}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"sampling_strategy": "random:0"}, "entry 2: sampling_strategy"),
        ({"sampling_strategy": "middle:3"}, "entry 2: sampling_strategy"),
        ({"mapper": "cot"}, "entry 2: mapper.*not 'cot'"),
        ({"sampling_seed": 3}, "sampling_seed has no effect"),
        ({"max_input_remain_seq_length": 9}, "no effect unless additional_mappers has norm_bboxes"),
        ({"score_func": "llm"}, "Did you mean score_funcs"),
        ({"json_path": "gone.jsonl"}, "gone.jsonl: there is no such file"),
        ({"json_path": "mix.yaml"}, "do not nest"),
        ({"json_path": "mugs.jsonl", "mapper": "cot_train", "img_dir": "x"}, "holds no tasks"),
    ],
)
def test_a_bad_entry_is_refused(mixture, write, read, entry, message):
    write([MUG], "mugs.jsonl")
    with pytest.raises(DataError, match=message):
        read(mixture({}, entry))


def test_a_forgotten_dash_loses_no_entry(write, read):
    with pytest.raises(DataError, match=r"line 3.*json_path is given twice"):
        read(write("datasets:\n- json_path: a\n  json_path: b\n", "mix.yaml"))
