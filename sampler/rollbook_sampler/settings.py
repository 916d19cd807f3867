"""The `sampler` section of the config."""

from typing import Self

from pydantic import Field, model_validator

from rollbook_sampler.engines import Backend
from rollbook_sampler.engines.registry import EngineSettings
from rollbook_sampler.rollouts.agent.settings import EpisodeSettings


class SamplerSettings(EpisodeSettings, EngineSettings):
    enable_sampling: bool = Field(
        True, description="False trains on a chat file or on stored trajectories instead."
    )
    replicas: int = Field(1, ge=1, description="Sampler processes, each with its own engine.")
    num_generations: int = Field(8, ge=1, description="Rollouts of each training task.")
    num_generations_eval: int = Field(
        1, ge=1, description="Rollouts of each held-out task, and the largest k of pass@k."
    )
    max_new_tokens: int = Field(256, ge=1, description="The longest reply.")
    max_prompt_tokens: int | None = Field(
        None,
        ge=1,
        description="Longer prompts are skipped, and no episode's context outgrows it. "
        "Unset: what the model allows.",
    )
    remove_experience: bool = Field(
        False, description="Train without what follows `<EXPERIENCE>` in the prompt."
    )
    temperature: float = Field(1.0, ge=0.01, description="Divides the logits.")
    eval_temperature: float | None = Field(
        None, ge=0, description="For evaluation; 0 is greedy. Unset: as in training."
    )
    top_p: float = Field(1.0, gt=0, le=1, description="Keep the likeliest tokens up to this mass.")
    top_k: int = Field(0, ge=0, description="Keep this many tokens; 0 keeps all.")
    min_p: float = Field(0.0, ge=0, le=1, description="Cut tokens below this share of the best.")
    presence_penalty: float = Field(0.0, ge=-2, le=2, description="For tokens already sampled.")
    frequency_penalty: float = Field(0.0, ge=-2, le=2, description="For each time they were.")
    repetition_penalty: float = Field(1.0, gt=0, description="For prompt and sampled tokens.")
    stop_tokens: list[int | str] = Field(
        [], description="Ids or texts of single tokens that end a completion, besides EOS."
    )
    top_logprobs: int = Field(0, ge=0, le=20, description="Alternatives stored for each token.")
    max_staleness: int = Field(
        2, ge=0, description="Versions a trained token may lag. 0 is synchronous and on-policy."
    )
    max_concurrent_rollouts: int | None = Field(
        None, ge=1, description="In flight in a replica. Unset: 256 on a GPU, 64 on a CPU."
    )
    target_concurrency: int | None = Field(
        None, ge=1, description="Start rollouts only while the engine has fewer requests than this."
    )
    update_in_flight: bool | None = Field(
        None,
        description="Swap weights under running rollouts, or finish them first. "
        "Unset: swap, except for single turns on a CPU.",
    )

    def for_hardware(self, *, backend: Backend, has_gpu: bool) -> Self:
        """Return these settings with the choices left to the hardware filled in."""
        # Waiting for whole episodes would let one slow tool hold up the engine.
        swaps = has_gpu or self.is_multi_turn
        in_flight = swaps if self.update_in_flight is None else self.update_in_flight
        choices = {
            "engine": backend.name,
            "update_in_flight": in_flight,
            "max_concurrent_rollouts": self.max_concurrent_rollouts
            or max(256 if has_gpu else 64, self.num_generations_eval),
        }
        return self.model_copy(update=choices)

    @model_validator(mode="after")
    def _options_fit(self) -> Self:
        if self.outside_agents:
            self.refuse_idle(["remove_experience", "target_concurrency"], "outside_agents is false")
        if self.eval_temperature == 0 or self.top_k == 1 or self.min_p == 1:
            unless = "evaluation samples: with greedy decoding, a task's rollouts are all the same"
            self.refuse_idle(["num_generations_eval"], unless)
        if (self.max_concurrent_rollouts or self.num_generations_eval) < self.num_generations_eval:
            raise ValueError("max_concurrent_rollouts must be at least num_generations_eval.")
        if self.max_prompt_tokens and (self.context_margin or 0) >= self.max_prompt_tokens:
            raise ValueError("context_margin must be less than max_prompt_tokens.")
        return self
