"""The interface between the trainer and an algorithm."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING, ClassVar, NamedTuple, get_type_hints

from pydantic import Field

from rollbook_core.config import Section
from rollbook_core.teaching import Teaching
from rollbook_learner.schedules import Schedule, value_at

if TYPE_CHECKING:
    from torch import Tensor

    from rollbook_learner.examples import Example
    from rollbook_storage.queues.groups import Record

REFERENCE = "reference_model"


class Options(Section):
    """The keys of `objective` that the learner applies under every algorithm."""

    drop_zero_advantage: bool | None = Field(
        None, description="Leave out advantages of 0. Unset: yes, except CrossEntropy, XPO, DPO."
    )
    max_trained_count: int = Field(1, ge=1, description="Steps that may train on a group.")
    retrained_interval: int = Field(1, ge=1, description="Steps between a group's uses.")


class RewardOptions(Options):
    min_reward_spread: float = Field(0.0, ge=0, description="Leave out groups flatter than this.")


class ReferenceOptions(Options):
    reference_model: str | None = Field(
        None, description="For KL, XPO and DPO. Unset: the model that the run began with."
    )


class TeacherInputs(NamedTuple):
    logprobs: Tensor
    # These are [tokens, k], over the tokens that the teacher finds likeliest. -inf marks a gap.
    top_logprobs: Tensor
    policy_top_logprobs: Tensor  # with a gradient


@dataclass(frozen=True)
class LossInputs:
    """A micro-batch. Each tensor has one entry for each trained token, with no padding."""

    logprobs: Tensor  # the policy's, with a gradient
    proximal_logprobs: Tensor  # those that the ratio is clipped around
    behaviour_logprobs: Tensor  # the sampler's
    advantages: Tensor
    ages: Tensor  # steps since the token was sampled
    rows: Tensor  # its row's place in `examples`; a row is never split
    frozen_logprobs: Mapping[str, Tensor] = field(default_factory=dict)  # as `frozen_models`
    examples: Sequence[Example] = ()
    old_logprobs: Tensor | None = None  # the policy's before the step, if `needs_old_logprobs`
    teacher: TeacherInputs | None = None  # if the algorithm has a `teaching`

    def row_sums(self, values: Tensor) -> Tensor:
        return values.new_zeros(int(self.rows.max()) + 1).index_add(0, self.rows, values)


@dataclass(frozen=True)
class Update:
    """The optimizer update that a micro-batch is part of, counted over all ranks."""

    num_tokens: int
    num_rows: int
    step: int  # how many steps came before
    max_steps: int

    def value(self, coefficient: float | Schedule | list[float], epoch: int = 0) -> float:
        """Return the present value of an option that may follow a schedule."""
        return value_at(coefficient, self.step, self.max_steps, epoch)


class Loss(NamedTuple):
    """A micro-batch's part of its update's loss and metrics. The trainer adds the parts up."""

    value: Tensor
    metrics: dict[str, Tensor]


class Algorithm(ABC):
    """A subclass annotates `options` with the class of the keys that it reads.

    A config that sets any other key of `objective` is refused.
    """

    options: Options
    # A group is one rollout of the policy and one of the reference model. The two share a
    # micro-batch, and are trained on together or not at all.
    trains_on_pairs: ClassVar[bool] = False
    # Whether log-probs come from the distribution that was sampled, or from the plain softmax.
    applies_sampling_settings: ClassVar[bool] = True
    drops_zero_advantage_by_default: ClassVar[bool] = True

    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options

    @classmethod
    def option_keys(cls) -> list[str]:
        """Its own keys, and those that the code that it inherits reads."""
        kinds = [kind for kind in cls.__mro__ if issubclass(kind, Algorithm)]
        keys = (key for kind in kinds for key in get_type_hints(kind)["options"].model_fields)
        return list(dict.fromkeys(keys))

    def check_options(self) -> None:  # noqa: B027 - most have nothing to add
        """Raise ValueError for a combination of its own options that makes no sense."""

    def frozen_models(self) -> dict[str, str | None]:
        """Return the other models that score each token, by the key that names each.

        None is the model that the run began with.
        """
        return {}

    def teaching(self) -> Teaching | None:
        """Return the models that score each token in workers of their own, through the store."""
        return None

    @property
    def reads_rewards(self) -> bool:
        return True

    @property
    def reads_terms(self) -> bool:
        """Whether `assign_advantages` needs each function's part in a reward."""
        return False

    @property
    def needs_old_logprobs(self) -> bool:
        return False

    @property
    def drops_zero_advantage(self) -> bool:
        chosen = self.options.drop_zero_advantage
        return self.drops_zero_advantage_by_default if chosen is None else chosen

    def imitates(self, record: Record) -> bool:
        """Whether all of a record's tokens are made likelier, whatever their turn's advantage.

        Its malformed and repeated turns are then left out.
        """
        return False

    @abstractmethod
    def assign_advantages(self, records: list[Record], rng: Random) -> list[Record]:
        """Give each scored record of a group an `advantage`, or a reason why it is `left_out`.

        Records whose reward failed are not among them, so there may be only one.
        """

    @abstractmethod
    def compute_loss(self, inputs: LossInputs, update: Update) -> Loss:
        """Divide by the update's totals, so that the parts add up alike however it is split."""
