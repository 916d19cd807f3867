"""Does a learnt predictor find the answer's box, and does pruning to it keep the answers?

    python benchmarks/glimpse.py FOLDER

It draws pictures of four labelled numbers, fits a predictor for SmolVLM-256M with `rollbook
train`, and asks the untouched model about other pictures: whole, pruned by the predictor, pruned
at random to the same number of tokens, and pruned to the true box. A second call resumes.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from rollbook_core.models.hub import model_folder
from rollbook_core.models.tokenizer import Tokenizer
from rollbook_core.models.vision.media_tags import media_tag
from rollbook_core.models.vision.preparer import Preparer
from rollbook_core.types import Sampling
from rollbook_glimpse.masks import Mask, Prompt, box_mask, select
from rollbook_glimpse.sampling.engine import GlimpsePolicy
from rollbook_glimpse.sampling.prefill import PrunedBatch, PrunedRequest
from rollbook_glimpse.settings import GlimpseModelSettings, GlimpseSettings
from rollbook_glimpse.training.objective import box_metrics
from rollbook_sampler.engines.transformers.batch import Batch
from rollbook_sampler.engines.transformers.requests import Request

MODEL, SIDE, CAP = "HuggingFaceTB/SmolVLM-256M-Instruct", 512, 0.25
LABELS, CARD = ("Room", "Price", "Code", "Ticket"), (140, 90)
QUESTIONS_IN_A_STEP = 8
COSTS = "Prefill | Decoding | Prompt's KV cache"
Row = dict[str, Any]


def draw(folder: Path, split: str, images: int) -> list[Row]:
    """Each picture has a card in each quarter, and a question about each card."""
    draws, rows, font = random.Random(split), [], ImageFont.load_default(34)
    for number in range(images):
        image, name = Image.new("RGB", (SIDE, SIDE), "white"), f"{split}-{number}.png"
        pen, half = ImageDraw.Draw(image), SIDE // 2
        for place, label in enumerate(draws.sample(LABELS, 4)):
            left = place % 2 * half + draws.randint(4, half - CARD[0] - 6)
            top = place // 2 * half + draws.randint(4, half - CARD[1] - 6)
            box, answer = [left, top, left + CARD[0], top + CARD[1]], draws.randint(1000, 9999)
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
    def __init__(self, folder: Path) -> None:
        glimpse = GlimpseSettings(load_new_modules=str(folder / "predictor"))
        self._model = GlimpseModelSettings(name=MODEL, freeze_vision_modules=True, glimpse=glimpse)
        self._blobs: list[bytes] = []
        self.tokenizer = Tokenizer(base := model_folder(self._model))
        self.policy = GlimpsePolicy(base, self._model, lambda name: self._blobs[int(name)])

    def prompts(self, image: Image.Image, questions: list[str], tiles: int) -> list[Prompt]:
        """Encode the picture too, so that later times are the decoder's alone."""
        lm, sized = self.policy.lm, {"max_pixels": tiles * SIDE**2}
        preparer = Preparer(lm.embedder.family, self._model.model_copy(update=sized), self._put)
        picture = preparer.image(image)
        encoded = (self.tokenizer.encode_prompt(media_tag(picture) + each) for each in questions)
        prompts = [lm.prompt(tokens, [picture]) for tokens in encoded]
        lm.embedder.image_features(lm.model, *prompts[0].images[0])
        return prompts

    def predicted(self, prompt: Prompt) -> Callable[..., Mask]:
        return partial(select, prompt=prompt, settings=self.policy.glimpse, cap=CAP)

    def run(self, requests: Sequence[Request]) -> tuple[float, float, float]:
        """Return the seconds of prefill and of decoding, and the MiB of the prompts' caches."""
        is_pruned = isinstance(requests[0], PrunedRequest)
        batch, began = (PrunedBatch if is_pruned else Batch)(self.policy), time.process_time()
        batch.step(list(requests))
        prefilled, pool = time.process_time(), batch._lanes[None].decoder._prompts  # type: ignore[attr-defined]
        size = sum(pool.entries(slot).nbytes for slot in range(len(pool.lengths)))
        while batch.requests:
            batch.step([])
        return prefilled - began, time.process_time() - prefilled, size / 2**20

    def _put(self, blob: bytes) -> str:
        self._blobs.append(blob)
        return str(len(self._blobs) - 1)


