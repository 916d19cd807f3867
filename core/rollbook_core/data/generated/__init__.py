"""Tasks that are made as a config asks for them, with held-out ones apart from the others.

`gym_tasks` has those of a reasoning-gym generator, which `gym_writer` draws in a process of its
own. `seeds` has tasks that are only a seed, for an environment that makes up its own episodes.
"""

from collections.abc import Iterator

from rollbook_core.data.generated.gym_tasks import gym_tasks
from rollbook_core.data.generated.seeds import seed_tasks
from rollbook_core.data.sources import REASONING_GYM
from rollbook_core.errors import DataError
from rollbook_core.named import parse_named
from rollbook_core.types import Split, Task

DEFAULT_SIZES: dict[Split, int] = {"train": 2000, "eval": 200}
_MAX_SIZE = 10**7


def generated_tasks(source: str, split: Split) -> Iterator[Task]:
    try:
        _, name, options = parse_named(source)
        size, seed = options.pop("size", DEFAULT_SIZES[split]), options.pop("seed", 0)
        if type(size) is not int or not 1 <= size <= _MAX_SIZE:
            raise ValueError(f"size must be a whole number from 1 to {_MAX_SIZE:,}")
        if type(seed) is not int:
            raise ValueError("seed must be a whole number")
        if source.startswith(REASONING_GYM):
            yield from gym_tasks(name, options, split, size, seed)
        else:
            yield from seed_tasks(options, split, size, seed)
    except ValueError as error:
        ending = "" if str(error).endswith((".", "?")) else "."
        raise DataError(f"data.{split}: {source}: {error}{ending}") from None
