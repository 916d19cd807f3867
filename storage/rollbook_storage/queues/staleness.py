"""How far sampling may run ahead of training, and which groups a step takes.

Each step has `groups_per_step` seats. A group is admitted only if a seat is free early enough for
all its uses to fall within `max_staleness`, and the learner passes over a slow group only while a
later seat is still left for it. So no group goes stale, and none is thrown away for being slow.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class AdmittedGroup:
    """An admitted training group."""

    id: int
    policy_step: int
    ready: bool
    trained_count: int = 0
    trained_step: int | None = None


@dataclass(frozen=True)
class StalenessBudget:
    groups_per_step: int
    max_staleness: int
    max_steps: int
    max_trained_count: int = 1
    retrained_interval: int = 1
    max_replaced: int = 0  # groups with nothing to train on that may give up their seats in a step

    def room(self, seated: Sequence[AdmittedGroup], done: int, policy_step: int) -> int:
        """Return how many groups a sampler may start with the weights of `policy_step`."""
        last = min(self._due(policy_step), self.max_steps)
        waiting = sum(group.trained_count == 0 for group in seated)
        return max(0, sum(self._free_seats(seated, done, last)) - waiting)

    def batch(
        self, seated: Sequence[AdmittedGroup], done: int, *, more_tasks: bool
    ) -> list[int] | None:
        """Return the groups for step `done + 1`: None to wait, and none when all is spent."""
        replays = [g for g in seated if done + 1 in self._replay_steps(g, done)]
        replays = sorted(replays, key=_age)[: self.groups_per_step]
        fresh = sorted((group for group in seated if group.trained_count == 0), key=_age)
        need = self.groups_per_step - len(replays)
        taken = [group for group in fresh if group.ready][:need]
        if len(taken) < need and (more_tasks or len(taken) < len(fresh)):
            return None
        if taken != fresh[:need] and not self._rest_still_fit(seated, fresh, taken, done):
            return None
        return [group.id for group in replays + taken]

    def is_stale(self, group: AdmittedGroup, done: int) -> bool:
        return done - group.policy_step > self.max_staleness

    def _due(self, policy_step: int) -> int:
        """Return the last step at which a group's first use leaves time for its others."""
        replay_time = (self.max_trained_count - 1) * self.retrained_interval
        return policy_step + 1 + self.max_staleness - replay_time

    def _replay_steps(self, group: AdmittedGroup, done: int) -> list[int]:
        if group.trained_step is None:
            return []
        first = max(group.trained_step + self.retrained_interval, done + 1)
        left = self.max_trained_count - group.trained_count
        return [first + use * self.retrained_interval for use in range(left)]

    def _free_seats(self, seated: Sequence[AdmittedGroup], done: int, last: int) -> list[int]:
        """Return the seats that replays leave to first uses, for steps `done + 1` to `last`."""
        booked = Counter(step for group in seated for step in self._replay_steps(group, done))
        free = []
        for step in range(done + 1, last + 1):
            free.append(max(0, self.groups_per_step - booked[step]))
            for use in range(1, self.max_trained_count):
                booked[step + use * self.retrained_interval] += free[-1]
        return free

    def _rest_still_fit(
        self,
        seated: Sequence[AdmittedGroup],
        fresh: list[AdmittedGroup],
        taken: list[AdmittedGroup],
        done: int,
    ) -> bool:
        taken_ids = {group.id for group in taken}
        dues = [self._due(group.policy_step) for group in fresh if group.id not in taken_ids]
        free = self._free_seats(seated, done, max(dues))
        return all(place < sum(free[1 : max(0, due - done)]) for place, due in enumerate(dues))


def _age(group: AdmittedGroup) -> tuple[int, int]:
    return group.policy_step, group.id
