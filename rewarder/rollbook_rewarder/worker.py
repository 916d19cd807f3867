"""The rewarder: leases sampled groups from the store and writes their scores back.

It stops the run if a reward's code changes under it, or if rewards keep failing, since the run
would then learn nothing.
"""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from statistics import fmean

from rollbook_core.errors import RunError
from rollbook_core.types import ENDING, Trajectory, Verdict, derive_seed
from rollbook_rewarder.episodes import with_answer_schema
from rollbook_rewarder.isolated.protocol import FILES_CHANGED
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_storage.queues.groups import Group
from rollbook_storage.queues.leases import Lease
from rollbook_storage.queues.scoring import ScoringQueue
from rollbook_storage.runs.workers import Role, WorkerSession
from rollbook_storage.store import Run

# How long a finished group waits for slower ones, to share their transaction.
_GATHER_SECONDS = 0.2
# Fewer than these are too few to tell a broken reward from a bad task.
_MIN_GROUPS = 4
_MIN_TRAJECTORIES = 16
_NOTHING_APPLIED = "every reward with a weight said that it does not apply (returned None)"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Job:
    """A leased group that is being scored."""

    lease: Lease
    trajectory_ids: list[int]
    size: int  # with those that need no verdict
    verdicts: Future[list[Verdict]]
    is_held_out_episode: bool  # which the store caps across its evaluation


class Rewarder:
    def __init__(
        self,
        run: Run,
        rewards: Sequence[RewardSettings],
        settings: RewarderSettings,
        system_prompt: str | None = None,
        next_role: Role = "learner",
    ) -> None:
        self._run, self._next_role = run, next_role
        self._system_prompt = system_prompt
        self._scorer = Scorer(rewards, settings)
        self._failures = FailureMonitor(self._scorer)

    def run(self) -> None:
        """Score until the run stops. Groups still in flight then go back to the queue."""
        with WorkerSession(self._run, "rewarder") as session, self._scorer:
            self._refuse_other_versions()
            queue = ScoringQueue(session, self._next_role)
            jobs: list[_Job] = []
            while not session.should_stop():
                if room := self._scorer.settings.max_groups - len(jobs):
                    jobs += [self._begin(*leased) for leased in queue.claim(room).items()]
                if not jobs:
                    session.wait("trajectories to score")
                    continue
                done, _ = wait([job.verdicts for job in jobs], _GATHER_SECONDS)
                session.set_waiting_for(None if done else "slow rewards")
                if done:
                    self._store(queue, [job for job in jobs if job.verdicts in done])
                    jobs = [job for job in jobs if job.verdicts not in done]

    def _refuse_other_versions(self) -> None:
        recorded = (self._run.row().identity or {}).get("reward_versions") or {}
        for label, version in self._scorer.versions.items():
            if recorded.get(label, version) != version:
                raise RunError(f"The reward {label} was edited: {FILES_CHANGED}")

    def _begin(self, lease: Lease, group: Group) -> _Job:
        indices = [index for index, record in enumerate(group.records) if record.awaits_score]
        size = len(indices)
        if not self._scorer.rewards:  # then only an episode that broke has a score: a failed one
            indices = [i for i in indices if group.records[i].trajectory.ending == "failed_error"]
        request = request_for(self._run, self._scorer, group, indices, self._system_prompt)
        return _Job(
            lease,
            trajectory_ids=[group.records[index].id for index in indices],
            size=size,
            verdicts=self._scorer.submit(request),
            is_held_out_episode=group.is_held_out and bool(request.episodes),
        )

    def _store(self, queue: ScoringQueue, jobs: list[_Job]) -> None:
        by_lease = {
            job.lease: dict(zip(job.trajectory_ids, job.verdicts.result(), strict=True))
            for job in jobs
        }
        queue.submit(by_lease, caps=any(job.is_held_out_episode for job in jobs))
        # After the write, so that the errors are on record when the run stops.
        for job in jobs:
            verdicts = job.verdicts.result()
            for verdict in verdicts:
                for score in verdict.scores:
                    if score.error == FILES_CHANGED:
                        raise RunError(f"The reward {score.function} was edited: {FILES_CHANGED}")
            self._failures.add(verdicts, job.size)


