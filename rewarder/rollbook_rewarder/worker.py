"""The rewarder: leases sampled groups from the store and writes their scores back."""

from collections.abc import Sequence
from concurrent.futures import Future, wait

from rollbook_core.errors import RunError
from rollbook_core.types import Trajectory, Verdict, derive_seed
from rollbook_rewarder.episodes import with_answer_schema
from rollbook_rewarder.failures import FailureWatch
from rollbook_rewarder.isolated.child import EDITED
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_storage.queues.groups import Group
from rollbook_storage.queues.leases import Lease
from rollbook_storage.queues.scoring import ScoringQueue
from rollbook_storage.runs.workers import WorkerSession
from rollbook_storage.store import Run

# How long a finished group waits for slower ones, to share their transaction.
_GATHER_SECONDS = 0.2

_Pending = dict[Future[list[Verdict]], tuple[Lease, list[int], bool]]  # is it a lone episode?


class Rewarder:
    def __init__(
        self,
        run: Run,
        rewards: Sequence[RewardSettings],
        settings: RewarderSettings,
        system_prompt: str | None = None,
    ) -> None:
        self._run, self._scorer = run, Scorer(rewards, settings)
        self._requests = Requests(run, self._scorer, system_prompt)
        self._failures = FailureWatch(self._scorer)

    def run(self) -> None:
        """Score until the run stops. Groups still in flight then go back to the queue."""
        with WorkerSession(self._run, "rewarder") as member, self._scorer:
            self._refuse_other_versions()
            queue, requests = ScoringQueue(member), self._requests
            pending: _Pending = {}
            while not member.should_stop():
                self._begin(queue, requests, pending)
                if not pending:
                    member.wait("trajectories to score")
                    continue
                done, _ = wait(pending, _GATHER_SECONDS)
                member.say(None if done else "slow rewards")
                self._store(queue, {each: pending.pop(each) for each in [*pending] if each in done})

    def _refuse_other_versions(self) -> None:
        recorded = (self._run.row().identity or {}).get("reward_versions") or {}
        for label, version in self._scorer.versions.items():
            if recorded.get(label, version) != version:
                raise RunError(f"The reward {label} was edited: {EDITED}")

    def _begin(self, queue: ScoringQueue, requests: "Requests", pending: _Pending) -> None:
        room = self._scorer.settings.max_groups - len(pending)
        for lease, group in (queue.claim(room) if room else {}).items():
            wanted = [place for place, record in enumerate(group.records) if record.awaits_score]
            request, ids = requests.of(group, wanted), [group.records[p].id for p in wanted]
            pending[self._scorer.submit(request)] = lease, ids, len(request.episodes or ()) == 1

    def _store(self, queue: ScoringQueue, done: _Pending) -> None:
        if not done:
            return
        queue.submit(
            {lease: dict(zip(ids, d.result(), strict=True)) for d, (lease, ids, _) in done.items()},
            caps=any(may_be_held_out for *_, may_be_held_out in done.values()),
        )
        # After the write, so that the errors are on record when the run stops.
        for each in done:
            for score in (score for verdict in each.result() for score in verdict.scores):
                if score.error == EDITED:
                    raise RunError(f"The reward {score.function} was edited: {EDITED}")
            self._failures.add(each.result())


class Requests:
    """Makes the request for a run's stored group."""

    def __init__(self, run: Run, scorer: Scorer, system_prompt: str | None) -> None:
        self._run, self._scorer, self._system_prompt = run, scorer, system_prompt

    def of(self, group: Group, wanted: list[int]) -> Request:
        members = [record.trajectory for record in group.records]
        return Request(
            with_answer_schema(group.task, members[0]),
            [each.completion for each in members],
            wanted,
            [_sampled_ids(each) for each in members] if self._scorer.reads_token_ids else None,
            seed=derive_seed(*(each.seed for each in members[:2])),
            step=group.policy_step or 0,
            episodes=members if all(each.episode for each in members) else None,
            endings=[each.ending for each in members],
            rewards=[record.reward for record in group.records],
            system_prompt=self._system_prompt,
            is_from_a_run=True,
            read_blob=lambda digest: self._run.media.get(digest),
        )


def _sampled_ids(trajectory: Trajectory) -> list[int]:
    pieces = (row.tokens[span.start : span.stop] for row in trajectory.rows for span in row.spans)
    return [token for piece in pieces for token in piece.tolist()]
