"""Rollbook's settings, in vLLM's terms."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.models.settings import ModelSettings, with_window
from rollbook_core.models.vision.families import family_of
from rollbook_sampler.engines.vllm import UNBUDGETED_SHARE
from rollbook_sampler.engines.vllm.adapters import lora_arguments
from rollbook_sampler.settings import SamplerSettings

_RESERVED_ARGS = (
    "worker_extension_cls",
    "trust_remote_code",
    "max_lora_rank",
    "mm_device_do_normalize",
    "enable_return_routed_experts",
    "structured_outputs_config",
)
# The sampler waits for a probe's score, so it goes before rollouts, which have 0.
PROBE_PRIORITY = -1


def engine_arguments(
    folder: Path, model: ModelSettings, sampler: SamplerSettings, *, on_cpu: bool
) -> dict[str, object]:
    """Return the fields of `AsyncEngineArgs`. Prefix caching is on wherever a model allows it."""
    half = model.torch_dtype == "bfloat16" or (model.torch_dtype == "auto" and not on_cpu)
    arguments: dict[str, object] = {
        "model": str(folder),
        "dtype": "bfloat16" if half else "float32",
        "trust_remote_code": model.trust_remote_code,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "tensor_parallel_size": sampler.inf_tp_size,
        "enable_expert_parallel": sampler.inf_ep_size > 1,
        "gpu_memory_utilization": sampler.inf_mem_ratio or UNBUDGETED_SHARE,
        # Left to choose inside an actor, vLLM would ask Ray for GPUs that the actor already holds.
        "distributed_executor_backend": "mp" if sampler.inf_tp_size > 1 else "uni",
        "worker_extension_cls": f"{__package__}.worker.Extension",
        "scheduling_policy": "priority",  # among equals it is first come, first served
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if sampler.max_concurrent_rollouts:
        # A group starts whole even if it is larger than the limit. One more is for the probe.
        arguments["max_num_seqs"] = (
            max(sampler.max_concurrent_rollouts, sampler.num_generations) + 1
        )
    if family_of(folder):
        # Its processor is not used, and it would silently normalise our pixels a second time.
        arguments |= {"mm_processor_cache_gb": 0, "mm_device_do_normalize": False}
    if model.slide_window:
        arguments["hf_overrides"] = partial(with_window, length=model.sliding_window_length)
    if lora := lora_arguments(folder, model, on_cpu=on_cpu):
        if not half and not on_cpu:
            raise ConfigError(
                "model.torch_dtype: vLLM's LoRA kernels cannot run float32 on a GPU. "
                "Use bfloat16, or sampler.engine=transformers."
            )
        arguments |= lora
    elif not on_cpu and not model.use_peft:
        arguments["moe_backend"] = "triton"  # the others repack experts, which no patch can follow
    if on_cpu:
        if sampler.inf_ep_size > 1:  # its kernel crashes on another rank's experts
            raise ConfigError("sampler.inf_ep_size: vLLM spreads experts only over GPUs. Set 1.")
        # Prompts are shared in whole blocks, and the default of 128 exceeds many a prompt.
        arguments |= {"enforce_eager": True, "block_size": 32}
        if sampler.inf_mem_ratio is None:
            arguments["kv_cache_memory_bytes"] = 1 << 30  # not half of the machine's memory
    return arguments | sampler.vllm_args


def check_vllm_args(sampler: SamplerSettings, known: Collection[str]) -> None:
    for key in sampler.vllm_args:
        if key in _RESERVED_ARGS:
            raise ConfigError(f"sampler.vllm_args.{key} is set by Rollbook. Remove it.")
        if key not in known:
            raise ConfigError(
                f"sampler.vllm_args.{key} is not an engine argument of the installed vLLM."
                f"{did_you_mean(key, known)}"
            )


def longest_sequence(sampler: SamplerSettings, context: int) -> int:
    if sampler.max_prompt_tokens is None:
        return context
    # vLLM scores a sequence only as a prompt, which must leave room for one more token.
    return min(context, sampler.max_prompt_tokens + sampler.max_new_tokens + 1)
