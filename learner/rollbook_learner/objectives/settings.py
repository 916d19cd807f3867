"""The `objective` section of the config."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from rollbook_core.config import Section
from rollbook_core.errors import did_you_mean
from rollbook_core.plugins.loading import is_plugin
from rollbook_learner.schedules import ByEpoch, Coefficient, extremes

POLICY_LOSSES = ("GRPO", "CE-GRPO", "GSPO", "MINIRL", "CISPO")
PAIR_LOSSES = ("XPO", "DPO")
LOSSES = (*POLICY_LOSSES, "CrossEntropy", *PAIR_LOSSES)
ESTIMATORS = ("zscore", "loo", "mean")

_WINDOW = ("out_of_date_decay", "strict_in_bound")
_RATIO = ("epsilon", "epsilon_higher", "importance_weight_cap_ratio", "beta1", "beta2", *_WINDOW)
_REDUCTION = ("token_level_loss", "skip_length_normalization")
_PAIR = ("alpha", "beta", "loss_type", "missing_eos_penalty")
_ADVANTAGE = ("advantage_estimator", "adv_scaling", "sign_clamp")
_THINNING = ("balance_sample", "reserve_context_error_count")
_SIGN_FILTERS = ("skip_non_positive_advantage", "minimal_advantage")
_MASK_LOSS = ("loc_dice_weight", "loc_bce_weight")
BOX_LOSS_OPTIONS = ("loc_loss_class", *_MASK_LOSS)


class ObjectiveSettings(Section):
    loss: str = Field(
        "GRPO", description=f"{', '.join(LOSSES)}, or your own as `file.py:function`."
    )
    epsilon: Coefficient = Field(0.2, description="The ratio is clipped below 1 − this.")
    epsilon_higher: Coefficient = Field(0.1, description="And above 1 + `epsilon` + this.")
    importance_weight_cap_ratio: Coefficient = Field(
        4.0, description="Caps a token's weight, and widens the window."
    )
    beta1: Coefficient | None = Field(
        None, description="Gradient kept for tokens clipped low. CE-GRPO: 0.75."
    )
    beta2: Coefficient | None = Field(
        None, description="Gradient kept for tokens clipped high. CE-GRPO: 1."
    )
    proximal: Literal["behaviour", "recompute"] = Field(
        "behaviour", description="Clip around the sampler's log-probs, or the learner's own."
    )
    out_of_date_decay: float = Field(0.0, ge=0, description="How fast age narrows the window.")
    strict_in_bound: bool = Field(False, description="Make the window the clip band.")
    kl_coef: Coefficient = Field(0.0, description="Weight of the k3 KL to the reference.")
    reference_model: str | None = Field(
        None, description="For KL, XPO and DPO. Unset: the model that the run began with."
    )
    token_level_loss: bool = Field(True, description="Mean over tokens; false: over rows.")
    skip_length_normalization: bool = Field(False, description="A row counts its sum, not mean.")

    advantage_estimator: str = Field(
        "zscore", description=f"{', '.join(ESTIMATORS)}, or your own as `file.py:function`."
    )
    adv_scaling: float = Field(1.0, gt=0, description="Multiplies advantages.")
    sign_clamp: bool = Field(False, description="Rewards over 0.5 never lose; others never gain.")
    min_reward_spread: float = Field(0.0, ge=0, description="Leave out groups flatter than this.")
    reserve_context_error_count: int | None = Field(
        None, ge=0, description="Rollouts cut by a limit that a group keeps. Unset: all."
    )
    balance_sample: bool = Field(False, description="Even out right and wrong rollouts.")
    drop_zero_advantage: bool | None = Field(
        None, description="Leave out advantages of 0. Unset: yes, except CrossEntropy, XPO, DPO."
    )
    skip_non_positive_advantage: bool = Field(False, description="Leave out advantages ≤ 0.")
    minimal_advantage: float | None = Field(None, description="Leave out advantages below this.")
    resample_error_records: bool = Field(False, description="Sample again for failed scores.")
    max_trained_count: int = Field(1, ge=1, description="Steps that may train on a group.")
    retrained_interval: int = Field(1, ge=1, description="Steps between a group's uses.")

    alpha: ByEpoch = Field(1e-5, description="XPO's exploration bonus; a list is by epoch.")
    beta: ByEpoch = Field(0.1, description="XPO's and DPO's temperature; a list is by epoch.")
    loss_type: Literal["sigmoid", "ipo"] = Field("sigmoid", description="XPO's and DPO's loss.")
    missing_eos_penalty: float | None = Field(
        None, gt=0, description="XPO, DPO: taken from the reward of an unfinished completion."
    )

    loc_weight: float | None = Field(
        None, ge=0, description="Pruning: of the box loss. Unset: 1 for CrossEntropy, else 0."
    )
    le_weight: float | None = Field(
        None, ge=0, description="Pruning: of the answer loss. Unset: likewise."
    )
    loc_loss_class: Literal["MaskLoss", "DiceLoss", "BCELoss"] = Field(
        "MaskLoss", description="Pruning: the box loss. `MaskLoss` adds the other two."
    )
    loc_dice_weight: float = Field(1.0, ge=0, description="Pruning: Dice's weight in `MaskLoss`.")
    loc_bce_weight: float = Field(0.1, ge=0, description="Pruning: BCE's weight in `MaskLoss`.")

    @property
    def predictor_weights(self) -> tuple[float, float]:
        """Those of the box loss and of the answer loss, under `model.glimpse`."""
        loc, le = (self.imitates if w is None else w for w in (self.loc_weight, self.le_weight))
        return float(loc), float(le)

    @property
    def compares_pairs(self) -> bool:
        return self.loss in PAIR_LOSSES

    @property
    def imitates(self) -> bool:
        return self.loss == "CrossEntropy"

    @property
    def needs_reference(self) -> bool:
        return self.compares_pairs or extremes(self.kl_coef)[1] > 0

    @property
    def drops_zero_advantage(self) -> bool:
        by_default = not (self.imitates or self.compares_pairs)
        return by_default if self.drop_zero_advantage is None else self.drop_zero_advantage

    @property
    def reads_rewards(self) -> bool:
        """False for plain imitation, which trains on every record."""
        filters = self.changed(["min_reward_spread", "balance_sample", *_SIGN_FILTERS])
        return not self.imitates or bool(filters) or self.drops_zero_advantage

    @field_validator("loss")
    @classmethod
    def _known_loss(cls, name: str) -> str:
        return _choose(name, LOSSES)

    @field_validator("advantage_estimator")
    @classmethod
    def _known_estimator(cls, name: str) -> str:
        return _choose(name, ESTIMATORS)

    @model_validator(mode="after")
    def _values_make_sense(self) -> Self:
        if self.token_level_loss and self.skip_length_normalization:
            raise ValueError(
                "skip_length_normalization sums each row, but token_level_loss has no rows. "
                "Set token_level_loss to false."
            )
        if extremes(self.epsilon)[1] >= 1:
            raise ValueError("epsilon must be below 1, or the clip's lower edge is not positive.")
        if extremes(self.importance_weight_cap_ratio)[0] < 1:
            raise ValueError(
                "importance_weight_cap_ratio must be at least 1, the on-policy weight."
            )
        if not (self.loc_dice_weight or self.loc_bce_weight):
            raise ValueError("loc_dice_weight and loc_bce_weight are both 0. Set loc_weight to 0.")
        if extremes(self.beta)[0] <= 0:
            raise ValueError("beta must be above 0.")
        return self

    @model_validator(mode="after")
    def _every_option_acts(self) -> Self:
        if self.loss not in POLICY_LOSSES:
            self.refuse_idle(_RATIO, f"loss is one of {', '.join(POLICY_LOSSES)}")
        if self.loss in ("MINIRL", "CISPO"):
            self.refuse_idle(["beta1", "beta2"], "loss is GRPO, CE-GRPO or GSPO")
        if self.loss == "CISPO":
            self.refuse_idle(_WINDOW, "the loss has a window, which CISPO has not")
        if self.imitates or self.compares_pairs:
            self.refuse_idle(["proximal", "kl_coef", *_REDUCTION], "the loss is a policy gradient")
        if self.compares_pairs:
            for_groups = (*_ADVANTAGE, *_THINNING, *_SIGN_FILTERS, "resample_error_records")
            self.refuse_idle(for_groups, "the loss trains on groups, not pairs")
        else:
            self.refuse_idle(_PAIR, "loss is XPO or DPO (a KL weight is kl_coef)")
        if self.loss == "DPO" and self.alpha != 0:
            self.refuse_idle(["alpha"], "loss is XPO: DPO is its alpha = 0 case")
        if not self.reads_rewards:
            self.refuse_idle(_ADVANTAGE, "an advantage filter is on, for CrossEntropy")
        if self.strict_in_bound:
            self.refuse_idle(["out_of_date_decay"], "strict_in_bound is false")
        if self.max_trained_count == 1:
            self.refuse_idle(["retrained_interval"], "max_trained_count is above 1")
        if self.loc_loss_class != "MaskLoss":
            self.refuse_idle(_MASK_LOSS, "loc_loss_class is MaskLoss")
        if not self.needs_reference:
            self.refuse_idle(["reference_model"], "kl_coef is set, or loss is XPO or DPO")
        return self


def _choose(name: str, known: tuple[str, ...]) -> str:
    def plain(text: str) -> str:
        return text.lower().replace("-", "").replace("_", "")

    if is_plugin(name):
        return name
    if (found := {plain(each): each for each in known}.get(plain(name))) is None:
        hint = did_you_mean(name.upper(), known)
        raise ValueError(f"{name!r} is not {', '.join(known)} or file.py:function.{hint}")
    return found
