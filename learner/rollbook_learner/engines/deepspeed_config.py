"""DeepSpeed's config, from the `learner` section or from a user's JSON file."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook_core.errors import ConfigError

if TYPE_CHECKING:
    from rollbook_learner.settings import LearnerSettings

_BATCH = "learner.groups_per_step and learner.micro_batch_tokens"
# Keys whose values are Rollbook's to choose, and what sets each.
_OURS = {
    "train_batch_size": _BATCH,
    "train_micro_batch_size_per_gpu": _BATCH,
    "gradient_accumulation_steps": _BATCH,
    "gradient_clipping": "learner.max_grad_norm",
    "optimizer": "learner.learning_rate, weight_decay, adam_beta1, adam_beta2 and adam_epsilon",
    "scheduler": "learner.lr_scheduler_type and learner.warmup_steps",
    "bf16": "model.torch_dtype",
    "fp16": "model.torch_dtype",
    "activation_checkpointing": "learner.gradient_checkpointing",
}
_PASSED_ON = (
    *("zero_optimization", "communication_data_type", "aio", "comms_logger", "memory_breakdown"),
    *("steps_per_print", "wall_clock_breakdown", "zero_allow_untested_optimizer"),
    "zero_force_ds_cpu_optimizer",
)
_CHANGE_THE_RESULT = ("zero_quantized", "zeropp_loco", "zenflow", "mics_")


def engine_config(settings: "LearnerSettings", *, bfloat16: bool) -> dict[str, Any]:
    given = users_config(settings)
    zero = given["zero_optimization"]
    # For stage 1 this would select another optimizer, with no guard against a bad gradient.
    accumulates = {"data_types": {"grad_accum_dtype": "fp32"}} if zero["stage"] > 1 else {}
    return {
        "communication_data_type": "fp32",
        **given,
        **accumulates,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": bfloat16, "check_grad_overflow": True},
        "zero_force_ds_cpu_optimizer": False,
    }


def users_config(settings: "LearnerSettings") -> dict[str, Any]:
    """Return what the user has chosen, with "auto" values left to DeepSpeed's defaults."""
    if settings.deepspeed is None:
        offloads = settings.changed(["offload_optimizer", "offload_param"])
        devices = {key: {"device": "cpu"} for key in offloads}
        return {"zero_optimization": {"stage": settings.zero_stage, **devices}}
    from rollbook_core.json_file import read_json

    where = f"learner.deepspeed: {settings.deepspeed}"
    example = '{"zero_optimization": {"stage": 3}}'
    content = _without_auto(read_json(Path(settings.deepspeed).expanduser(), where, example))
    zero = content.get("zero_optimization") if isinstance(content, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") not in (1, 2, 3):
        raise ConfigError(f"{where} must set zero_optimization.stage to 1, 2 or 3: {example}.")
    for key, value in content.items():
        if key in _OURS and not _leaves_it_to_us(key, value, settings):
            raise ConfigError(
                f'{where} sets {key}. Remove it or write "auto", and use {_OURS[key]}.'
            )
        if key not in (*_OURS, *_PASSED_ON):
            raise ConfigError(f"{where}: {key} is not supported. Remove it.")
    for key, value in zero.items():
        if key.startswith(_CHANGE_THE_RESULT) and value:
            raise ConfigError(f"{where}: zero_optimization.{key} is not supported. Remove it.")
        if isinstance(value, dict) and value.get("device") == "nvme":
            raise ConfigError(f'{where}: zero_optimization.{key} supports "cpu", not "nvme".')
    return {key: value for key, value in content.items() if key in _PASSED_ON}


def _leaves_it_to_us(key: str, value: object, settings: "LearnerSettings") -> bool:
    if not isinstance(value, dict):
        return key == "gradient_clipping" and value == (settings.max_grad_norm or 0)
    if key in ("bf16", "fp16"):
        return "enabled" not in value or (key == "fp16" and not value["enabled"])
    is_adam = key == "scheduler" or str(value.get("type")).lower() in ("adam", "adamw")
    return key != "activation_checkpointing" and is_adam and not value.get("params")


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(each) for key, each in value.items() if each != "auto"}
