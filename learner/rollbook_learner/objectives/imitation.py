"""Supervised fine-tuning: the cross-entropy of given or sampled replies.

With an advantage filter it is rejection sampling, which imitates the better rollouts of a group.
"""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING

from rollbook_learner.objectives.advantages import AdvantageOptions, group_advantages, thin_out
from rollbook_learner.objectives.algorithm import Algorithm, Loss, LossInputs, Update

if TYPE_CHECKING:
    from rollbook_storage.queues.groups import Record

_FILTERS = (
    "min_reward_spread",
    "balance_sample",
    "skip_non_positive_advantage",
    "minimal_advantage",
)


class CrossEntropy(Algorithm):
    options: AdvantageOptions
    applies_sampling_settings = False
    drops_zero_advantage_by_default = False

    @property
    def reads_rewards(self) -> bool:
        return bool(self.options.changed(_FILTERS)) or self.drops_zero_advantage

    @property
    def reads_terms(self) -> bool:
        return self.options.normalises_each_reward

    def check_options(self) -> None:
        if not self.reads_rewards:
            self.options.refuse_idle(
                ["advantage_estimator", "multi_objective_aggregation", "adv_scaling", "sign_clamp"],
                "an advantage filter is on, for CrossEntropy",
            )

    def imitates(self, record: Record) -> bool:
        return True

    def assign_advantages(self, records: list[Record], rng: Random) -> list[Record]:
        if self.reads_rewards:
            records = group_advantages(records, self.options)
        return thin_out(records, self.options, rng)

    def compute_loss(self, inputs: LossInputs, update: Update) -> Loss:
        return Loss(-inputs.logprobs.sum() / update.num_tokens, {})
