"""Seeds that no two splits share, and the tasks of `builtin:seeds`, which are nothing else."""

from collections.abc import Iterator, Mapping

from rollbook_core.data.sources import SEEDS
from rollbook_core.types import Split, Task, derive_seed

# Each split has a range of its own, and both fit the signed 32 bits that some packages insist on.
_RANGE = 2**30


def first_seed(split: Split, seed: int) -> int:
    """Return where a split's run of seeds begins. It may go on for half of the range.

    It is hashed, or else the runs of `seed` and `seed + 1` would differ in one task.
    """
    return (_RANGE if split == "eval" else 0) + derive_seed("tasks", seed) % (_RANGE // 2)


def seed_tasks(options: Mapping[str, object], split: Split, size: int, seed: int) -> Iterator[Task]:
    if unknown := options.keys() - {"prompt"}:
        raise ValueError(f"{min(unknown)} is unknown. Its options are size, seed and prompt")
    if not isinstance(prompt := options.get("prompt", ""), str):
        raise ValueError("prompt must be text in quotes")
    first = first_seed(split, seed)
    for number in range(1, size + 1):
        columns = {"seed": first + number - 1}
        yield Task(str(number), prompt, None, columns, f"{SEEDS}, task {number}")
