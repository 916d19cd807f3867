"""Rollbook's settings, in vLLM's terms."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.models.settings import ModelSettings, with_window
from rollbook_core.models.vision.families import family_of
from rollbook_sampler.settings import SamplerSettings

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_RESERVED_ARGS = (
    "worker_extension_cls",
    "trust_remote_code",
    "max_lora_rank",
    "mm_device_do_normalize",
)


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
        "gpu_memory_utilization": sampler.inf_mem_ratio,
        # Left to choose inside an actor, vLLM would ask Ray for GPUs that the actor already holds.
        "distributed_executor_backend": "mp" if sampler.inf_tp_size > 1 else "uni",
        "worker_extension_cls": f"{__package__}.worker.Extension",
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
    }
    if sampler.max_concurrent_rollouts:
        arguments["max_num_seqs"] = sampler.max_concurrent_rollouts
    if family_of(folder):
        # Its processor is not used, and it would silently normalise our pixels a second time.
        arguments |= {"mm_processor_cache_gb": 0, "mm_device_do_normalize": False}
    if model.slide_window:
        arguments["hf_overrides"] = partial(with_window, length=model.sliding_window_length)
    if serves_adapter(folder, model):
        if not half and not on_cpu:
            raise ConfigError(
                "model.torch_dtype: vLLM's LoRA kernels cannot run float32 on a GPU. "
                "Use bfloat16, or sampler.engine=transformers."
            )
        # The second slot is for requests that finish on the adapter they began with.
        arguments |= {"enable_lora": True, "max_lora_rank": _lora_rank(model), "max_loras": 2}
    if on_cpu:
        if sampler.inf_ep_size > 1:  # its kernel crashes on another rank's experts
            raise ConfigError("sampler.inf_ep_size: vLLM spreads experts only over GPUs. Set 1.")
        # Prompts are shared in whole blocks, and the default of 128 exceeds many a prompt.
        arguments |= {"enforce_eager": True, "block_size": 32}
        if not sampler.changed(["inf_mem_ratio"]):
            arguments["kv_cache_memory_bytes"] = 1 << 30  # not half of the machine's memory
    return arguments | sampler.vllm_args


def serves_adapter(folder: Path, model: ModelSettings) -> bool:
    """vLLM has no DoRA, and would silently leave out an adapter's vision layers."""
    adapts_vision = family_of(folder) is not None and not model.freeze_vision_modules
    return model.use_peft and not model.use_dora and not adapts_vision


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


def _lora_rank(model: ModelSettings) -> int:
    if model.lora_r > _LORA_RANKS[-1]:
        raise ConfigError(f"model.lora_r: vLLM serves ranks up to {_LORA_RANKS[-1]}.")
    return next(rank for rank in _LORA_RANKS if rank >= model.lora_r)
