import json

import pytest

from rollbook_core.data import has_media
from rollbook_core.data.schemas.prompts import VLM_R1_INSTRUCTION
from rollbook_core.errors import DataError

SYSTEM = {"role": "system", "content": "s"}
USER = {"role": "user", "content": "x"}
REPLY = {"role": "assistant", "content": "y"}
CLICK = {"action_type": "click", "bbox": [10, 10, 50, 30]}
CLIP = {"video": "k.mp4", "duration": 30.5, "timestamp": [2, 8.4], "sentence": " A door opens. "}


def exchange(question, reference, **more):
    messages = [{"from": "human", "value": question}, {"from": "gpt", "value": reference}]
    return {"conversations": messages, **more}


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"q": "x", "a": 0}, "x", 0),
        ({"Question": "x", "Final answer": False}, "x", False),
        ({"traj_question": "x", "expectedAnswer": ["y", "z"]}, "x", ["y", "z"]),
        ({"query": "no", "question": "x", "answer": "no", "Final Answer": "y"}, "x", "y"),
        ({"prompt": None, "question": "x", "answer": ""}, "x", None),
        ({"question": "x", "A": "cat", "B": "dog", "answer": "B"}, "x\n\nA. cat\nB. dog", "B"),
        ({"question": "x", "a": 3, "b": 4}, "x", None),
        ({"question": "x", "answer": "2 * 600\n#### 1,200"}, "x", "1200"),
        ({"question": "x", "answer": "#### Summary"}, "x", "#### Summary"),
        ({"instruction": "x", "input": "z", "output": "y"}, "x\n\nz", "y"),
        ({"prompt": "x", "completion": "so\n#### 3"}, "x", "so\n#### 3"),
        ({"prompt": "x", "completion": "no", "answer": "y"}, "x", "y"),
        ({"prompt": [USER], "completion": [REPLY]}, [USER], "y"),
        ({"prompt": json.dumps([USER]), "label": "y"}, [USER], "y"),
        ({"prompt": repr([USER])}, [USER], None),
        ({"prompt": "[1, 2] sorted?"}, "[1, 2] sorted?", None),
        ({"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": 0}}, [USER], 0),
        ({"messages": [SYSTEM, USER, REPLY]}, [SYSTEM, USER], "y"),
        ({"prompt": "x", "messages": [USER, REPLY] * 2}, [USER, REPLY, USER], "y"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "x"}]}]},
            [USER],
            None,
        ),
        (exchange("x", "<answer>y</answer>"), [USER], "<answer>y</answer>"),
        (exchange("x", CLICK), f"x\n{VLM_R1_INSTRUCTION}", CLICK),
        ({"question": "x", "system_prompt": "s"}, [SYSTEM, USER], None),
        ({"question": "x", "query_prompt": r"\boxed{} {query}!"}, r"\boxed{} x!", None),
    ],
)
def test_schemas_are_detected(write, read, row, prompt, answer):
    (task,) = read(write([row]))
    assert (task.prompt, task.answer, has_media(task)) == (prompt, answer, False)
    assert not {"prompt", "answer", "completion"} & task.columns.keys()


def test_reward_functions_keep_their_columns(write, read):
    row = {"id": 0, "problem": "x", "solution": "y", "Scorer": "agentcpm", "Answer Schema": "boxed"}
    (task,) = read(write([row | {"Level": 3}]))
    kept = {"id": 0, "solution": "y", "Level": 3}
    assert task.key == "0"
    assert task.columns == kept | {"score_funcs": ["agentcpm"], "answer_schema": "boxed"}


