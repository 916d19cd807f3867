"""The `sampler` section of the config."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rollbook_sampler.rollouts.agent.settings import EpisodeSettings

VLLM_OPTIONS = ("inf_tp_size", "inf_ep_size", "inf_mem_ratio", "vllm_args")
# Rollbook's log-probs and weight updates are right only under its own values of these.
_RESERVED_VLLM_ARGS = {
    "model",
    "dtype",
    "logprobs_mode",
    "generation_config",
    "override_generation_config",
    "enable_lora",
    "tensor_parallel_size",
    "enable_expert_parallel",
    "gpu_memory_utilization",
}


class SamplerSettings(EpisodeSettings):
    enable_sampling: bool = Field(
        True, description="False trains on a chat file or on stored trajectories instead."
    )
    engine: Literal["auto", "transformers", "vllm"] = Field(
        "auto", description="`auto` is vLLM on a GPU, if it is installed, else Transformers."
    )
    replicas: int = Field(1, ge=1, description="Sampler actors, each with its own engine.")
    num_generations: int = Field(8, ge=1, description="Rollouts of each training task.")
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
    prefix_cache_gib: float | None = Field(
        None,
        ge=0,
        description="Transformers: memory for what earlier turns computed. "
        "Unset: 1 for episodes, else 0.",
    )
    cuda_graphs: bool = Field(
        True, description="Transformers on a GPU: replay decode steps as CUDA graphs."
    )
    inf_tp_size: int = Field(1, ge=1, description="vLLM: GPUs in a replica (tensor parallel).")
    inf_ep_size: int = Field(1, ge=1, description="vLLM: 1, or `inf_tp_size` to spread experts.")
    inf_mem_ratio: float = Field(0.5, gt=0, lt=1, description="vLLM: its share of GPU memory.")
    vllm_args: dict[str, bool | int | float | str] = Field(
        {}, description="vLLM: further engine arguments, such as `enforce_eager`."
    )

    @property
    def prefix_cache_bytes(self) -> int:
        gib = self.is_multi_turn if self.prefix_cache_gib is None else self.prefix_cache_gib
        return int(gib * 2**30)

    def for_hardware(self, *, has_gpu: bool, has_vllm: bool) -> Self:
        """Return these settings with the choices left to the hardware filled in."""
        # Waiting for whole episodes would let one slow tool hold up the engine.
        swaps = has_gpu or self.is_multi_turn
        in_flight = swaps if self.update_in_flight is None else self.update_in_flight
        automatic = "vllm" if has_gpu and has_vllm else "transformers"
        choices = {
            "engine": automatic if self.engine == "auto" else self.engine,
            "update_in_flight": in_flight,
            "max_concurrent_rollouts": self.max_concurrent_rollouts or (256 if has_gpu else 64),
        }
        return self.model_copy(update=choices)

    @model_validator(mode="after")
    def _engine_options_fit(self) -> Self:
        if self.engine == "transformers":
            self.refuse_idle(VLLM_OPTIONS, "engine is vllm")
        if self.engine == "vllm":
            self.refuse_idle(["prefix_cache_gib"], "engine is transformers: vLLM has its own cache")
            self.refuse_idle(["cuda_graphs"], "engine is transformers: see vllm_args.enforce_eager")
        if self.outside_agents:
            self.refuse_idle(["remove_experience", "target_concurrency"], "outside_agents is false")
        if self.max_prompt_tokens and (self.context_margin or 0) >= self.max_prompt_tokens:
            raise ValueError("context_margin must be less than max_prompt_tokens.")
        if self.inf_ep_size not in (1, self.inf_tp_size):
            raise ValueError(
                f"inf_ep_size must be 1 or inf_tp_size ({self.inf_tp_size}): vLLM spreads "
                "experts over all of a replica's GPUs or not at all."
            )
        if reserved := sorted(_RESERVED_VLLM_ARGS & self.vllm_args.keys()):
            raise ValueError(f"vllm_args.{reserved[0]} is set by Rollbook. Remove it.")
        return self
