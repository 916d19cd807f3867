"""Starting and stopping vLLM's processes, on this machine alone and in silence."""

import asyncio
import dataclasses
import logging
import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from pydantic import ValidationError

from rollbook_core.errors import ConfigError, ModelError, RunError, first_line
from rollbook_core.models.causal_lm import load_config
from rollbook_core.models.experts import count_experts
from rollbook_core.models.settings import ModelSettings
from rollbook_sampler.engines.vllm.arguments import (
    check_vllm_args,
    engine_arguments,
    longest_sequence,
)
from rollbook_sampler.settings import SamplerSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.config import VllmConfig
    from vllm.v1.engine.async_llm import AsyncLLM

OWNER_VARIABLE = "ROLLBOOK_ENGINE_OWNER"
SCRATCH_VARIABLE = "ROLLBOOK_ENGINE_SCRATCH"
_FIXED = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # A replica never spans machines, whatever interface the cluster has chosen for the learner.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Forking a process that has threads can deadlock the child.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
_DEFAULTS = {"VLLM_LOGGING_LEVEL": "ERROR", "TRANSFORMERS_VERBOSITY": "error"}
# The cores are shared with the learner, and one worker needs no process of its own.
_CPU_DEFAULTS = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def launch(
    folder: Path, model: ModelSettings, sampler: SamplerSettings, scratch: Path
) -> "AsyncLLM":
    """Start vLLM. This blocks until the model is loaded."""
    if find_spec("vllm") is None:
        raise ConfigError(
            "sampler.engine: vLLM is not installed. Install Rollbook with its `vllm` extra, "
            "or set sampler.engine=transformers."
        )
    os.environ.update(_FIXED, **{OWNER_VARIABLE: str(os.getpid()), SCRATCH_VARIABLE: str(scratch)})
    _set_defaults(_DEFAULTS)
    # vLLM applies the level itself only once its config is built.
    logging.getLogger("vllm").setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"vllm\.")
    config = engine_config(folder, model, sampler)
    check_long_rope(config.model_config.hf_text_config, config.model_config.max_model_len)
    check_delta_nets(config.model_config.hf_text_config, config.model_config.dtype)

    from vllm.v1.engine.async_llm import AsyncLLM

    try:
        return AsyncLLM.from_vllm_config(config, disable_log_stats=True)
    except RuntimeError as error:
        raise ModelError(
            f"vLLM could not start {model.name}; its log above has the cause. If that is memory, "
            "set sampler.max_prompt_tokens, or change sampler.inf_mem_ratio or inf_tp_size."
        ) from error


async def shut_down(llm: "AsyncLLM") -> None:
    # vLLM itself would leave unfinished requests waiting for ever.
    llm.output_processor.propagate_error(RunError("The vLLM engine was closed."))
    if llm.output_handler:  # which would see the engine's process end, and log that as a crash
        llm.output_handler.cancel()
    await asyncio.to_thread(_stop_processes, llm)


def _stop_processes(llm: "AsyncLLM") -> None:
    llm.shutdown()
    # It kills a process that is slow to stop, but does not wait for it to free its memory.
    for process in llm.engine_core.resources.engine_manager.processes:
        process.join(30)
    # Its `__del__` shuts down again, which prints a traceback if Python is exiting by then.
    llm.shutdown = lambda: None


def engine_config(folder: Path, model: ModelSettings, sampler: SamplerSettings) -> "VllmConfig":
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.platforms import current_platform

    if current_platform.is_unspecified():
        raise ConfigError("sampler.engine: vLLM found no GPU. Set sampler.engine=transformers.")
    if on_cpu := current_platform.is_cpu():
        _set_defaults(_CPU_DEFAULTS)
    check_vllm_args(sampler, [field.name for field in dataclasses.fields(AsyncEngineArgs)])
    fields = engine_arguments(folder, model, sampler, on_cpu=on_cpu)
    cannot_record = None
    if model.routing_replay and count_experts(load_config(folder, model)):
        try:
            return _config_from(fields | {"enable_return_routed_experts": True}, sampler)
        except (ValueError, TypeError) as error:
            cannot_record = _reason(error)
    try:
        config = _config_from(fields, sampler)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"vLLM refused {model.name} as configured: {_reason(error)}") from error
    if cannot_record:
        logging.getLogger(__name__).warning(
            "Training without routing replay, as vLLM cannot record experts here (%s). "
            "Set sampler.engine=transformers to have it, or model.routing_replay to false.",
            cannot_record,
        )
    return config


def check_long_rope(config: "PreTrainedConfig", max_model_len: int) -> None:
    """vLLM takes the long factors at every length if any sequence may outgrow the short ones."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope" or rope["short_factor"] == rope["long_factor"]:
        return
    if max_model_len > (switch := rope["original_max_position_embeddings"]):
        raise ConfigError(
            f"sampler.vllm_args.max_model_len: above {switch:,}, vLLM scales the positions of "
            "short sequences as this model does only for long ones, so the learner would disagree. "
            "Lower it, or set sampler.engine=transformers. To train with the long scaling "
            "throughout, copy long_factor to short_factor in the model's config.json."
        )


def check_delta_nets(config: "PreTrainedConfig", dtype: torch.dtype) -> None:
    """vLLM would start, and then die at its first request."""
    if dtype == torch.float32 and hasattr(config, "linear_num_value_heads"):
        raise ConfigError(
            "model.torch_dtype: vLLM cannot run this model's linear attention in float32. "
            "Set it to bfloat16, or sampler.engine=transformers."
        )


def _config_from(fields: dict[str, object], sampler: SamplerSettings) -> "VllmConfig":
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    arguments = AsyncEngineArgs(**fields)
    arguments.structured_outputs_config.backend = "guidance"  # whose masks are what is stored
    if arguments.max_model_len is None and sampler.max_prompt_tokens is not None:
        context = arguments.create_model_config().max_model_len
        arguments.max_model_len = longest_sequence(sampler, context)
    # As for offline batches, which sets the tokens of a step by the GPU: 8,192 or 16,384.
    return arguments.create_engine_config(UsageContext.LLM_CLASS)


def _reason(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return first_line(error)
    return "; ".join(": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
