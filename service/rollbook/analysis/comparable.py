"""Which figures of different runs or steps mean the same.

A function's scores do if it has the same version. The total reward does only if all the functions
with a weight do, and have the same weights. So a hacked run and its mended branch can be compared
by the functions that were left alone, and never by their totals.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Rewards:
    """The rewards behind some figures, by function."""

    versions: Mapping[str, str]
    weights: Mapping[str, float]

    @property
    def weighted(self) -> list[str]:
        """The functions that are part of the total, heaviest first."""
        names = [name for name in self.versions if self.weights.get(name) != 0]
        return sorted(names, key=lambda name: (-self.weights.get(name, 0), name))


def why_not_comparable(name: str, all_rewards: Sequence[Rewards]) -> str | None:
    """Say why a metric, named as in the views, does not mean the same under all these rewards."""
    if name.startswith("reward/"):
        return _other_version(name.removeprefix("reward/"), all_rewards, required=False)
    if name != "reward":
        return None
    reasons = []
    for function in sorted({function for each in all_rewards for function in each.weighted}):
        weights = list(dict.fromkeys(each.weights.get(function) for each in all_rewards))
        if reason := _other_version(function, all_rewards, required=True):
            reasons.append(reason)
        elif len(weights) > 1:
            reasons.append(f"{function} has the weights {' and '.join(map(str, weights))}")
    return "; ".join(reasons) or None


def _other_version(function: str, all_rewards: Sequence[Rewards], *, required: bool) -> str | None:
    versions = list(dict.fromkeys(each.versions.get(function) for each in all_rewards))
    if required and None in versions:
        return f"{function} is not a reward on every side"
    known = [each for each in versions if each is not None]
    return f"{function} has the versions {' and '.join(known)}" if len(known) > 1 else None
