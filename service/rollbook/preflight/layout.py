"""Checking the learner's layout against the model, before any weight is downloaded."""

from pathlib import Path
from typing import TYPE_CHECKING

from rollbook.config import Config
from rollbook_core.errors import ConfigError, ModelError, first_line
from rollbook_core.models.experts import count_experts
from rollbook_core.models.settings import ModelSettings, with_window
from rollbook_learner.parallel.checks import check_layout

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from rollbook_learner.parallel.memory import Estimate


def check_learner(config: Config, model: ModelSettings) -> None:
    learner = config.learner
    learner.sharding.zero_config(learner)  # which refuses a bad DeepSpeed file
    for_experts = [f"learner.{key}" for key in learner.changed(["output_router_logits"])]
    for_experts += [f"model.{key}" for key in config.model.changed(["routing_replay"])]
    if not learner.is_distributed and not for_experts:
        return
    architecture = model_config(model)
    check_layout(learner, model, architecture)
    if for_experts and not count_experts(architecture):
        raise ConfigError(f"{for_experts[0]} has no effect: this model has no experts.")
    for key, name in config.objective.algorithm.frozen_models().items():
        if name and learner.is_distributed:
            frozen = ModelSettings(name=name, trust_remote_code=model.trust_remote_code)
            try:
                check_layout(learner, frozen, model_config(frozen))
            except (ConfigError, ModelError) as error:
                raise ConfigError(f"objective.{key} is spread like the policy: {error}") from None


def estimate(config: Config, *, on_gpu: bool) -> "Estimate":
    import torch

    from rollbook_core.models.causal_lm import compute_dtype
    from rollbook_learner.parallel.memory import Estimator

    model, objective = config.model, config.objective
    dtype = compute_dtype(model, torch.device("cuda" if on_gpu else "cpu"))
    # Under LoRA the starting model is there already, beneath the adapter.
    apart = [
        name
        for name in objective.algorithm.frozen_models().values()
        if name or model.adapter or not model.use_peft
    ]
    estimator = Estimator(model_config(model), model, config.learner, dtype, on_gpu=on_gpu)
    sampler, tokens = config.sampler, micro_batch_tokens(config, on_gpu=on_gpu)
    truncates = sampler.top_p < 1 or sampler.top_k > 0 or sampler.min_p > 0
    return estimator.estimate(tokens, len(apart), row=_longest_row(config), truncates=truncates)


def micro_batch_tokens(config: Config, *, on_gpu: bool) -> int:
    """Return the most that the config allows."""
    from rollbook_learner.packing import token_budget

    row = _longest_row(config)
    return max(row, token_budget(config.learner, "cuda" if on_gpu else "cpu", row))


def _longest_row(config: Config) -> int:
    """An unlimited prompt is taken to be short."""
    row = (config.sampler.max_prompt_tokens or 0) + config.sampler.max_new_tokens
    return min(row, config.learner.max_tokens or row)


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def model_config(model: ModelSettings) -> "PretrainedConfig":
    """Fetch config.json alone, and not even that if it is cached."""
    import transformers

    transformers.logging.set_verbosity_error()
    name = str(path) if (path := Path(model.name).expanduser()).exists() else model.name
    options = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    for only_cached in (True, False):
        try:
            architecture = transformers.AutoConfig.from_pretrained(
                name, local_files_only=only_cached, **options
            )
        except (OSError, ValueError) as error:
            cause = first_line(error)
        else:
            return (
                with_window(architecture, model.sliding_window_length)
                if model.slide_window
                else architecture
            )
    raise ModelError(f"model.name: cannot read the config of {model.name}: {cause}")
