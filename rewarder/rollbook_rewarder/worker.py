"""The rewarder: leases sampled groups from the store and writes their scores back."""

from collections.abc import Sequence

from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_storage.scoring import ScoringQueue
from rollbook_storage.store import Run
from rollbook_storage.workers import Member

_GROUPS_PER_CLAIM = 64


class Rewarder:
    def __init__(
        self, run: Run, rewards: Sequence[RewardSettings], settings: RewarderSettings
    ) -> None:
        self._run, self._scorer = run, Scorer(rewards)

    def run(self) -> None:
        with Member(self._run, "rewarder") as member:
            queue = ScoringQueue(member)
            while not member.should_stop():
                if not (claimed := queue.claim(_GROUPS_PER_CLAIM)):
                    member.wait("trajectories to score")
                    continue
                queue.submit(
                    {
                        lease: {
                            record.id: self._scorer.score(group.task, record.trajectory.completion)
                            for record in group.records
                            if record.awaits_score
                        }
                        for lease, group in claimed.items()
                    }
                )
