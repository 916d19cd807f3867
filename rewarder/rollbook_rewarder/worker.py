"""The rewarder: leases sampled groups from the store and writes their scores back."""

from collections.abc import Sequence
from concurrent.futures import Future, wait

from rollbook_core.records import Trajectory, Verdict, derive_seed
from rollbook_rewarder.episodes import with_answer_schema
from rollbook_rewarder.failures import FailureWatch
from rollbook_rewarder.reward import Request
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_storage.groups import Group
from rollbook_storage.leases import Lease
from rollbook_storage.scoring import ScoringQueue
from rollbook_storage.store import Run
from rollbook_storage.workers import Member

# How long a finished group waits for slower ones, to share their transaction.
_GATHER_SECONDS = 0.2

_Pending = dict[Future[list[Verdict]], tuple[Lease, list[int]]]


class Rewarder:
    def __init__(
        self, run: Run, rewards: Sequence[RewardSettings], settings: RewarderSettings
    ) -> None:
        self._run, self._scorer = run, Scorer(rewards, settings)
        self._failures = FailureWatch(self._scorer)

    def run(self) -> None:
        """Score until the run stops. Groups still in flight then go back to the queue."""
        with Member(self._run, "rewarder") as member, self._scorer:
            queue = ScoringQueue(member)
            pending: _Pending = {}
            while not member.should_stop():
                self._begin(queue, pending)
                if not pending:
                    member.wait("trajectories to score")
                    continue
                done, _ = wait(pending, _GATHER_SECONDS)
                member.say(None if done else "slow rewards")
                self._store(queue, {each: pending.pop(each) for each in [*pending] if each in done})

    def _begin(self, queue: ScoringQueue, pending: _Pending) -> None:
        room = self._scorer.settings.max_groups - len(pending)
        for lease, group in (queue.claim(room) if room else {}).items():
            wanted = [place for place, record in enumerate(group.records) if record.awaits_score]
            result = self._scorer.submit(request_for(group, wanted, self._scorer))
            pending[result] = lease, [group.records[place].id for place in wanted]

    def _store(self, queue: ScoringQueue, done: _Pending) -> None:
        if not done:
            return
        queue.submit(
            {lease: dict(zip(ids, d.result(), strict=True)) for d, (lease, ids) in done.items()}
        )
        # After the write, so that the errors are on record when the run stops.
        for each in done:
            self._failures.add(each.result())


def request_for(group: Group, wanted: list[int], scorer: Scorer) -> Request:
    members = [record.trajectory for record in group.records]
    return Request(
        with_answer_schema(group.task, members[0]),
        [each.completion for each in members],
        wanted,
        [_sampled_ids(each) for each in members] if scorer.reads_token_ids else None,
        seed=derive_seed(*(each.seed for each in members[:2])),
        step=group.policy_step or 0,
        episodes=members if all(each.episode for each in members) else None,
    )


def _sampled_ids(trajectory: Trajectory) -> list[int]:
    pieces = (row.tokens[span.start : span.stop] for row in trajectory.rows for span in row.spans)
    return [token for piece in pieces for token in piece.tolist()]
