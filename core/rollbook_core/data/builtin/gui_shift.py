"""Pairs of drawn screens, and the action between them, as VLM-R1 conversations."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from rollbook_core.data.rows import Fields
from rollbook_core.types import Split

_ITEMS = ("Alarms", "Battery", "Camera", "Display", "Files", "Music", "Network", "Privacy", "Sound")
_WIDTH, _ROW, _ROWS = 150, 50, 5
_QUESTION = (
    "<image><image>Which action leads from the first screen to the second? Give it as JSON, like "
    '{"action_type": "click", "x": 10, "y": 20}, {"action_type": "scroll", "direction": "down"} '
    'or {"action_type": "navigate_back"}. Coordinates run from 0 to 1000.'
)


def write(folder: Path, split: Split) -> None:
    rng, lines = random.Random(split), []
    for number in range(64 if split == "train" else 16):
        names = [f"{number}-before.png", f"{number}-after.png"]
        before, after, action = _transition(rng)
        before.save(folder / names[0])
        after.save(folder / names[1])
        exchange = [{"from": "human", "value": _QUESTION}, {"from": "gpt", "value": action}]
        row = {"image": names, "conversations": exchange, "reference_completion": _reply(action)}
        lines.append(json.dumps(row) + "\n")
    (folder / "tasks.jsonl").write_text("".join(lines))


def _transition(rng: random.Random) -> tuple[Image.Image, Image.Image, Fields]:
    items, row = rng.sample(_ITEMS, _ROWS + 2), rng.randrange(_ROWS)
    menu, page = _screen("Settings", items[:_ROWS]), _screen(items[row], [])
    box = [0, _ROW * (row + 1), _WIDTH, _ROW * (row + 2)]
    scrolled = _screen("Settings", items[2:])
    choices: list[tuple[Image.Image, Image.Image, Fields]] = [
        (menu, page, {"action_type": "click", "bbox": box}),
        (page, menu, {"action_type": "navigate_back"}),
        (menu, scrolled, {"action_type": "scroll", "direction": "down"}),
        (scrolled, menu, {"action_type": "scroll", "direction": "up"}),
    ]
    return rng.choices(choices, [4, 2, 1, 1])[0]


def _reply(action: Fields) -> str:
    """What a warm start imitates."""
    if box := action.get("bbox"):
        middle = round((box[1] + box[3]) / 2 / (_ROW * (_ROWS + 1)) * 1000)
        action = {"action_type": "click", "x": 500, "y": middle}
    return f"<answer>{json.dumps(action)}</answer>"


def _screen(title: str, items: list[str]) -> Image.Image:
    screen = Image.new("RGB", (_WIDTH, _ROW * (_ROWS + 1)), "white")
    draw = ImageDraw.Draw(screen)
    draw.rectangle((0, 0, _WIDTH, _ROW), "navy")
    for row, text in enumerate([title, *items]):
        draw.text((10, _ROW * row + 12), text, "black" if row else "white", font_size=22)
        draw.line((0, _ROW * (row + 1), _WIDTH, _ROW * (row + 1)), "grey")
    return screen
