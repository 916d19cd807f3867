"""Measure what a learner rank holds for weights and optimizer, against `rollbook plan`.

python -m benchmarks.learner_memory [--model NAME] [--ranks 1 2]
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import re
import socket
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch

from rollbook.config import Config, load_config
from rollbook.preflight.layout import estimate
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.parallel.mesh import init_distributed
from rollbook_learner.parallel.settings import Rendezvous
from rollbook_learner.policy import Policy
from rollbook_learner.trainer import Trainer
from tests.support.records import group, trajectory


def resident() -> int:
    """The process's own memory, without the files that it has mapped."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure(config: Config, rendezvous: Rendezvous, results: SimpleQueue) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    ranks = init_distributed(rendezvous, config.learner) if config.learner.is_distributed else None
    before = resident()
    policy = Policy(config.model, config.learner, 0, ranks=ranks)
    loaded = resident() - before
    trainer = Trainer(policy, ObjectiveSettings(loss="CrossEntropy"), config.learner)
    rows = [trajectory(range(10 * n, 10 * n + 8), range(100, 108)) for n in (1, 2)]
    trainer.train_step([group([1.0], [row], number=n) for n, row in enumerate(rows)], 0, {0: 1})
    policy.engine.clear_gradients()
    results.put((loaded, resident() - before))
    policy.ranks.all_gather_object(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print("ranks  MiB after loading  after a step  planned  of the first")
    first = None
    for count in arguments.ranks:
        words = [f"model.name={arguments.model}", "model.use_peft=false", f"learner.ranks={count}"]
        config, results = load_config("quickstart", words), context.SimpleQueue()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = listener.getsockname()
            ranks = []
            for rank in range(count):
                rendezvous = Rendezvous(*address, rank, listener if rank == 0 else None)
                ranks.append(context.Process(target=measure, args=(config, rendezvous, results)))
                ranks[-1].start()
            loaded, held = map(max, zip(*(results.get() for _ in ranks), strict=True))
        for rank in ranks:
            rank.join()
        memory, first = estimate(config, on_gpu=False).memory, first or held
        planned, share = memory["weights"] + memory["optimizer"], held / first
        print(f"{count:5}  {loaded >> 20:17}  {held >> 20:12}  {planned >> 20:7}  {share:12.1%}")


if __name__ == "__main__":
    main()
