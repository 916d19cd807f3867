"""The staleness budget: how far sampling may run ahead of training, and which groups a step takes.

A group's staleness is the number of steps between the weights that sampled it and the step that
trains on it. Rather than discard groups that have grown too old, the store never starts one that
could. Each future step has `groups_per_step` batch slots. A sampler may start a group, which is
called admitting it, only if a slot is free in a step that can still train on it within
`max_staleness`. If groups are replayed, their later uses book slots too, and must also be in time.

The learner takes the oldest ready groups. It may skip a slow group if a later step can still train
on it within the budget, and otherwise waits for it. So no group goes stale, none is thrown away for
being slow, and a stalled learner stops the sampling.

This module is pure arithmetic. Throughout, `done` is the number of steps committed so far.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class AdmittedGroup:
    """A training group that holds a batch slot."""

    id: int
    policy_step: int  # of the weights that sampled its oldest token
    ready: bool  # it has its advantages
    trained_count: int = 0
    trained_step: int | None = None


@dataclass(frozen=True)
class StalenessBudget:
    groups_per_step: int
    max_staleness: int
    max_steps: int
    max_trained_count: int = 1
    retrained_interval: int = 1
    max_replaced: int = 0  # groups with nothing to train on that may give up their slots in a step

    def admissible(self, admitted: Sequence[AdmittedGroup], done: int, policy_step: int) -> int:
        """Return how many groups a sampler may start with the weights of `policy_step`."""
        last = min(self._deadline(policy_step), self.max_steps)
        untrained = [group for group in admitted if group.trained_count == 0]
        return max(0, sum(self._free_slots(admitted, done, last)) - len(untrained))

    def choose_batch(
        self, admitted: Sequence[AdmittedGroup], done: int, *, more_tasks: bool
    ) -> list[int] | None:
        """Return the groups for step `done + 1`: None means wait, and [] that no data is left."""
        replays = [g for g in admitted if done + 1 in self._replay_steps(g, done)]
        replays = sorted(replays, key=_age)[: self.groups_per_step]
        fresh = sorted((group for group in admitted if group.trained_count == 0), key=_age)
        need = self.groups_per_step - len(replays)
        taken = [group for group in fresh if group.ready][:need]
        if len(taken) < need and (more_tasks or len(taken) < len(fresh)):
            return None
        if taken != fresh[:need] and not self._rest_still_fit(admitted, fresh, taken, done):
            return None
        return [group.id for group in replays + taken]

    def is_stale(self, group: AdmittedGroup, done: int) -> bool:
        return done - group.policy_step > self.max_staleness

    def _deadline(self, policy_step: int) -> int:
        """Return the last step at which a group's first use leaves time for its others."""
        replay_time = (self.max_trained_count - 1) * self.retrained_interval
        return policy_step + 1 + self.max_staleness - replay_time

    def _replay_steps(self, group: AdmittedGroup, done: int) -> list[int]:
        if group.trained_step is None:
            return []
        first = max(group.trained_step + self.retrained_interval, done + 1)
        left = self.max_trained_count - group.trained_count
        return [first + use * self.retrained_interval for use in range(left)]

    def _free_slots(self, admitted: Sequence[AdmittedGroup], done: int, last: int) -> list[int]:
        """Return the slots that replays leave to first uses, in steps `done + 1` to `last`."""
        booked = Counter(step for group in admitted for step in self._replay_steps(group, done))
        free = []
        for step in range(done + 1, last + 1):
            free.append(max(0, self.groups_per_step - booked[step]))
            for use in range(1, self.max_trained_count):
                booked[step + use * self.retrained_interval] += free[-1]
        return free

    def _rest_still_fit(
        self,
        admitted: Sequence[AdmittedGroup],
        fresh: list[AdmittedGroup],
        taken: list[AdmittedGroup],
        done: int,
    ) -> bool:
        """Whether each fresh group that this step skips has a slot in time in a later step."""
        taken_ids = {group.id for group in taken}
        skipped = [group for group in fresh if group.id not in taken_ids]
        deadlines = [self._deadline(group.policy_step) for group in skipped]
        free = self._free_slots(admitted, done, max(deadlines))
        for older_groups, deadline in enumerate(deadlines):
            slots_in_time = sum(free[1 : max(0, deadline - done)])  # free[0] is this step's
            if slots_in_time <= older_groups:
                return False
        return True


def _age(group: AdmittedGroup) -> tuple[int, int]:
    return group.policy_step, group.id
