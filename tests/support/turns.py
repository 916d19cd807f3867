"""For `local_workers.install`: have workers note when they would hold a GPU's memory."""

import os
from functools import wraps
from pathlib import Path

from rollbook.launch import plan

LOG = "memory.log"


def note(role, event, holder=""):
    with open(LOG, "a") as log:
        log.write(f"{os.getpid()}{holder} {role} {event}\n")


def note_memory():
    from rollbook_learner.rank import Rank
    from rollbook_sampler.engines.transformers.batch import Batch
    from rollbook_sampler.engines.transformers.policy import Policy

    def wrap(kind, name, role, event, holder=lambda self: ""):
        inner = getattr(kind, name)

        @wraps(inner)  # ranks send each other methods by name
        def noted(self, *arguments, **options):
            if event != "frees":
                note(role, event, holder(self))
            result = inner(self, *arguments, **options)
            if event == "frees":
                note(role, event, holder(self))
            return result

        setattr(kind, name, noted)

    plan._TEARDOWN_SECONDS = 0.1
    plan.card_bytes = lambda: 80 << 30
    for name, event in {"load": "takes", "train_step": "takes", "free_memory": "frees"}.items():
        wrap(Rank, name, "learner", event)
    wrap(Rank, "probe", "learner", "works")
    events = {"__init__": "takes", "restore": "takes", "offload": "frees"}
    for name, event in (events | {"load": "works", "score": "works"}).items():
        wrap(Policy, name, "sampler", event, lambda self: f"/{id(self)}")
    wrap(Batch, "step", "sampler", "works", lambda self: f"/{id(self._policy)}")


def note_memory_and_die_holding_it():
    """Once each: a sampler that the learner is waiting for, and the learner within a step."""
    from rollbook_learner.trainer import Trainer
    from rollbook_sampler.engines.transformers.policy import Policy

    note_memory()
    offload, train_step = Policy.offload, Trainer.train_step

    def die_once(role, holder=""):
        try:
            Path(f"{role}.died").touch(exist_ok=False)
        except FileExistsError:
            return
        note(role, "frees", holder)
        os._exit(9)

    def offload_or_die(self):
        if self.version:
            die_once("sampler", f"/{id(self)}")
        offload(self)

    def train_or_die(self, groups, step, ages):
        if step == 2:
            die_once("learner")
        return train_step(self, groups, step, ages)

    Policy.offload, Trainer.train_step = offload_or_die, train_or_die
