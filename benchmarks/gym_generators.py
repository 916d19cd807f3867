"""Tries every reasoning-gym generator as a task source and a reward.

    python -m benchmarks.gym_generators [--tasks 20]

Each generator's tasks are drawn under its default options and passed through JSON, as the store
keeps them. The reference must then be accepted by the scorer itself, without the reward's shortcut
for an answer that equals it. Junk, and the question itself, must not be.
"""

import argparse
import json
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from reasoning_gym.factory import DATASETS

from rollbook_core.data.generated.gym_writer import draw
from rollbook_core.data.generated.seeds import first_seed
from rollbook_rewarder.isolated.child.gym_check import Handler
from rollbook_rewarder.isolated.gym_reward import spellings

JUNK = ("junk words", "nan", "inf", "[]", "{}", "-", "entry['answer']")


def reference_of(entry: dict[str, Any]) -> str | None:
    """A task with many solutions has an example among its metadata, or nothing."""
    metadata = entry["metadata"]
    if "possible_answer" in metadata:
        return json.dumps(metadata["possible_answer"])
    return entry["answer"] or metadata.get("example_correct_answer")


def try_generator(check: Handler, name: str, size: int) -> Counter[str]:
    def is_accepted(entry: dict[str, Any], answer: str) -> bool:
        return check([(name, {}, entry, spellings(f"<answer>{answer}</answer>"))]) == [[1.0]]

    counts: Counter[str] = Counter()
    for entry in draw(name, {}, False, size, first_seed("train", 0)):
        reference = reference_of(entry)
        wrong = [each for each in (*JUNK, entry["question"]) if each != reference]
        counts["tasks"] += 1
        counts["wrong answers"] += len(wrong)
        counts["wrong answers accepted"] += sum(is_accepted(entry, each) for each in wrong)
        if reference:
            counts["references"] += 1
            counts["references refused"] += not is_accepted(entry, reference)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=20, help="of each generator")
    size, check, totals = parser.parse_args().tasks, Handler(), Counter[str]()
    for name in sorted(DATASETS):
        try:
            with redirect_stdout(StringIO()):
                counts = try_generator(check, name, size)
        except ValueError as refusal:
            print(refusal)
            continue
        if counts["references refused"] or counts["wrong answers accepted"]:
            print(name, dict(counts))
        elif not counts["references"]:
            print(f"{name} has no references")
        totals.update(counts, generators=1)
    print(dict(totals))


if __name__ == "__main__":
    main()
