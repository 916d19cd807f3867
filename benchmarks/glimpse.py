"""Does a learnt predictor find the answer's box, and does pruning to it keep the answers?

    python benchmarks/glimpse.py FOLDER

It draws pictures of four labelled numbers, fits a predictor for SmolVLM-256M with `rollbook
train`, and asks the untouched model about other pictures: whole, pruned by the predictor, pruned
at random to the same number of tokens, and pruned to the true box. A second call resumes.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from rollbook_core.glimpse.boxes import box_mask
from rollbook_core.glimpse.selection import Prompt, select
from rollbook_core.glimpse.settings import GlimpseSettings
from rollbook_core.hub import model_folder
from rollbook_core.records import Sampling
from rollbook_core.settings import ModelSettings
from rollbook_core.tokenizer import Tokenizer
from rollbook_core.vision.preparer import Preparer
from rollbook_core.vision.spots import spot
from rollbook_learner.glimpse.losses import box_metrics
from rollbook_sampler.engines.glimpse import GlimpseEngine
from rollbook_sampler.engines.glimpse.prefill import PrunedRequest

MODEL, SIDE, CAP = "HuggingFaceTB/SmolVLM-256M-Instruct", 512, 0.25
LABELS, CARD = ("Room", "Price", "Code", "Ticket"), (140, 90)
QUESTIONS_IN_A_STEP = 8
Row = dict[str, Any]


def draw(folder: Path, split: str, images: int) -> list[Row]:
    """Each picture has a card in each quarter, and a question about each card."""
    chance, rows, font = random.Random(split), [], ImageFont.load_default(34)
    for number in range(images):
        image, name = Image.new("RGB", (SIDE, SIDE), "white"), f"{split}-{number}.png"
        pen, half = ImageDraw.Draw(image), SIDE // 2
        for place, label in enumerate(chance.sample(LABELS, 4)):
            left = place % 2 * half + chance.randint(4, half - CARD[0] - 6)
            top = place // 2 * half + chance.randint(4, half - CARD[1] - 6)
            box, answer = [left, top, left + CARD[0], top + CARD[1]], chance.randint(1000, 9999)
            pen.rectangle(box, outline="black", width=2)
            centre = left + CARD[0] / 2, top + CARD[1] / 2
            pen.text(centre, f"{label}\n{answer}", "black", font, "mm", align="center")
            question = f"What is the {label.lower()} number? Answer with the number only."
            row = {"prompt": question, "answer": str(answer), "image": name}
            rows.append(row | {"bboxes": [[edge / SIDE for edge in box]]})
        image.save(folder / name)
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def fit(folder: Path, questions: int, epochs: int) -> None:
    steps, rollbook = questions * epochs // QUESTIONS_IN_A_STEP, [sys.executable, "-m", "rollbook"]
    options = {
        "run.dir": folder / "run",
        "model.name": MODEL,
        "model.max_pixels": SIDE**2,
        "data.train": folder / "train.jsonl",
        "data.epochs": epochs,
        "data.shuffle": "false",  # a picture's four questions then share its tokens
        "learner.max_steps": steps,
        "learner.warmup_steps": steps // 10,
        "learner.learning_rate": 3e-4,
        "learner.save_steps": 40,
    }
    overrides = [f"{key}={value}" for key, value in options.items()]
    subprocess.run([*rollbook, "train", "glimpse_predictor", *overrides], check=True)
    export = ["export", "--dir", str(folder / "run"), str(folder / "predictor")]
    subprocess.run([*rollbook, *export], check=True)


class Examiner:
    def __init__(self, folder: Path, rows: list[Row]) -> None:
        self.glimpse = GlimpseSettings(load_new_modules=str(folder / "predictor"))
        model = ModelSettings(
            name=MODEL, max_pixels=SIDE**2, freeze_vision_modules=True, glimpse=self.glimpse
        )
        self._blobs: list[bytes] = []
        self._tokenizer = tokenizer = Tokenizer(model_folder(model))
        self._sampling = Sampling(8, 0, stop_token_ids=tuple(tokenizer.eos_token_ids))
        self.engine = GlimpseEngine(model_folder(model), model, 0, lambda n: self._blobs[int(n)])
        self.network = network = self.engine.network
        preparer = Preparer(network.sight.family, model, self._put)
        self.rows, self.prompts = rows, list[Prompt]()
        names = dict.fromkeys(row["image"] for row in rows)
        pictures = {name: preparer.image(Image.open(folder / name)) for name in names}
        for row in rows:
            picture = pictures[row["image"]]
            tokens = tokenizer.encode_prompt(spot(picture) + row["prompt"])
            self.prompts.append(network.prompt(tokens, [picture]))
        began = time.process_time()
        for prompt in self.prompts:
            network.sight.view(network.model, *prompt.images[0])
        print(f"Encoder: {(time.process_time() - began) / len(names):.2f} s a picture")

    async def ask(self, name: str, mask_for: Callable[[int], Any]) -> list[Any]:
        """Print a line of the table, and return the masks."""
        right, masks, entries, began = [], [], [], time.process_time()
        for start in range(0, len(self.rows), 16):
            numbers = range(start, min(start + 16, len(self.rows)))
            requests = [
                PrunedRequest(self.prompts[n], [0], self._sampling, mask_for(n)) for n in numbers
            ]
            made = await asyncio.gather(*map(self.engine.complete, requests))
            for number, request, [generation] in zip(numbers, requests, made, strict=True):
                reply = self._tokenizer.decode(generation.row.tokens[len(request.prompt) :])
                right.append(self.rows[number]["answer"] in reply)
                masks.append(request.pruning and request.pruning.kept)
                entries.append(len(request.survivors))
        config, seconds = self.network.config, (time.process_time() - began) / len(right)
        entry = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
        print(
            f"| {name} | {np.mean(masks):.1%} | {np.mean(right):.1%} ({sum(right)}) "
            f"| {np.mean(entries) * entry / 2**20:.2f} MiB | {seconds:.3f} s |",
            flush=True,
        )
        return masks

    def _put(self, blob: bytes) -> str:
        self._blobs.append(blob)
        return str(len(self._blobs) - 1)


async def examine(folder: Path, rows: list[Row]) -> None:
    examiner, chance = Examiner(folder, rows), np.random.default_rng(0)
    prompts, ask = examiner.prompts, examiner.ask
    boxes = [box_mask(row["bboxes"], each.grids) for row, each in zip(rows, prompts, strict=True)]
    print("| Mask | Kept | Right | Prompt's KV cache | Decoder time |\n|---|---|---|---|---|")
    await ask("None", lambda n: np.ones_like(boxes[n]))
    choose = partial(select, settings=examiner.glimpse, cap=CAP)
    masks = await ask("Predicted", lambda n: partial(choose, prompt=prompts[n]))
    await ask("Random, as many", lambda n: chance.permutation(masks[n]))
    await ask("The true box", boxes.__getitem__)
    scores = box_metrics(torch.tensor(np.stack(masks)), torch.tensor(np.stack(boxes)))
    print(f"{len(rows)} held-out questions:", {k: round(v, 3) for k, v in scores.items()})
    await examiner.engine.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train-images", type=int, default=160)
    parser.add_argument("--held-out-images", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    (folder := arguments.folder.absolute()).mkdir(parents=True, exist_ok=True)
    if not (folder / "predictor").exists():
        fit(folder, len(draw(folder, "train", arguments.train_images)), arguments.epochs)
    asyncio.run(examine(folder, draw(folder, "held-out", arguments.held_out_images)))


if __name__ == "__main__":
    main()
