"""The `objective` section of the config, and the registry of algorithms.

The section is a tagged union with flat keys: `loss` is the tag, and each algorithm reads the keys
of its own options class. To register one, add it to `ALGORITHMS`. If it brings new keys, also add
their class as the first base of `ObjectiveSettings`.
"""

from typing import Self

from pydantic import Field, field_validator, model_validator

from rollbook_core.plugins.loading import is_plugin
from rollbook_learner.objectives import distillation, imitation, policy_gradient, preference
from rollbook_learner.objectives.advantages import resolve_name
from rollbook_learner.objectives.algorithm import Algorithm
from rollbook_learner.schedules import Schedule

ALGORITHMS: dict[str, type[Algorithm]] = {
    "GRPO": policy_gradient.GRPO,
    "CE-GRPO": policy_gradient.CEGRPO,
    "GSPO": policy_gradient.GSPO,
    "MINIRL": policy_gradient.MiniRL,
    "CISPO": policy_gradient.CISPO,
    "OPD": distillation.OnPolicyDistillation,
    "CrossEntropy": imitation.CrossEntropy,
    "XPO": preference.XPO,
    "DPO": preference.DPO,
}


class ObjectiveSettings(
    distillation.DistillationOptions, policy_gradient.GrpoOptions, preference.PreferenceOptions
):
    loss: str = Field(
        "GRPO", description=f"{', '.join(ALGORITHMS)}, or your own as `file.py:function`."
    )

    @property
    def algorithm(self) -> Algorithm:
        kind = policy_gradient.UsersLoss if is_plugin(self.loss) else ALGORITHMS[self.loss]
        return kind(self.loss, self)

    def scheduled_values(self, step: int, max_steps: int) -> dict[str, float]:
        """Return the present value of each option that follows a schedule."""
        return {key: v.at(step, max_steps) for key, v in self if isinstance(v, Schedule)}

    @field_validator("loss")
    @classmethod
    def _known_loss(cls, name: str) -> str:
        return resolve_name(name, list(ALGORITHMS))

    @model_validator(mode="after")
    def _every_option_acts(self) -> Self:
        own = self.algorithm.option_keys()
        # Even at its default: this is TRL's name for the KL weight, which would be lost.
        meant_as_kl = "beta" in self.model_fields_set and "kl_coef" not in self.model_fields_set
        if meant_as_kl and "kl_coef" in own and "beta" not in own:
            raise ValueError(
                "beta has no effect unless loss is XPO or DPO (a KL weight is kl_coef). "
                "Remove it, or change that."
            )
        for key in self.changed(key for key in type(self).model_fields if key not in own):
            if readers := [name for name, kind in ALGORITHMS.items() if key in kind.option_keys()]:
                self.refuse_idle([key], f"loss is one of {', '.join(readers)}")
        if self.max_trained_count == 1:
            self.refuse_idle(["retrained_interval"], "max_trained_count is above 1")
        self.algorithm.check_options()
        return self
