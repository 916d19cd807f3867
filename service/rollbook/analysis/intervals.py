"""A mean with its uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Interval:
    """Student's 95% interval. A single sample has no bounds."""

    mean: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        bounds = "" if self.low is None else f" ({self.low:+.3g} to {self.high:+.3g})"
        return f"{self.mean:+.3g}{bounds}"


def interval_of(samples: Sequence[float]) -> Interval:
    from scipy.special import stdtrit

    mean, count = float(np.mean(samples)), len(samples)
    if count < 2:
        return Interval(mean, None, None)
    margin = float(stdtrit(count - 1, 0.975) * np.std(samples, ddof=1) / np.sqrt(count))
    return Interval(mean, mean - margin, mean + margin)
