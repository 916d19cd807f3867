"""The keys of `learner` that spread the model over ranks.

The driver imports this, so it does not import torch.
"""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from rollbook_core.config import Section
from rollbook_learner.engines.strategies import STRATEGIES, ZERO_OPTIONS, Strategy

SPLITS = ("tp_size", "pp_size", "ep_size", "cp_size")


class LayoutSettings(Section):
    ranks: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="Learner processes, each with a GPU. Unset: the product of the four sizes.",
    )
    strategy: Literal["fsdp", "deepspeed"] = Field("fsdp", description="What shards the weights.")
    tp_size: int = Field(1, ge=1, description="FSDP: ranks that split each layer's matrices.")
    pp_size: int = Field(1, ge=1, description="FSDP: pipeline stages.")
    ep_size: int = Field(1, ge=1, description="FSDP: ranks that split the experts.")
    cp_size: int = Field(1, ge=1, description="FSDP: ranks that split each row's tokens.")
    zero_stage: Literal[1, 2, 3] = Field(3, description="DeepSpeed: the ZeRO stage.")
    offload_optimizer: bool = Field(False, description="DeepSpeed: keep the optimizer on the CPU.")
    offload_param: bool = Field(False, description="ZeRO-3: keep the weights on the CPU too.")
    deepspeed: str | None = Field(
        None, min_length=1, description="DeepSpeed: a JSON file, in place of those three keys."
    )
    gradient_checkpointing: bool | None = Field(
        None,
        description="Keep each layer's input alone, and run it again in the backward pass. "
        "Unset: on a GPU, if the learner would not fit its share of the memory otherwise.",
    )
    activation_offloading: bool = Field(
        False, description="On a GPU, keep what the backward pass needs in the CPU's memory."
    )

    @property
    def sharding(self) -> Strategy:
        return STRATEGIES[self.strategy]

    @property
    def world_size(self) -> int:
        return self.ranks or self._split_size

    @property
    def dp_size(self) -> int:
        return self.world_size // self._split_size

    @property
    def replicas(self) -> int:
        """How many different micro-batches are run at once."""
        return self.dp_size * self.ep_size

    @property
    def splits_model(self) -> bool:
        return self._split_size > 1

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1 or self.sharding.runs_on_one_rank

    def describe(self) -> str:
        sizes = [f"{key}={getattr(self, key)}" for key in self.changed(SPLITS)]
        return " ".join([f"ranks={self.world_size}", *sizes])

    @property
    def _split_size(self) -> int:
        return math.prod(int(getattr(self, key)) for key in SPLITS)

    @model_validator(mode="after")
    def _is_a_layout(self) -> Self:
        for name, other in STRATEGIES.items():
            if name != self.strategy:
                self.refuse_idle(other.options, f"strategy is {name}")
        if (split := self.changed(SPLITS)) and not self.sharding.can_split_model:
            raise ValueError(
                f"{split[0]} does not combine with {self.sharding.title}. Use strategy=fsdp with "
                f"it, or strategy={self.strategy} ranks={self.world_size} without."
            )
        if self.deepspeed:
            self.refuse_idle(ZERO_OPTIONS, "deepspeed is unset, as that file decides it")
        if self.zero_stage != 3:
            self.refuse_idle(["offload_param"], "zero_stage is 3")
        if self.world_size % (size := self._split_size):
            below = self.world_size // size * size
            fitting = " or ".join(f"ranks={n}" for n in (below, below + size) if n)
            raise ValueError(
                f"ranks = {self.ranks} is not a multiple of {' × '.join(self.changed(SPLITS))} "
                f"= {size}. These sizes would work with {fitting}."
            )
        return self