def accuracy(examiner: Examiner, folder: Path, rows: list[Row]) -> None:
    prompts, began = [], time.process_time()
    for name, own in groupby(rows, lambda row: row["image"]):
        prompts += examiner.prompts(Image.open(folder / name), [row["prompt"] for row in own], 1)
    print(f"Encoder: {(time.process_time() - began) / len(rows) * len(LABELS):.2f} s a picture")
    greedy = Sampling(8, 0, stop_token_ids=tuple(examiner.tokenizer.eos_token_ids))

    def report(
        name: str, requests: Sequence[Request], kept: Callable[[], list[Mask] | float]
    ) -> None:
        costs = [examiner.run(requests[n : n + 16]) for n in range(0, len(rows), 16)]
        replies = [examiner.tokenizer.decode(each.rollouts[0].reply) for each in requests]
        right = sum(row["answer"] in reply for row, reply in zip(rows, replies, strict=True))
        scores = f"{np.mean(kept()):.1%} | {right / len(rows):.1%} ({right})"
        print(f"| {name} | {scores} | {cost(np.sum(costs, 0) / len(rows))} |", flush=True)

    def pruned(name: str, masks: Sequence[Mask | Callable[..., Mask]]) -> list[Mask]:
        pairs = zip(prompts, masks, strict=True)
        requests = [PrunedRequest(prompt, [0], greedy, mask) for prompt, mask in pairs]

        def kept() -> list[Mask]:
            return [each.pruning.kept for each in requests if each.pruning]

        report(name, requests, kept)
        return kept()

    print(f"{len(rows)} held-out questions\n| Mask | Kept | Right | {COSTS} |")
    report("None", [Request(p.tokens, [0], greedy, p.pictures) for p in prompts], lambda: 1)
    masks = pruned("Predicted", list(map(examiner.predicted, prompts)))
    pruned("Random, as many", list(map(np.random.default_rng(0).permutation, masks)))
    boxes = [box_mask(row["bboxes"], each.grids) for row, each in zip(rows, prompts, strict=True)]
    pruned("The true box", boxes)
    scores = box_metrics(torch.tensor(np.stack(masks)), torch.tensor(np.stack(boxes)))
    print({name: round(value, 3) for name, value in scores.items()})


def high_resolution(examiner: Examiner, image: Image.Image, question: str) -> None:
    """Costs alone: the predictor was fit to one tile, so it is made to keep the whole cap."""
    [prompt], sampling, seeds = examiner.prompts(image, [question], 16), Sampling(32), range(8)
    choose = partial(select, prompt=prompt, settings=GlimpseSettings(reduce_threshold=0), cap=CAP)
    makers: dict[str, Callable[[], Request]] = {
        "None": lambda: Request(prompt.tokens, seeds, sampling, prompt.pictures),
        "Predicted": lambda: PrunedRequest(prompt, seeds, sampling, choose),
    }
    count = len(prompt.image_positions)
    print(f"{count} image tokens, 8 replies of 32, median of 3\n| Mask | {COSTS} |")
    runs = [[examiner.run([make()]) for make in makers.values()] for _ in range(3)]
    for name, median in zip(makers, np.median(runs, 0), strict=True):
        print(f"| {name} | {cost(median)} |")


def cost(values: Sequence[float]) -> str:
    return "{:.3f} s | {:.3f} s | {:.2f} MiB".format(*values)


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
    rows = draw(folder, "held-out", arguments.held_out_images)
    with torch.inference_mode():
        accuracy(examiner := Examiner(folder), folder, rows)
        high_resolution(examiner, Image.open(folder / rows[0]["image"]), rows[0]["prompt"])


if __name__ == "__main__":
    main()
