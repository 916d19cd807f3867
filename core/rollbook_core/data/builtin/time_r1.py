"""Videos in which a shape shows for two seconds, in Time-R1's list schema, the largest first.

Each shape has a video for each span, so its sentence says nothing about the time. Without the
video, no answer has a mean IoU above 0.25. The held-out shapes have other colours.
"""

import itertools
import json
import random
from pathlib import Path

import av
from PIL import Image, ImageDraw

from rollbook_core.data.rows import Fields
from rollbook_core.types import Split

COLOURS = {
    "train": ("red", "green", "blue", "yellow"),
    "eval": ("purple", "orange", "brown", "black"),
}
SPANS = ((0, 2), (2, 4), (4, 6), (6, 8))
_LETTERS = "ABCD"
_SIDES = {"triangle": 3, "square": 4, "hexagon": 6}
_SIZE, _RATE, _SECONDS, _LEAD_IN = (160, 120), 5, 8, 2


def write(folder: Path, split: Split) -> None:
    rng = random.Random(split)
    shapes = list(itertools.product(COLOURS[split], _SIDES))
    rng.shuffle(shapes)
    rows: list[Fields] = []
    choices: dict[str, Fields] = {}
    for number, (colour, shape) in enumerate(shapes):
        radius = 58 - number
        centre = [rng.randint(radius, length - radius) for length in _SIZE]
        frame = draw(colour, shape, (centre[0], centre[1], radius))
        for span in SPANS:
            video = film(folder / f"{len(rows)}.mp4", frame, span, cropped=number % 2 == 1)
            rows.append(grounding_row(video, colour, shape, span))
            choices.setdefault(colour, choice_row(video, COLOURS[split], colour))
    if split == "train":
        rows += choices.values()
    (folder / "tasks.json").write_text(json.dumps(rows, indent=1))


def grounding_row(video: Fields, colour: str, shape: str, span: tuple[int, int]) -> Fields:
    start, end = span
    reply = f"<think>Frame at {start:.1f} s.</think><answer>{start:.2f} to {end:.2f}</answer>"
    sentence = f"The {colour} {shape} appears."
    return video | {"sentence": sentence, "timestamp": span, "reference_completion": reply}


def choice_row(video: Fields, colours: tuple[str, ...], colour: str) -> Fields:
    options = " ".join(f"({letter}) {each}" for letter, each in zip(_LETTERS, colours, strict=True))
    question = (
        f"Which colour is the shape? {options}. Reason inside <think> </think> tags, then "
        "give the letter inside <answer> </answer> tags."
    )
    answer = _LETTERS[colours.index(colour)]
    reply = f"<think>It is {colour}.</think><answer>{answer}</answer>"
    task = {"question": question, "answer": answer, "task_type": "mqa"}
    return video | task | {"reference_completion": reply}


def draw(colour: str, shape: str, circle: tuple[int, int, int]) -> Image.Image:
    frame = Image.new("RGB", _SIZE, "white")
    ImageDraw.Draw(frame).regular_polygon(circle, _SIDES[shape], fill=colour)
    return frame


def film(path: Path, frame: Image.Image, span: tuple[int, int], *, cropped: bool) -> Fields:
    """Write a video that shows the frame during the span, and return the columns that name it.

    A cropped one also shows it before the crop starts. The span counts from that start.
    """
    lead_in, blank = _LEAD_IN if cropped else 0, Image.new("RGB", _SIZE, "white")
    with av.open(path, "w") as container:
        # Lossless, so that equal frames stay equal, and the model encodes each of them once.
        stream = container.add_stream("png", rate=_RATE)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = _SIZE
        stream.pix_fmt = "rgb24"
        for second in range(-lead_in, _SECONDS):
            shown = frame if second < 0 or span[0] <= second < span[1] else blank
            for _ in range(_RATE):
                container.mux(stream.encode(av.VideoFrame.from_image(shown)))
        container.mux(stream.encode())
    crop = {"video_start": lead_in, "video_end": lead_in + _SECONDS} if cropped else {}
    return {"video": path.name, "duration": _SECONDS, **crop}
