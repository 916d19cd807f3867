"""TRL's `log_metric` and `log_extra`, for one call of a function.

What is logged is stored with each score of the call's group, so it follows that score through a
rollback or a rescoring. A step's metrics take the mean of each name whose values are numbers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from rollbook_core.redaction import hide
from rollbook_rewarder.isolated.protocol import LoggedResult, Result

_MAX_TEXT_LENGTH = 10_000


class CallLog:
    def __init__(self, group_size: int) -> None:
        self._group_size = group_size
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._columns: defaultdict[str, list[object]] = defaultdict(list)

    def metric(self, name: str, value: float) -> None:
        if math.isfinite(number := float(value)):  # one NaN would spoil the step's mean
            self._metrics[str(name)].append(number)

    def extra(self, column: str, values: Iterable[object]) -> None:
        self._columns[str(column)] += map(_plain, values)

    def added_to(self, results: list[Result]) -> list[Result]:
        """A failed score keeps its error, and nothing else."""
        if not self._metrics and not self._columns:
            return results
        size = self._group_size
        for name, values in self._columns.items():
            if len(values) != size:
                problem = f"gave log_extra {len(values)} values of {name!r} for {size} completions"
                return [each if isinstance(each, str) else problem for each in results]
        means: dict[str, object] = {name: fmean(each) for name, each in self._metrics.items()}
        rows = [means | {n: each[i] for n, each in self._columns.items()} for i in range(size)]
        return [
            result if isinstance(result, str | LoggedResult) else LoggedResult(result, row)
            for result, row in zip(results, rows, strict=True)
        ]


def _plain(value: Any) -> object:
    """Return JSON's types, with no key in any text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or type(value) in (bool, int):
        return value
    return hide(str(value))[:_MAX_TEXT_LENGTH].replace("\0", "\ufffd")
