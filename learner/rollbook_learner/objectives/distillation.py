"""On-policy distillation: the student samples, and is pulled towards a teacher at those tokens.

The loss is the reverse KL, as in GKD (Agarwal et al., arXiv 2306.13649). Both models' plain
distributions are compared, so a student that equals its teacher gets no gradient under any
sampling settings. docs/reference/distillation.md has the formulas.
"""

from __future__ import annotations

from dataclasses import replace
from random import Random
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from rollbook_core.teaching import DEFAULT_TEACHER, Teaching
from rollbook_learner.objectives.advantages import thin_out
from rollbook_learner.objectives.algorithm import LossInputs, TeacherInputs, Update
from rollbook_learner.objectives.policy_gradient import (
    CapOptions,
    PolicyGradient,
    importance_ratios,
)
from rollbook_learner.schedules import Coefficient, extremes

if TYPE_CHECKING:
    from torch import Tensor

    from rollbook_storage.queues.groups import Record

_LEAST_REST = 1e-6  # what is left of 1 beside the top k is rounding below this
_NEED_REWARDS = (
    *("advantage_estimator", "multi_objective_aggregation", "adv_scaling", "sign_clamp"),
    *("min_reward_spread", "balance_sample", "skip_non_positive_advantage", "minimal_advantage"),
    *("drop_zero_advantage", "resample_error_records", "turn_credit"),
)
_Name = Annotated[str, Field(min_length=1)]


class DistillationOptions(CapOptions):
    teacher_model: _Name | Annotated[dict[_Name, _Name], Field(min_length=1)] | None = Field(
        None,
        description="For OPD: a model, `run:NAME` or a vLLM server's URL, or several by name. "
        "Unset, with a hint: the model that the run began with.",
    )
    teacher_top_k: int = Field(
        0, ge=0, le=256, description="Take the KL over this many tokens; 0: the sampled one."
    )
    teacher_hint: _Name | None = Field(
        None, description="Text that only the teacher sees, as `The answer is {answer}.`"
    )
    reward_weight: Coefficient = Field(
        1.0,
        description="Weight of the rewards beside the teacher. At 0 they only evaluate. "
        "The default is 0 with no rewards, or with groups of one.",
    )


class OnPolicyDistillation(PolicyGradient):
    options: DistillationOptions
    applies_sampling_settings = False
    drops_zero_advantage_by_default = False

    def check_options(self) -> None:
        super().check_options()
        options = self.options
        if options.teacher_model is None and options.teacher_hint is None:
            raise ValueError(
                "OPD needs teacher_model. For a model that teaches itself, set teacher_hint."
            )
        options.refuse_idle(["proximal"], "the loss clips, which OPD does not")
        if not self.reads_rewards:
            options.refuse_idle(_NEED_REWARDS, "there are rewards, and reward_weight is above 0")

    def teaching(self) -> Teaching:
        named = self.options.teacher_model
        models = named if isinstance(named, dict) else {DEFAULT_TEACHER: named}
        return Teaching(models, self.options.teacher_top_k, self.options.teacher_hint)

    @property
    def reads_rewards(self) -> bool:
        return extremes(self.options.reward_weight)[1] > 0

    def assign_advantages(self, records: list[Record], rng: Random) -> list[Record]:
        """A rollout with none to be compared with still has its teacher."""
        if self.reads_rewards and len(records) > 1:
            return super().assign_advantages(records, rng)
        if self.reads_rewards:
            records = [replace(record, advantage=0.0) for record in records]
        return thin_out(records, self.options, rng)

    def token_advantages(self, inputs: LossInputs, update: Update) -> Tensor:
        return update.value(self.options.reward_weight) * inputs.advantages - _sampled_kl(inputs)

    def token_losses(self, inputs: LossInputs, update: Update) -> tuple[Tensor, dict[str, Tensor]]:
        assert inputs.teacher is not None
        ratio, weight = importance_ratios(inputs)
        cap = update.value(self.options.importance_weight_cap_ratio)
        # With the value of the capped weight, and the gradient of that times the log-prob.
        live = (ratio * weight).clamp(max=cap) * (inputs.logprobs - inputs.logprobs.detach()).exp()
        if self.options.teacher_top_k:
            kl = top_k_kl(inputs.teacher)
            losses = kl - live * update.value(self.options.reward_weight) * inputs.advantages
        else:
            kl = live.detach() * _sampled_kl(inputs)
            losses = -live * self.token_advantages(inputs, update)
        return losses, {"teacher_kl": kl, "capped_ratio": ratio * weight > cap}


def top_k_kl(teacher: TeacherInputs) -> Tensor:
    """The reverse KL over k + 1 outcomes: each of the teacher's top k, and any other token.

    Without the last, the student could lower the loss by moving its mass out of the top k.
    """
    is_gap = teacher.top_logprobs.isinf()
    own, theirs = teacher.policy_top_logprobs, teacher.top_logprobs.masked_fill(is_gap, 0.0)
    own_shares, their_shares = (each.exp().masked_fill(is_gap, 0.0) for each in (own, theirs))
    own_rest, their_rest = (
        (1 - shares.sum(-1)).clamp(min=_LEAST_REST) for shares in (own_shares, their_shares)
    )
    return (own_shares * (own - theirs)).sum(-1) + own_rest * (own_rest / their_rest).log()


def _sampled_kl(inputs: LossInputs) -> Tensor:
    assert inputs.teacher is not None
    return inputs.logprobs.detach() - inputs.teacher.logprobs