def request_for(
    run: Run, scorer: Scorer, group: Group, to_score: list[int], system_prompt: str | None
) -> Request:
    """Return the request that scores these members of a run's stored group."""
    members = [record.trajectory for record in group.records]
    return Request(
        with_answer_schema(group.task, members[0]),
        [each.completion for each in members],
        to_score,
        token_ids=[_sampled_ids(each) for each in members] if scorer.reads_token_ids else None,
        seed=derive_seed(*(each.seed for each in members[:2])),
        step=group.policy_step or 0,
        episodes=members if all(each.episode for each in members) else None,
        endings=[each.ending for each in members],
        stored_rewards=[record.reward for record in group.records],
        system_prompt=system_prompt,
        is_from_a_run=True,
        is_held_out=group.is_held_out,
        read_blob=lambda digest: run.media.get(digest),
    )


def _sampled_ids(trajectory: Trajectory) -> list[int]:
    ids = []
    for row in trajectory.rows:
        for span in row.spans:
            ids += row.tokens[span.start : span.stop].tolist()
    return ids


class FailureMonitor:
    """Raises RunError when too many of the recent rewards could not be computed.

    The rate is a mean over groups, so that one bad task with many rollouts stops nothing.
    """

    def __init__(self, scorer: Scorer) -> None:
        self._max_rate = scorer.settings.max_failure_rate
        self._window = scorer.settings.failure_window
        self._weighted = {reward.label for reward in scorer.rewards if reward.settings.weight}
        self._weighted.add(ENDING)
        self._has_pairwise = any(reward.settings.name == "pairwise" for reward in scorer.rewards)
        # For each recent group, the share of it that failed and the causes.
        self._recent: deque[tuple[float, list[str]]] = deque(maxlen=self._window)
        self._num_trajectories = 0
        self._warned: set[str] = set()

    def add(self, verdicts: Sequence[Verdict], size: int = 0) -> None:
        """Count a group, of `size` if some needed no verdict, and check the rate if it is due."""
        size = size or len(verdicts)
        for verdict in verdicts:
            self._warn_of_first_errors(verdict)
        causes = [self._cause(verdict) for verdict in verdicts if verdict.reward is None]
        has_no_rival = self._has_pairwise and causes == [_NOTHING_APPLIED] * len(verdicts)
        if not size or has_no_rival:
            return
        self._recent.append((len(causes) / size, causes))
        self._num_trajectories += size
        num_groups = len(self._recent)
        enough = num_groups >= _MIN_GROUPS and self._num_trajectories >= _MIN_TRAJECTORIES
        if causes and (enough or num_groups == self._window):
            self.check()

    def check(self) -> None:
        """Check the rate, however few groups there were."""
        if self._recent and (rate := fmean(share for share, _ in self._recent)) > self._max_rate:
            causes = Counter(cause for _, each in self._recent for cause in each)
            raise RunError(
                f"{rate:.0%} of the rewards in the last {len(self._recent)} groups could not be "
                f"computed (rewarder.max_failure_rate is {self._max_rate:g}). The commonest cause: "
                f"{causes.most_common(1)[0][0]}"
            )

    def _warn_of_first_errors(self, verdict: Verdict) -> None:
        for score in verdict.scores:
            if score.error and score.function not in self._warned:
                self._warned.add(score.function)
                what = "An episode" if score.function == ENDING else f"The reward {score.function}"
                logger.warning("%s failed: %s", what, score.error)

    def _cause(self, verdict: Verdict) -> str:
        for score in verdict.scores:
            if score.error and score.function in self._weighted:
                return f"{score.function}: {score.error}"
        return _NOTHING_APPLIED
