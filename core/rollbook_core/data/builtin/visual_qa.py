"""Drawn shapes, as a mixture of questions, boxes to find and tasks with no image."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from rollbook_core.data.rows import Fields
from rollbook_core.types import Split

_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
_WIDTH, _HEIGHT = 240, 160
_MIXTURE = """\
datasets:
  - json_path: colours.jsonl
    mapper: cot_train
    img_dir: .
    additional_mappers: [norm_bboxes]
    prompt: "{} Reply with one word."
    score_funcs: [precision_match]
  - json_path: boxes.jsonl
    mapper: cot_train
    img_dir: .
    additional_mappers: [norm_bboxes]
    prompt: "{} Reply with its box, as [x1, y1, x2, y2] from 0 to 1000."
    score_funcs: [one_box_format, one_box_iou]
  - json_path: words.jsonl
    mapper: auto
    prompt: "{} Reply with one word."
    score_funcs: [precision_match]
"""
_WORDS = {
    "train": {"grass": "green", "blood": "red", "a lemon": "yellow", "a carrot": "orange"},
    "eval": {"a clear sky": "blue", "a banana": "yellow"},
}


def write(folder: Path, split: Split) -> None:
    rng, images = random.Random(split), folder / "cot" / "shapes"
    images.mkdir(parents=True)
    files: dict[str, list[Fields]] = {"colours": [], "boxes": []}
    for number in range(32 if split == "train" else 8):
        shape, colour, box = _draw(images / f"{number}.png", rng)
        row: Fields = {"image": f"{number}.png", "dataset": "shapes", "bboxs": [box]}
        files["colours"].append(
            row | {"question": f"What colour is the {shape}?", "answer": colour}
        )
        # What a warm start imitates: the box in thousandths.
        scaled = [
            round(1000 * edge / side) for edge, side in zip(box, (_WIDTH, _HEIGHT) * 2, strict=True)
        ]
        row |= {"answer": box, "reference_completion": str(scaled)}
        files["boxes"].append(row | {"question": f"Where is the {colour} {shape}?"})
    files["words"] = [
        {"question": f"What colour is {thing}?", "answer": colour}
        for thing, colour in _WORDS[split].items()
    ]
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "tasks.yaml").write_text(_MIXTURE)


def _draw(path: Path, rng: random.Random) -> tuple[str, str, list[int]]:
    """Draw a circle and a square side by side, and describe one of them."""
    image, drawn = Image.new("RGB", (_WIDTH, _HEIGHT), "white"), []
    draw, shapes = ImageDraw.Draw(image), rng.sample(["circle", "square"], 2)
    for half, (shape, colour) in enumerate(zip(shapes, rng.sample(_COLOURS, 2), strict=True)):
        side = rng.randint(40, 100)
        left = half * _WIDTH // 2 + rng.randrange(_WIDTH // 2 - side)
        top = rng.randrange(_HEIGHT - side)
        box = [left, top, left + side, top + side]
        (draw.ellipse if shape == "circle" else draw.rectangle)(box, colour)
        drawn.append((shape, colour, box))
    image.save(path)
    return rng.choice(drawn)
