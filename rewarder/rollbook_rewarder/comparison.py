"""Rewards before and after a rescoring."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollbook_core.records import Score, Verdict


@dataclass
class Mean:
    total: float = 0
    count: int = 0

    def add(self, value: float | None) -> None:
        if value is not None:
            self.total += value
            self.count += 1

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class Comparison:
    """One function's values, or the total reward's, before and after."""

    before: Mean = field(default_factory=Mean)
    after: Mean = field(default_factory=Mean)
    versions_before: set[str] = field(default_factory=set)
    versions_after: set[str] = field(default_factory=set)
    rose: int = 0
    fell: int = 0
    gained: int = 0  # had no value, and has one now
    lost: int = 0

    def add(self, before: float | None, after: float | None) -> None:
        self.before.add(before)
        self.after.add(after)
        if before is None or after is None:
            self.gained += after is not None
            self.lost += before is not None
        else:
            self.rose += after > before
            self.fell += after < before


@dataclass
class Report:
    trajectories: int = 0
    reused: int = 0  # scores that the store already had at this version
    reopened: int = 0  # groups that will be judged again before they are trained
    reward: Comparison = field(default_factory=Comparison)
    functions: dict[str, Comparison] = field(default_factory=lambda: defaultdict(Comparison))
    errors: Counter[str] = field(default_factory=Counter)

    def add(self, reward: float | None, counted: Sequence[Score], verdict: Verdict) -> None:
        self.trajectories += 1
        self.reward.add(reward, verdict.reward)
        before = {score.function: score.value for score in counted}
        after = {score.function: score.value for score in verdict.scores}
        for function in before | after:
            self.functions[function].add(before.get(function), after.get(function))
        for score in counted:
            self.functions[score.function].versions_before.add(score.version)
        for score in verdict.scores:
            self.functions[score.function].versions_after.add(score.version)
            if score.error:
                self.errors[f"{score.function}: {score.error}"] += 1
