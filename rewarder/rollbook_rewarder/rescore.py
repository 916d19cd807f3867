"""Scoring a run's stored trajectories again, and saying what changed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rollbook_rewarder.comparison import Report
from rollbook_rewarder.failures import FailureWatch
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_rewarder.worker import Requests
from rollbook_storage.limit_endings import cap_held_out
from rollbook_storage.pruning import refuse_if_pruned
from rollbook_storage.rescoring import Rescoring, StoredGroup, holding, rescoring, stored_groups
from rollbook_storage.store import Run
from rollbook_storage.workers import Member


def rescore(
    run: Run,
    rewards: Sequence[RewardSettings],
    settings: RewarderSettings,
    system_prompt: str | None = None,
    *,
    dry_run: bool = False,
) -> Report:
    """Replace every reward of the run, or none. Scores computed on the way are kept for a retry."""
    refuse_if_pruned(run, "tokens", so="it cannot be scored again")
    if dry_run:
        return _score_again(run, rewards, settings, system_prompt, None)
    with holding(run) as driver:
        return rescore_as_driver(driver, rewards, settings, system_prompt)


def rescore_as_driver(
    driver: Member,
    rewards: Sequence[RewardSettings],
    settings: RewarderSettings,
    system_prompt: str | None,
) -> Report:
    with rescoring(driver) as writer:
        return _score_again(driver.run, rewards, settings, system_prompt, writer)


def _score_again(
    run: Run,
    rewards: Sequence[RewardSettings],
    settings: RewarderSettings,
    system_prompt: str | None,
    writer: Rescoring | None,
) -> Report:
    report = Report()
    with Scorer(rewards, settings) as scorer:
        failures, requests = FailureWatch(scorer), Requests(run, scorer, system_prompt)
        for (stored, request), verdicts in scorer.in_order(_requests(run, requests)):
            for place, verdict in zip(request.places, verdicts, strict=True):
                record = stored.group.records[place]
                report.add(record.reward, stored.counted(record), verdict)
                report.reused += sum(
                    (place, score.function, score.version) in request.known
                    for score in verdict.scores
                )
            if writer:
                writer.stage(stored, dict(zip(request.places, verdicts, strict=True)))
            failures.add(verdicts)
        if writer:
            failures.check()
            report.reopened = writer.apply([[reward.name, reward.weight] for reward in rewards])
            with run.change() as db:
                run.lock(db)
                cap_held_out(db, run)
    return report


def _requests(
    run: Run, requests: Requests
) -> Iterator[tuple[tuple[StoredGroup, Request], Request]]:
    for stored in stored_groups(run):
        known = {
            (place, score.function, score.version): score
            for place, record in enumerate(stored.group.records)
            for score, _ in stored.scores.get(record.id, ())
            if score.value is not None
        }
        request = replace(requests.of(stored.group, stored.scorable), known=known)
        yield (stored, request), request
