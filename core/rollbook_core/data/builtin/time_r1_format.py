"""A warm start for `time_r1` that teaches the form of a reply, and not what is right.

It has one video, with every span and every letter as a reply, so three replies in four are wrong.
"""

import json
from pathlib import Path

from rollbook_core.data.builtin.time_r1 import COLOURS, SPANS, choice_row, draw, film, grounding_row
from rollbook_core.types import Split


def write(folder: Path, split: Split) -> None:
    colours = COLOURS[split]
    frame = draw(colours[0], "square", (80, 60, 40))
    video = film(folder / "0.mp4", frame, SPANS[1], cropped=False)
    rows = [grounding_row(video, colours[0], "square", span) for span in SPANS]
    rows += [choice_row(video, colours, colour) for colour in colours]
    (folder / "tasks.json").write_text(json.dumps(rows, indent=1))
