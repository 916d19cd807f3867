"""What `rollbook.train` and `rollbook.evaluate` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    run: str
    finished: bool  # False if it was stopped by a signal
    step: int
    reward: float | None  # the mean held-out reward at that step, if it was evaluated
