"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, 1998; CC BY 4.0)."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_digits

from rollbook_core.types import Split, derive_seed

_HELD_OUT = 200
_QUESTION = "Which digit is this?"


def write(folder: Path, split: Split) -> None:
    digits, lines = load_digits(), []
    order = sorted(range(len(digits.target)), key=derive_seed)
    for number in order[:_HELD_OUT] if split == "eval" else order[_HELD_OUT:]:
        ink = Image.fromarray((255 - digits.images[number] * 255 / 16).astype(np.uint8))
        ImageOps.expand(ink, 2, "white").save(folder / f"{number}.png")
        row = {"prompt": _QUESTION, "image": f"{number}.png", "answer": str(digits.target[number])}
        lines.append(json.dumps(row) + "\n")
    (folder / "tasks.jsonl").write_text("".join(lines))
