"""Scoring a run's stored trajectories again, and saying what changed."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from rollbook_rewarder.comparison import Report
from rollbook_rewarder.failures import FailureWatch
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_rewarder.worker import request_for
from rollbook_storage.rescoring import Rescoring, StoredGroup, rescoring, stored_groups
from rollbook_storage.store import Run


def rescore(
    run: Run,
    rewards: Sequence[RewardSettings],
    settings: RewarderSettings,
    *,
    dry_run: bool = False,
) -> Report:
    """Replace every reward of the run, or none. Scores computed on the way are kept for a retry."""
    report = Report()
    writer: Rescoring | None
    with (
        nullcontext() if dry_run else rescoring(run) as writer,
        Scorer(rewards, settings) as scorer,
    ):
        failures = FailureWatch(scorer)
        for (stored, request), verdicts in scorer.in_order(_requests(run, scorer)):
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
    return report


def _requests(run: Run, scorer: Scorer) -> Iterator[tuple[tuple[StoredGroup, Request], Request]]:
    for stored in stored_groups(run):
        known = {
            (place, score.function, score.version): score
            for place, record in enumerate(stored.group.records)
            for score, _ in stored.scores.get(record.id, ())
            if score.value is not None
        }
        request = replace(request_for(stored.group, stored.scorable, scorer), known=known)
        yield (stored, request), request
