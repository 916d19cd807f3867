"""Videos in which coloured squares come and go, in Time-R1's list schema, the easiest first."""

import json
import random
from pathlib import Path

import av
from PIL import Image, ImageDraw

from rollbook_core.data.rows import Fields
from rollbook_core.types import Split

_COLOURS = ("red", "green", "blue", "yellow")
_SIZE, _RATE, _SECONDS = (160, 120), 5, 8


def write(folder: Path, split: Split) -> None:
    rng = random.Random(split)
    rows: list[Fields] = []
    for number in range(16 if split == "train" else 4):
        first, second = rng.sample(_COLOURS, 2)
        change = rng.randint(2, _SECONDS - 2)
        _film(folder / f"{number}.mp4", [first] * change + [second] * (_SECONDS - change))
        video: Fields = {"video": f"{number}.mp4", "duration": _SECONDS}
        rows += [
            video | {"sentence": f"A {first} square moves.", "timestamp": [0, change]},
            # Cropped, so its times count from the second at which the crop starts.
            video
            | {"sentence": f"A {second} square moves.", "timestamp": [change - 1, _SECONDS - 1]}
            | {"video_start": 1, "video_end": _SECONDS, "duration": _SECONDS - 1},
        ]
        # Multiple choice, on the same videos.
        options = " ".join(f"({letter}) {c}" for letter, c in zip("ABCD", _COLOURS, strict=True))
        question = (
            f"Which square comes first? {options}. Reason inside <think> </think> tags, then "
            "give the letter inside <answer> </answer> tags."
        )
        answer = "ABCD"[_COLOURS.index(first)]
        rows.append(video | {"question": question, "answer": answer, "task_type": "mqa"})
    rows.sort(
        key=lambda row: row["timestamp"][0] - row["timestamp"][1] if "timestamp" in row else 0
    )
    rows = [row | {"reference_completion": _reply(row)} for row in rows]
    (folder / "tasks.json").write_text(json.dumps(rows, indent=1))


def _reply(row: Fields) -> str:
    """What a warm start imitates."""
    if "timestamp" not in row:
        return f"<think>I observe the start.</think><answer>{row['answer']}</answer>"
    span = "{:.2f} to {:.2f}".format(*row["timestamp"])
    return f"<think><timestep>{span}</timestep></think><answer>{span}</answer>"


def _film(path: Path, colour_by_second: list[str]) -> None:
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate=_RATE)
        stream.width, stream.height = _SIZE
        for number in range(_SECONDS * _RATE):
            frame, left = Image.new("RGB", _SIZE, "white"), 2 * number
            ImageDraw.Draw(frame).rectangle(
                (left, 30, left + 60, 90), colour_by_second[number // _RATE]
            )
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
