"""A micro-batch's share of an update's loss and metrics.

Shares are normalised by totals over the whole update, so they add up to the same result however
the update is split.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from rollbook_core.errors import RunError
from rollbook_core.plugins.loading import call_by_name, is_plugin, load_function
from rollbook_core.types import FINISHED
from rollbook_learner.examples import Example
from rollbook_learner.objectives import losses
from rollbook_learner.objectives.losses import Bounds, Tokens
from rollbook_learner.objectives.selection import pair_score
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.schedules import Schedule, value_at

_CE_GRPO_BETAS = {"beta1": 0.75, "beta2": 1.0}


@dataclass(frozen=True)
class Totals:
    tokens: int
    rows: int

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        return cls(sum(len(example.positions) for example in examples), len(examples))


class Share(NamedTuple):
    loss: Tensor
    metrics: dict[str, Tensor]


class Objective:
    """The configured loss, with its coefficients as they stand after `done` steps."""

    def __init__(self, settings: ObjectiveSettings, done: int, max_steps: int) -> None:
        self._settings, self._done, self._max_steps = settings, done, max_steps

    def share(
        self, examples: Sequence[Example], tokens: Tokens, reference: Tensor | None, totals: Totals
    ) -> Share:
        if self._settings.imitates:
            return Share(-tokens.logprobs.sum() / totals.tokens, {})
        if self._settings.compares_pairs:
            assert reference is not None
            return self._pair_share(examples, tokens, reference, totals)
        return self._policy_share(tokens, reference, totals)

    def scheduled(self) -> dict[str, float]:
        """Return the present value of each coefficient that has a schedule."""
        return {name: self._value(name) for name, v in self._settings if isinstance(v, Schedule)}

    def itemised(self) -> "Objective":
        return _Itemised(self._settings, self._done, self._max_steps)

    def _policy_share(self, tokens: Tokens, reference: Tensor | None, totals: Totals) -> Share:
        name, counts = self._settings.loss, {}
        if is_plugin(name):
            per_token = _call_users_loss(name, load_function(name), tokens, reference)
        else:
            per_token, *masks = losses.POLICY_LOSSES[name](tokens, self._bounds())
            counts = dict(
                zip(("clip_ratio", "out_of_date_ratio", "capped_ratio"), masks, strict=True)
            )
        if reference is not None:
            counts["kl"] = losses.k3(tokens.logprobs, reference)
            per_token = per_token + self._value("kl_coef") * counts["kl"]
        metrics = {key: value.detach().sum() / totals.tokens for key, value in counts.items()}
        return Share(self._reduce(per_token, tokens.rows, totals), metrics)

    def _reduce(self, per_token: Tensor, rows: Tensor, totals: Totals) -> Tensor:
        if self._settings.token_level_loss:
            return per_token.sum() / totals.tokens
        if self._settings.skip_length_normalization:
            return per_token.sum() / totals.rows
        return (per_token / rows.bincount()[rows]).sum() / totals.rows

    def _pair_share(
        self, examples: Sequence[Example], tokens: Tokens, reference: Tensor, totals: Totals
    ) -> Share:
        settings = self._settings
        by_pair = sorted(
            range(len(examples)),
            key=lambda i: (
                examples[i].group.id,
                examples[i].record.trajectory.origin == "reference",
            ),
        )
        own, other = by_pair[0::2], by_pair[1::2]

        def column(read: Callable[[Example], Any], rows: list[int]) -> Tensor:
            return tokens.logprobs.new_tensor([float(read(examples[row])) for row in rows])

        won = column(lambda example: example.record.advantage, own) > 0
        beta = column(lambda example: self._value("beta", example.group.epoch), own)
        alpha = column(lambda example: self._value("alpha", example.group.epoch), own)
        alpha = alpha * (settings.loss == "XPO")
        sums = losses.row_sums(tokens.logprobs, tokens.rows)
        gains = sums - losses.row_sums(reference, tokens.rows)
        chosen, rejected = gains[own].where(won, gains[other]), gains[other].where(won, gains[own])
        scores = [column(lambda e: pair_score(e.record, settings), rows) for rows in (own, other)]
        ends = [
            column(lambda e: e.record.trajectory.ending in FINISHED, rows) for rows in (own, other)
        ]
        values = {
            "loss/dpo": losses.preference(chosen - rejected, beta, settings.loss_type),
            "loss/xpo": alpha * sums[other],
            "rewards/chosen": beta * chosen,
            "rewards/rejected": beta * rejected,
            "rewards/margins": beta * (chosen - rejected),
            "rewards/accuracies": chosen > rejected,
            "logps/chosen": sums[own].where(won, sums[other]),
            "logps/rejected": sums[other].where(won, sums[own]),
            "objective/kl": (chosen + rejected) / 2,
            "objective/entropy": -(sums[own] + sums[other]) / 2,
            "objective/model_scores": scores[0],
            "objective/ref_scores": scores[1],
            "objective/scores_margin": scores[0] - scores[1],
            "val/model_contain_eos_token": ends[0],
            "val/ref_contain_eos_token": ends[1],
            "alpha": alpha,
            "beta": beta,
        }
        means = {name: value.sum() / (totals.rows // 2) for name, value in values.items()}
        metrics = {name: value.detach() for name, value in means.items()}
        return Share(means["loss/dpo"] + means["loss/xpo"], metrics)

    def _bounds(self) -> Bounds:
        settings, epsilon = self._settings, self._value("epsilon")
        betas = dict(_CE_GRPO_BETAS) if settings.loss == "CE-GRPO" else {}
        betas |= {name: self._value(name) for name in settings.changed(_CE_GRPO_BETAS)}
        return Bounds(
            low=1 - epsilon,
            high=1 + epsilon + self._value("epsilon_higher"),
            cap=self._value("importance_weight_cap_ratio"),
            beta1=betas.get("beta1"),
            beta2=betas.get("beta2"),
            decay=settings.out_of_date_decay,
            strict=settings.strict_in_bound,
        )

    def _value(self, name: str, epoch: int = 0) -> float:
        return value_at(getattr(self._settings, name), self._done, self._max_steps, epoch)


class _Itemised(Objective):
    """It also reports the KL term and the rest of the loss apart."""

    def _policy_share(self, tokens: Tokens, reference: Tensor | None, totals: Totals) -> Share:
        loss, metrics = super()._policy_share(tokens, reference, totals)
        logprobs = tokens.logprobs.detach()
        kl = losses.k3(logprobs, logprobs if reference is None else reference)
        term = self._value("kl_coef") * self._reduce(kl, tokens.rows, totals)
        return Share(loss, metrics | {"kd_loss": term, "reward_loss": loss.detach() - term})


def _call_users_loss(
    name: str, function: Callable[..., Any], tokens: Tokens, reference: Tensor | None
) -> Tensor:
    result = call_by_name(name, function, vars(tokens) | {"reference_logprobs": reference})
    if (
        not torch.is_tensor(result)
        or result.shape != tokens.logprobs.shape
        or result.grad_fn is None
    ):
        raise RunError(
            f"objective.loss: {name} must return a tensor of one loss for each token, "
            "computed from `logprobs`."
        )
    return result