def test_a_column_mapping_overrides_detection(write, read):
    file = write([{"Text": "x", "prompt": "no", "info": {"gold": [7]}, "image": "python:3"}])
    (task,) = read(file, columns={"prompt": "text", "answer": "info.gold.0", "images": None})
    assert (task.prompt, task.answer, task.columns["image"]) == ("x", 7, "python:3")
    assert not has_media(task)
    with pytest.raises(DataError, match=r"line 1.*data\.columns\.answer.*Did you mean info"):
        read(file, columns={"answer": "infos"})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": " ", "answer": "y"}, "the prompt is empty"),
        ({"prompt": 3}, "neither text nor a list of messages"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "no known role"),
        ({"messages": [{"role": "user"}]}, "has no text"),
        ({"messages": [REPLY]}, "no message from the user"),
        ({"prompt": [USER | {"content": [{"type": "audio"}]}]}, "not text, an image or a video"),
        ({"prompt": [USER | {"content": [{"type": "image"}]}]}, "more images than the row has"),
        ({"q": "x", "score_funcs": [1]}, "not a name or a list of names"),
        (exchange("x", '{"action_type": "cli'), "the reference is not valid JSON"),
        (exchange("x", {"action_type": "click"}), "neither `bbox` nor"),
        (exchange("x", CLICK | {"bbox": [1, 2]}), "not a list of 4 numbers"),
        (exchange("x", {"action_type": "scroll"}), "no `direction`"),
        (CLIP | {"timestamp": [8, 2]}, "not a start and a later end"),
        (CLIP | {"duration": "30,5"}, "`duration` is not a number"),
        ({"timestamps": [[1, 2]], "sentences": ["a", "b"]}, "do not pair up"),
    ],
)
def test_a_bad_row_is_named(write, read, row, message):
    with pytest.raises(DataError, match=f"tasks.jsonl, line 2: .*{message}"):
        read(write([{"q": "x"}, row]), check_media=False)


@pytest.mark.parametrize(
    "form", [CLICK, json.dumps(CLICK), f"<answer>{json.dumps(CLICK)}</answer>"]
)
def test_vlm_r1_files_pair_with_their_image_folders(tmp_path, write, read, form):
    images = [write(b"", name) for name in ("one/0.png", "one/1.png", "two/0.png")]
    first = write([exchange("<image><image>x", form, image=["0.png", "1.png"])], "a.jsonl")
    second = write([exchange("<image>x", form, image="0.png")], "b.jsonl")
    tasks = read(f"{first}:{second}", image_folders=f"{tmp_path}/one:{tmp_path}/two")
    assert [task.columns["image_paths"] for task in tasks] == [images[:2], images[2:]]
    assert [task.key for task in tasks] == ["a/1", "b/1"]
    assert (tasks[0].prompt, tasks[0].answer) == (f"x\n{VLM_R1_INSTRUCTION}", CLICK)


def test_media_inside_messages_is_never_lost(write, read):
    image, video = write(b"", "a.png"), write(b"", "a.mp4")
    parts = [{"type": "image"}, {"type": "video", "video": "a.mp4"}, {"type": "text", "text": "x"}]
    (task,) = read(write([{"prompt": [USER | {"content": parts}], "image": "a.png"}]))
    assert task.prompt == [USER | {"content": "<image><video>x"}]
    assert task.columns == {"image_paths": [image], "video_paths": [video]}
    assert has_media(task)


def test_keyed_charades_gives_a_task_for_each_sentence(tmp_path, write, read):
    video, _ = write(b"", "v/K3.mkv"), write(b"", "cache/K3/video_kwargs.json")
    clip = {"duration": 30.5, "timestamps": [[2, 8.4], [9, 11]], "sentences": ["A..", "B"]}
    tasks = read(
        write(json.dumps({"K3": clip}), "a.json"),
        video_folder=f"{tmp_path}/v",
        preprocessed_data_path=f"{tmp_path}/cache",
    )
    found = [(task.key, task.columns["question"], task.answer) for task in tasks]
    assert found == [("K3/1", "a.", [2, 8.4]), ("K3/2", "b", [9, 11])]
    assert tasks[1].columns["video_paths"] == [video]
    assert tasks[1].columns["video_cache"] == f"{tmp_path}/cache/K3"


def test_listed_charades_reads_alike_from_a_table(write, read):
    table = 'Video,Duration,Timestamp,Sentence\nk.mp4,30.5,"[2, 8.4]",A door opens.\n'
    file = write(json.dumps([CLIP]), "a.json")
    with pytest.raises(DataError, match=r"row 1.*video file is missing.*k\.mp4"):
        read(file)
    write(b"", "k.mp4")
    (task,) = read(file)
    assert read(write(table, "a.csv")) == [task]
    assert (task.columns["task_type"], task.columns["duration"]) == ("tg", 30.5)
    assert '"a door opens"' in task.prompt
    prompts = [read(file, prompt_type=kind)[0].prompt for kind in ("v1", "v2", "v3")]
    assert ["<think>" in prompt for prompt in prompts] == [True, False, True]
    assert len(set(prompts)) == 3


def test_a_part_that_is_turned_off_does_not_act_under_its_own_name(write, read):
    row = {"q": "x", "score_funcs": "llm", "image_paths": ["a.png"]}
    [task] = read(write([row]), columns={"score_funcs": None, "images": None})
    assert task.columns == {"original_score_funcs": "llm", "original_image_paths": ["a.png"]}
