"""Hit a tiny run on real Ray with seeded faults, and check that it finishes with nothing lost.

python -m benchmarks.faults servers --faults 120    two nodes, Postgres, MinIO and two ranks
python -m benchmarks.faults embedded --faults 80
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from tests.support.chaos import Chaos
from tests.support.failing_servers import FailingServers
from tests.support.models import make_model
from tests.support.ray_nodes import RayNodes

# These end the driver or need it alive, so a burst has one at most, and last.
_LAST = ("kill_driver", "terminate_driver", "second_driver", "kill_node", "full_disk")


def bursts(chaos: Chaos, wanted: int, seed: int) -> Iterator[list[str]]:
    """Go through every kind in shuffled rounds, several at a time, until enough have hit."""
    generator = random.Random(seed)
    while True:
        others = generator.sample(rest := [k for k in chaos.kinds if k not in _LAST], len(rest))
        for number, last in enumerate(generator.sample(_LAST, len(_LAST))):
            if chaos.faults.total() >= wanted:
                return
            yield [*others[number :: len(_LAST)], *generator.sample(rest, 5), last]
            print(chaos.faults.total(), "faults", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=["servers", "embedded"])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", metavar="KIND", help="inject these, one at a time")
    parser.add_argument("--dir", type=Path, help="keep the run and its log here")
    arguments, began = parser.parse_args(), time.monotonic()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ExitStack() as stack:
        folder = arguments.dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        overrides, options = [], {}
        if arguments.store == "servers":
            options["servers"] = stack.enter_context(FailingServers(folder))
            overrides, options["nodes"] = ["learner.ranks=2"], stack.enter_context(RayNodes())
        chaos = Chaos(folder, make_model(folder / "model"), arguments.seed, *overrides, **options)
        if unknown := set(arguments.only or ()) - set(chaos.kinds):
            parser.error(f"{', '.join(unknown)}: the kinds are {', '.join(chaos.kinds)}")
        chosen = [[kind] for kind in arguments.only or ()]
        report = chaos.run(chosen or bursts(chaos, arguments.faults, arguments.seed))
    report |= {"faults": chaos.faults.total(), "by_kind": chaos.faults, "exits": chaos.exits}
    print(json.dumps(report | {"seconds": round(time.monotonic() - began)}, indent=1))


if __name__ == "__main__":
    main()
