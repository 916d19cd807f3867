"""Where one Postgres saturates under 256 samplers.

    python -m benchmarks.store_samplers [--url URL] [--samplers N] [--offered RATE ...]

Each sampler is the real worker, with its own connections and heartbeat, and sleeps in place of
generating. The sleeps shorten from phase to phase, so that the samplers offer more trajectories a
second. One rewarder and one learner follow, and take no time of their own. Without a URL it starts
Postgres on loopback, with default settings but for `max_connections`.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg

from benchmarks.store_meter import Reading
from benchmarks.store_workers import GROUP, Load, drive
from rollbook.output.terminal import table
from tests.support import servers

_SAMPLERS_PER_PROCESS = 16
_CLAIM, _SUBMIT = "SamplingQueue.claim", "SamplingQueue.submit"


def start_postgres(stack: ExitStack, connections: int) -> str:
    new_database = stack.enter_context(servers.postgres())
    with psycopg.connect(url := new_database(), autocommit=True) as db:
        db.execute(f"ALTER SYSTEM SET max_connections = {connections:d}")
    new_database.server.stop()
    new_database.server.start()
    return str(url)


def columns(offered: float, reading: Reading) -> dict[str, str]:
    def rate(stage: str) -> str:
        return f"{len(reading.calls.get(stage, [])) / reading.seconds:.1f}"

    return {
        "offered/s": f"{offered:,.0f}",
        "stored/s": f"{reading.stored / reading.seconds:,.0f}",
        "steps": str(len(reading.calls.get("TrainingQueue.commit", []))),
        "claims/s": rate(_CLAIM),
        "claim ms": f"{reading.milliseconds(_CLAIM, 50):,.0f}",
        "p95": f"{reading.milliseconds(_CLAIM, 95):,.0f}",
        "submit ms": f"{reading.milliseconds(_SUBMIT, 50):,.0f}",
        "most wait for": ", ".join(f"{what} {n:.1f}" for what, n in [*reading.waits.items()][:2]),
        "connections": str(reading.connections),
        "workers' cores": f"{reading.worker_cpu / reading.seconds:.2f}",
        "Postgres's": f"{reading.server_cpu / reading.seconds:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="an empty database (default: a Postgres started here)")
    parser.add_argument("--samplers", type=int, default=256)
    parser.add_argument("--rollouts", type=int, default=64, help="in flight in each sampler")
    parser.add_argument("--offered", type=float, nargs="+", default=[0, 125, 250, 500, 750, 1500])
    parser.add_argument("--seconds", type=float, default=18, help="of each phase's measurement")
    parser.add_argument("--stages", action="store_true", help="also print where the time goes")
    arguments = parser.parse_args()
    samplers, rollouts = arguments.samplers, arguments.rollouts
    load = Load(
        samplers,
        -(-samplers // _SAMPLERS_PER_PROCESS),
        rollouts,
        groups_per_step=samplers * rollouts // GROUP // 2,  # so that there are batch slots for all
        offered=tuple(arguments.offered),
        seconds=arguments.seconds,
    )
    with ExitStack() as stack:
        url = arguments.url or start_postgres(stack, 4 * samplers + 50)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        phases = list(zip(load.offered, drive(url, "samplers", folder, load), strict=True))
    for offered, reading in phases if arguments.stages else []:
        print(f"Offered {offered:,.0f} a second\n{reading.stages()}\n")
    lines = [columns(*phase) for phase in phases]
    print(f"{samplers} samplers of {rollouts} rollouts, {load.groups_per_step} groups a step")
    print(table(list(lines[0]), [list(line.values()) for line in lines]))
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
