"""Online preference learning, on pairs of one rollout of the policy and one of the reference.

The rewards say which of the two is chosen. The loss is DPO's (Rafailov et al., arXiv 2305.18290)
or IPO's (Azar et al., arXiv 2310.12036). XPO (Xie et al., arXiv 2405.21046) adds an exploration
bonus, which makes the reference's rollout less likely.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from rollbook_core.types import ANSWERED, AT_A_LIMIT, FINISHED
from rollbook_learner.objectives.advantages import capped_at_limits, leave_out
from rollbook_learner.objectives.algorithm import (
    REFERENCE,
    Algorithm,
    Loss,
    LossInputs,
    ReferenceOptions,
    RewardOptions,
    Update,
)
from rollbook_learner.schedules import ByEpoch, extremes

if TYPE_CHECKING:
    from torch import Tensor

    from rollbook_storage.queues.groups import Record


class PreferenceOptions(RewardOptions, ReferenceOptions):
    alpha: ByEpoch = Field(1e-5, description="XPO's exploration bonus; a list is by epoch.")
    beta: ByEpoch = Field(0.1, description="XPO's and DPO's temperature; a list is by epoch.")
    loss_type: Literal["sigmoid", "ipo"] = Field("sigmoid", description="XPO's and DPO's loss.")
    missing_eos_penalty: float | None = Field(
        None, gt=0, description="XPO, DPO: taken from the reward of an unfinished completion."
    )


def preference_loss(margins: Tensor, beta: Tensor, loss_type: str) -> Tensor:
    """Return each pair's loss, from the chosen's log-ratio to the reference less the rejected's."""
    from torch.nn.functional import logsigmoid

    if loss_type == "ipo":
        return (margins - 1 / (2 * beta)).square()
    return -logsigmoid(beta * margins)


class XPO(Algorithm):
    options: PreferenceOptions
    trains_on_pairs = True
    drops_zero_advantage_by_default = False

    def check_options(self) -> None:
        if extremes(self.options.beta)[0] <= 0:
            raise ValueError("beta must be above 0.")

    def frozen_models(self) -> dict[str, str | None]:
        return {REFERENCE: self.options.reference_model}

    def imitates(self, record: Record) -> bool:
        return record.advantage == 1

    def assign_advantages(self, records: list[Record], rng: Random) -> list[Record]:
        """Give the chosen record an advantage of 1 and the other -1.

        A tie goes to an episode that answered over one that hit a limit, and else to the policy.
        """
        if len(records) != 2:
            return leave_out(records, "too_few_scores")
        own, other = sorted(records, key=_is_from_reference)
        scores = capped_at_limits([own, other], [self._score(own), self._score(other)])
        margin = scores[0] - scores[1]
        if abs(margin) < self.options.min_reward_spread:
            return leave_out(records, "flat_group")
        if margin == 0 and self.drops_zero_advantage:
            return leave_out(records, "zero_advantage")
        gave_up = own.trajectory.ending in AT_A_LIMIT and other.trajectory.ending in ANSWERED
        sign = 1.0 if margin >= 0 and not gave_up else -1.0
        return [replace(own, advantage=sign), replace(other, advantage=-sign)]

    def compute_loss(self, inputs: LossInputs, update: Update) -> Loss:
        def tensor(values: Iterable[float]) -> Tensor:
            return inputs.logprobs.new_tensor(list(values))

        groups = [example.group for example in inputs.examples]
        records = [example.record for example in inputs.examples]
        by_pair = sorted(
            range(len(records)), key=lambda row: (groups[row].id, _is_from_reference(records[row]))
        )
        own, other = by_pair[0::2], by_pair[1::2]  # the rows of the policy and of the reference
        won = tensor(records[row].advantage == 1 for row in own).bool()
        beta = tensor(update.value(self.options.beta, groups[row].epoch) for row in own)
        alpha = tensor(self._alpha(update, groups[row].epoch) for row in own)

        logps = inputs.row_sums(inputs.logprobs)
        log_ratios = logps - inputs.row_sums(inputs.frozen_logprobs[REFERENCE])
        chosen = log_ratios[own].where(won, log_ratios[other])
        rejected = log_ratios[other].where(won, log_ratios[own])
        scores = tensor(map(self._score, records))
        finished = tensor(record.trajectory.ending in FINISHED for record in records)
        by_name = {
            "loss/dpo": preference_loss(chosen - rejected, beta, self.options.loss_type),
            "loss/xpo": alpha * logps[other],
            "rewards/chosen": beta * chosen,
            "rewards/rejected": beta * rejected,
            "rewards/margins": beta * (chosen - rejected),
            "rewards/accuracies": chosen > rejected,
            "logps/chosen": logps[own].where(won, logps[other]),
            "logps/rejected": logps[other].where(won, logps[own]),
            "objective/kl": (chosen + rejected) / 2,
            "objective/entropy": -(logps[own] + logps[other]) / 2,
            "objective/model_scores": scores[own],
            "objective/ref_scores": scores[other],
            "objective/scores_margin": scores[own] - scores[other],
            "val/model_contain_eos_token": finished[own],
            "val/ref_contain_eos_token": finished[other],
            "alpha": alpha,
            "beta": beta,
        }
        means = {name: values.sum() / (update.num_rows // 2) for name, values in by_name.items()}
        metrics = {name: value.detach() for name, value in means.items()}
        return Loss(means["loss/dpo"] + means["loss/xpo"], metrics)

    def _alpha(self, update: Update, epoch: int) -> float:
        return update.value(self.options.alpha, epoch)

    def _score(self, record: Record) -> float:
        assert record.reward is not None
        if record.trajectory.ending in FINISHED:
            return record.reward
        return record.reward - (self.options.missing_eos_penalty or 0)


class DPO(XPO):
    def check_options(self) -> None:
        super().check_options()
        if self.options.alpha != 0:
            self.options.refuse_idle(["alpha"], "loss is XPO: DPO is its alpha = 0 case")

    def _alpha(self, update: Update, epoch: int) -> float:
        return 0.0


def _is_from_reference(record: Record) -> bool:
    return record.trajectory.origin == "reference"
