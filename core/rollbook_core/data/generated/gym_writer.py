"""The program that draws a reasoning-gym generator's tasks for `gym_tasks`.

Seeds that lie apart do not keep the splits apart, since a small generator asks the same question
under many seeds. So a question's text decides its split: one in five can only be held out, and the
others can only be trained on, whatever the seeds, sizes and options of the two sources.
"""

import dataclasses
import json
import random
import signal
import sys
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
from reasoning_gym.factory import DATASETS, create_dataset

from rollbook_core.data.generated.gym_tasks import SECONDS_FOR_A_TASK
from rollbook_core.errors import did_you_mean
from rollbook_core.types import derive_seed

Entry = dict[str, Any]

_HELD_OUT_ONE_IN = 5
_BATCH = 250  # some generators make all of their items at once
_PATIENCE = 1000  # draws in a row with nothing new, after which a generator counts as exhausted
_REFUSED = {
    "composite": "list the generators instead, each as a source of its own",
    "propositional_logic": "any consequence counts as right, so copying a premise always wins",
}


def draw(
    name: str, options: Mapping[str, object], is_held_out: bool, size: int, first_seed: int
) -> Iterator[Entry]:
    """Yield up to `size` entries with different questions, as JSON gives them back."""
    _check(name, options)
    seen: set[int] = set()
    misses, problem = 0, ""
    for drawn in _entries(name, options, first_seed):
        misses += 1
        if isinstance(drawn, str):
            problem = f" It failed with {drawn}"
        else:
            key = derive_seed(*drawn["question"].split())
            if key not in seen and (key % _HELD_OUT_ONE_IN == 0) == is_held_out:
                seen.add(key)
                misses = 0
                yield drawn
        if len(seen) == size or misses == _PATIENCE:
            break
    if not seen:
        raise ValueError(f"with these options it has no question for this split.{problem}")


def _check(name: str, options: Mapping[str, object]) -> None:
    usable = sorted(DATASETS.keys() - _REFUSED.keys())
    if name in _REFUSED:
        raise ValueError(f"{name} cannot be used: {_REFUSED[name]}")
    if name not in usable:
        hint = did_you_mean(name, usable) or f" There are {', '.join(usable)}."
        raise ValueError(f"there is no generator {name}.{hint}")
    known = [field.name for field in dataclasses.fields(DATASETS[name][1])]
    if unknown := [key for key in options if key not in known]:
        hint = did_you_mean(unknown[0], known) or f" Its options are {', '.join(known)}."
        raise ValueError(f"{name} has no option {unknown[0]}.{hint}")


def _entries(name: str, options: Mapping[str, object], first_seed: int) -> Iterator[Entry | str]:
    """Yield an entry for each seed from the first on, or why that seed gave none."""
    for seed in count(first_seed, _BATCH):  # item i has the seed `seed + i`
        _before_drawing(seed)
        try:
            dataset = create_dataset(name, seed=seed, size=_BATCH, **options)
        except Exception as error:  # it checks its options with assertions, or not at all
            raise ValueError(f"{name} refuses these options: {_described(error)}") from error
        for index in range(_BATCH):
            _before_drawing(seed + index)
            try:
                entry: Entry = json.loads(json.dumps(dataset[index], allow_nan=False))
            except Exception as error:  # noqa: BLE001 - several give up on an unlucky seed
                yield _described(error)
                continue
            yield _flaw_of(name, entry) or entry


def _flaw_of(name: str, entry: Entry) -> str | None:
    """Two generators sometimes fail to find the answer, and give something else in its place."""
    if name == "codeio" and not entry["metadata"]["input_data"]:
        return "a program that did not run"
    if name == "intermediate_integration" and "Integral(" in entry["answer"]:
        return "an integral that was not solved"
    return None


def _before_drawing(seed: int) -> None:
    """A few generators draw from the global state, whatever seed they were given."""
    random.seed(seed)
    np.random.seed(seed)
    if __name__ == "__main__":
        signal.alarm(SECONDS_FOR_A_TASK)  # with no handler, this also ends code that is stuck in C


def _described(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


if __name__ == "__main__":
    try:
        with open(sys.argv[1], "w", encoding="utf-8") as file:
            file.writelines(f"{json.dumps(each)}\n" for each in draw(**json.loads(sys.argv[2])))
    except ValueError as refusal:
        sys.exit(f"\n{refusal}")
