"""Rows whose meaning depends on the files that they name."""

import json

import pytest

from rollbook_core.data import DataSettings, read_tasks
from rollbook_core.errors import DataError
from rollbook_core.models.vision.sources import sources_of


def read(folder, rows, split="train", **options):
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(read_tasks(DataSettings(train=str(folder / "tasks.jsonl"), **options), split, 0))


def chat(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]}


def test_the_same_tasks_are_held_out_wherever_the_images_are(tmp_path):
    held_out, rows = [], [{"prompt": "What?", "image": f"{n}.png"} for n in range(30)]
    for folder in (tmp_path / "here", tmp_path / "there"):
        folder.mkdir()
        for number in range(30):
            (folder / f"{number}.png").write_text(str(number))
        held_out.append([task.key for task in read(folder, rows, "eval", val_split_ratio=0.1)])
    assert held_out[0] == held_out[1]
    assert len(held_out[0]) == 3


def test_two_videos_of_one_name_cannot_share_cached_frames(tmp_path):
    (tmp_path / "clip").mkdir()
    row = {"duration": 9, "timestamp": [1, 2], "sentence": "It falls."}
    rows = [row | {"video": f"{folder}/clip.mp4"} for folder in "aab"]
    with pytest.raises(DataError, match="line 3: two videos would share their cached frames"):
        read(tmp_path, rows, check_media=False, preprocessed_data_path=str(tmp_path))


def test_a_message_parts_crop_is_honoured_and_its_sizes_are_refused(tmp_path):
    whole = {"type": "video", "video": "a.mp4"}
    cropped = whole | {"video_start": 3, "video_end": 5}
    [task] = read(tmp_path, [chat(cropped)], check_media=False)
    assert [(source.start, source.end) for source in sources_of(task)] == [(3, 5)]
    for parts, message in [([whole, cropped], "different crops"), ([whole | {"fps": 1}], "`fps`")]:
        with pytest.raises(DataError, match=message):
            read(tmp_path, [chat(*parts)], check_media=False)


def test_a_vlm_r1_reply_is_imitated_with_the_tags_that_its_prompt_asks_for(tmp_path):
    turns = [{"from": "human", "value": "What?"}, {"from": "gpt", "value": "<answer>cat</answer>"}]
    [task] = read(tmp_path, [{"image": "a.png", "conversations": turns}], check_media=False)
    assert (task.answer, task.reply) == ("cat", "<answer>cat</answer>")


@pytest.mark.parametrize(
    ("columns", "shown"),
    [
        ({"file_name": "a.png"}, "a"),
        ({"img": "a.png"}, "a"),
        ({"Pictures": '["a.png", "b.png"]'}, "ab"),
        ({"left_image": "a.png", "right_image": "b.png", "answer_image": "c.png"}, "ab"),
        ({"image": "a.png", "image_2": "b.png", "image_3": None}, "ab"),
        ({"image": "a.png", "file_name": "old/a.png", "source_image": "https://x.test/a.png"}, "a"),
        ({"image": "gone.png", "decoded_image": {"bytes": None, "path": "b.png"}}, "b"),
    ],
)
def test_pictures_are_found_under_their_usual_names(tmp_path, columns, shown):
    for name in "abc":
        (tmp_path / f"{name}.png").write_text(name)
    [task] = read(tmp_path, [{"question": "What?"} | columns])
    assert task.columns["image_paths"] == [str(tmp_path / f"{name}.png") for name in shown]


def test_numbered_pictures_go_where_the_question_marks_them(tmp_path):
    row = {"question": "Like <image 2>?", "options": "['<image 1>', 'None']", "answer": "A"}
    row |= {"explanation": "See <image 3>."} | {f"image_{n}": f"{n}.png" for n in (1, 2, 3)}
    [task] = read(tmp_path, [row], check_media=False)
    assert task.prompt == "Like <image>?\n\nA. <image>\nB. None"
    assert task.columns["image_paths"] == [str(tmp_path / f"{n}.png") for n in (2, 1)]


def test_pictures_beside_a_messages_text_are_shown(tmp_path):
    message = {"role": "user", "content": "What?", "images": ["iVBORw0KGgoAAA"]}
    [task] = read(tmp_path, [{"messages": [message]}])
    assert task.prompt == [{"role": "user", "content": "<image>What?"}]
    assert task.columns["image_paths"] == ["data:image/png;base64,iVBORw0KGgoAAA"]
