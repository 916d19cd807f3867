"""Count sandboxed runs a second: bare scripts, scored replies, and calls of the `python` tool."""

import argparse
import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from rollbook_core.sandbox import SandboxSettings, open_sandbox
from rollbook_core.sandbox.interpreter import new_interpreter
from rollbook_core.types import Task
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewardSettings

TASKS = {
    "unit_tests, 3 assertions": (
        {"test_list": [f"assert add({n}, 1) == {n + 1}" for n in range(3)]},
        "def add(a, b):\n    return a + b",
    ),
    "unit_tests, a program on 3 inputs": (
        {"input_output": {"inputs": ["1 2", "3 4", "5 6"], "outputs": ["3", "7", "11"]}},
        "print(sum(map(int, input().split())))",
    ),
}


@contextmanager
def measured(name: str, count: int) -> Iterator[None]:
    began, used = time.perf_counter(), sum(os.times()[:4])
    psutil.cpu_percent()
    yield
    rate, cpu = count / (time.perf_counter() - began), (sum(os.times()[:4]) - used) / count
    # The rest is other programs, and the kernel's own work on namespaces.
    ours, busy = rate * cpu, psutil.cpu_percent() / 100 * (os.cpu_count() or 1)
    cores = f"{ours:.1f} of {busy:.1f} busy cores"
    print(f"{name:36} {rate:7.1f} a second, {cpu * 1000:5.1f} ms of CPU each, {cores}")


async def scripts_and_calls(count: int) -> None:
    async with open_sandbox(SandboxSettings()) as sandbox:
        await sandbox.run("", timeout=60)
        with measured("a script that prints", count):
            runs = (sandbox.run("print(1)", timeout=60) for _ in range(count))
            assert all(result.stdout == "1\n" for result in await asyncio.gather(*runs))
        interpreter = new_interpreter(sandbox)
        with measured("python tool, calls of one episode", count):
            for number in range(count):
                assert (await interpreter.run(str(number), 60)).output == f"{number}\n"
            await interpreter.close()


def replies(count: int) -> None:
    with Scorer([RewardSettings(name="unit_tests")]) as scorer:
        for name, (columns, code) in TASKS.items():
            distinct = [f"{code}  # {number}" for number in range(count)]  # equal ones run once
            with measured(name, count):
                verdicts = scorer.score(Request(Task("1", "", columns=columns), distinct))
            assert all(verdict.reward == 1 for verdict in verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    count = parser.parse_args().runs
    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} beforehand")
    asyncio.run(scripts_and_calls(count))
    replies(count)


if __name__ == "__main__":
    main()
