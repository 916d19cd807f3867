"""`rollbook rescore`: scoring a run's stored trajectories again, and saying what changed."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from rollbook_core.types import Score, Verdict
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_rewarder.worker import FailureMonitor, request_for
from rollbook_storage.queues.evals import cap_held_out
from rollbook_storage.runs.pass_rules import choose_rules, record_rules
from rollbook_storage.runs.rescoring import (
    Rescoring,
    StoredGroup,
    as_driver,
    rescoring,
    stored_groups,
)
from rollbook_storage.runs.retention import refuse_if_pruned
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run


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
        if before is None:
            if after is not None:
                self.gained += 1
        elif after is None:
            self.lost += 1
        elif after > before:
            self.rose += 1
        elif after < before:
            self.fell += 1


@dataclass
class Report:
    trajectories: int = 0
    reused: int = 0  # scores that the store already had at this version
    reopened: int = 0  # groups that will get new advantages before they are trained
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


def rescore(
    run: Run,
    rewards: Sequence[RewardSettings],
    settings: RewarderSettings,
    system_prompt: str | None = None,
    *,
    dry_run: bool = False,
) -> Report:
    """Replace every reward of the run, or none. Scores computed on the way are kept for a retry."""
    refuse_if_pruned(run, "tokens", consequence="it cannot be scored again")
    if dry_run:
        return _score_again(run, rewards, settings, system_prompt, None)
    with as_driver(run) as driver:
        return rescore_as_driver(driver, rewards, settings, system_prompt)


def rescore_as_driver(
    driver: WorkerSession,
    rewards: Sequence[RewardSettings],
    settings: RewarderSettings,
    system_prompt: str | None,
) -> Report:
    with rescoring(driver) as writer:
        return _score_again(driver.run, rewards, settings, system_prompt, writer)


def record_pass_rules(
    run: Run, rewards: Sequence[RewardSettings], settings: RewarderSettings
) -> None:
    entries = [reward.model_dump(include={"name", "label", "weight"}) for reward in rewards]
    record_rules(run, choose_rules(entries, settings.thresholds_by_label(rewards)))


def _score_again(
    run: Run,
    rewards: Sequence[RewardSettings],
    settings: RewarderSettings,
    system_prompt: str | None,
    writer: Rescoring | None,
) -> Report:
    report = Report()
    with Scorer(rewards, settings) as scorer:
        failures = FailureMonitor(scorer)
        requests = _requests(run, scorer, system_prompt)
        for (stored, request), verdicts in scorer.score_stream(requests):
            for index, verdict in zip(request.indices, verdicts, strict=True):
                record = stored.group.records[index]
                report.add(record.reward, stored.counted(record), verdict)
                for score in verdict.scores:
                    if (index, score.function, score.version) in request.stored_scores:
                        report.reused += 1
            if writer:
                writer.stage(stored, dict(zip(request.indices, verdicts, strict=True)))
            failures.add(verdicts)
        if writer:
            failures.check()
            report.reopened = writer.apply([[reward.name, reward.weight] for reward in rewards])
            with run.change() as db:
                run.lock(db)
                cap_held_out(db, run)
            record_pass_rules(run, rewards, settings)
    return report


def _requests(
    run: Run, scorer: Scorer, system_prompt: str | None
) -> Iterator[tuple[tuple[StoredGroup, Request], Request]]:
    for stored in stored_groups(run):
        stored_scores = {
            (index, score.function, score.version): score
            for index, record in enumerate(stored.group.records)
            for score, _ in stored.scores.get(record.id, ())
            if score.value is not None
        }
        request = request_for(run, scorer, stored.group, stored.scorable, system_prompt)
        request = replace(request, stored_scores=stored_scores)
        yield (stored, request), request
