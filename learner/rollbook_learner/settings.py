"""The `learner` section of the config."""

from typing import Literal

from pydantic import Field, model_validator

from rollbook_learner.parallel.settings import LayoutSettings


class LearnerSettings(LayoutSettings):
    max_steps: int = Field(100, ge=1, description="Steps to train; each publishes a version.")
    groups_per_step: int = Field(8, ge=1, description="Groups trained on in a step.")
    max_replaced_groups: int | None = Field(
        None,
        ge=0,
        description="Groups with nothing to train on that a step may replace by new tasks. "
        "Unset: three times `groups_per_step`.",
    )
    mini_batches: int = Field(1, ge=1, description="Optimizer updates that a batch is split into.")
    num_iterations: int = Field(1, ge=1, description="Passes over each batch.")
    learning_rate: float = Field(1e-6, gt=0, description="AdamW's peak rate.")
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="How the rate falls towards 0 by `max_steps`."
    )
    warmup_steps: int = Field(0, ge=0, description="Steps over which the rate first rises.")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's, on matrices only.")
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="AdamW's first-moment decay.")
    adam_beta2: float = Field(0.999, ge=0, lt=1, description="AdamW's second-moment decay.")
    adam_epsilon: float = Field(1e-8, gt=0, description="Added to AdamW's denominator.")
    max_grad_norm: float | None = Field(1.0, gt=0, description="Clip to this norm; null: never.")
    micro_batch_tokens: int | None = Field(
        None,
        ge=1,
        description="Tokens in a forward pass, shared prefixes counted once. It changes memory "
        "and speed, never the gradient. Unset: 4096 on a GPU and 512 to 2048 on a CPU, or "
        "more for long rows.",
    )
    loss_seq_chunk_size: int = Field(
        512, ge=1, description="The most positions whose logits exist at once."
    )
    output_router_logits: bool = Field(
        False, description="Record how evenly a mixture of experts routes its tokens."
    )
    max_tokens: int | None = Field(
        None, ge=2, description="Turns that end later are left out. Unset: the model's context."
    )
    eval_steps: int | None = Field(
        None, ge=1, description="Evaluate this often, besides before and after."
    )
    eval_on_start: bool = Field(True, description="Evaluate the model before training.")
    save_steps: int = Field(
        10,
        ge=1,
        description="Checkpoint this often, and on stopping. Unless it is set, small weights are "
        "also saved at early and at evaluated steps.",
    )
    save_total_limit: int = Field(2, ge=1, description="The newest checkpoints that are kept.")
    save_history_gib: float = Field(
        10,
        ge=0,
        le=1e9,
        description="Disk for older checkpoints, spread over the run. If `save_total_limit` is "
        "set, the default is 0.",
    )
    save_best: bool = Field(True, description="Keep the weights with the best held-out reward.")
    save_each_epoch: bool = Field(
        False, description="Also checkpoint as each epoch ends, and keep all of those."
    )
    max_skipped_steps: int = Field(
        10, ge=1, description="End the run after this many skipped steps in a row."
    )
    max_logprob_gap: float | None = Field(
        None,
        gt=0,
        description="The largest mean gap allowed between sampler and learner. "
        "Unset: 0.001 in float32, 0.25 in bfloat16.",
    )

    @model_validator(mode="before")
    @classmethod
    def _a_limit_caps_the_disk(cls, values: object) -> object:
        if isinstance(values, dict) and "save_total_limit" in values:
            return {"save_history_gib": 0} | values
        return values

    @property
    def history_bytes(self) -> int:
        return int(self.save_history_gib * 2**30)

    @property
    def updates_per_step(self) -> int:
        return self.mini_batches * self.num_iterations
