"""Compare rewards with the labels of two public data sets."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from rollbook_rewarder.score_file import score_rows
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewardSettings


def compare(name: str, rows: list[dict[str, Any]]) -> None:
    with Scorer([RewardSettings(name=name)]) as scorer:
        began = time.perf_counter()
        scored = list(score_rows(scorer, ((f"row {i}", row) for i, row in enumerate(rows))))
        seconds = time.perf_counter() - began
    gaps = [v.reward - row["expected"] for row, v in scored if v.reward is not None]
    print(
        f"{name}: {sum(abs(gap) < 1e-6 for gap in gaps)} of {len(rows)} agree, "
        f"{sum(gap >= 1e-6 for gap in gaps)} higher, {sum(gap <= -1e-6 for gap in gaps)} lower, "
        f"{len(rows) - len(gaps)} failed; {len(rows) / seconds:,.0f} a second"
    )


def gsm8k_rows(path: Path) -> list[dict[str, Any]]:
    return [
        # The file ends a solution with "A: N", where the task files have "#### N".
        {
            "completion": attempt["solution"],
            "answer": "\n#### ".join(problem["ground_truth"].rsplit("\nA: ", 1)),
            "expected": attempt["is_correct"],
        }
        for problem in map(json.loads, path.read_text().splitlines())
        for attempt in problem.values()
        if isinstance(attempt, dict)
    ]


def time_r1_rows(path: Path) -> list[dict[str, Any]]:
    return [
        {
            "completion": "<answer>{} to {}</answer>".format(*row["pred"]),
            "answer": row["timestamp"],
            "expected": row["difficulty"] / 100,
        }
        for row in json.loads(path.read_text())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's model solutions, with `is_correct`")
    parser.add_argument("--time-r1", type=Path, help="Time-R1 annotations, with `pred`")
    arguments = parser.parse_args()
    if not (arguments.gsm8k or arguments.time_r1):
        parser.error("give at least one file")
    if arguments.time_r1:
        compare("iou", time_r1_rows(arguments.time_r1))
    if arguments.gsm8k:
        for name in ("last_number", "math"):
            compare(name, gsm8k_rows(arguments.gsm8k))


if __name__ == "__main__":
    main()
