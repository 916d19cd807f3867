"""The vLLM engine, and its config keys.

launch.py starts vLLM with the arguments from arguments.py, and engine.py drives it. requests.py
translates prompts and replies, and weights.py loads versions. worker.py and cpu_backend.py run
inside vLLM's own processes.

The driver imports this file, so it imports nothing heavy. vLLM itself is imported only once
`launch` has set the variables that it reads.
"""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from rollbook_core.config import Section
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_sampler.engines import Backend, Engine, MemoryBudget

if TYPE_CHECKING:
    from rollbook_sampler.settings import SamplerSettings

# Rollbook's log-probs and weight updates are right only under its own values of these.
_RESERVED_ARGS = {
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
UNBUDGETED_SHARE = 0.5  # of the memory, for an engine that is started with no budget


class VllmOptions(Section):
    inf_tp_size: int = Field(1, ge=1, description="vLLM: GPUs in a replica (tensor parallel).")
    inf_ep_size: int = Field(1, ge=1, description="vLLM: 1, or `inf_tp_size` to spread experts.")
    inf_mem_ratio: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="vLLM: a replica's share of its GPU's memory. Unset: 0.85, or what the "
        "workers that share the GPU leave.",
    )
    vllm_args: dict[str, bool | int | float | str] = Field(
        {}, description="vLLM: further engine arguments, such as `enforce_eager`."
    )

    @model_validator(mode="after")
    def _vllm_can_use_them(self) -> Self:
        if self.inf_ep_size not in (1, self.inf_tp_size):
            raise ValueError(
                f"inf_ep_size must be 1 or inf_tp_size ({self.inf_tp_size}): vLLM spreads "
                "experts over all of a replica's GPUs or not at all."
            )
        if reserved := sorted(_RESERVED_ARGS & self.vllm_args.keys()):
            raise ValueError(f"vllm_args.{reserved[0]} is set by Rollbook. Remove it.")
        return self


class VllmBackend(Backend):
    name, title, package, options = "vllm", "vLLM", "vllm", VllmOptions
    reserves_memory = True

    def why_unsuitable(self, *, has_gpu: bool) -> str | None:
        if not has_gpu:
            return "there is no GPU here"
        return None if importlib.util.find_spec("vllm") else "vLLM is not installed"

    def within(self, sampler: "SamplerSettings", budget: MemoryBudget) -> "SamplerSettings":
        arguments: dict[str, object] = {"enable_sleep_mode": True} if budget.sleeps else {}
        if budget.cache_bytes:
            # Left to itself, vLLM would count what other processes allocate as its own. With this,
            # its share is only the memory that must be free when it starts.
            arguments["kv_cache_memory_bytes"] = budget.cache_bytes
        changes = {"inf_mem_ratio": budget.share, "vllm_args": arguments | sampler.vllm_args}
        return sampler.model_copy(update=changes)

    async def start(
        self,
        folder: Path,
        model: ModelSettings,
        sampler: "SamplerSettings",
        read: Read = no_blobs,
        *,
        alone: bool = True,
    ) -> Engine:
        from rollbook_sampler.engines.vllm.engine import VllmEngine

        if not alone:
            share = sampler.inf_mem_ratio or UNBUDGETED_SHARE
            sampler = sampler.model_copy(update={"inf_mem_ratio": share / 2})
        return await VllmEngine.start(folder, model, sampler, read)
