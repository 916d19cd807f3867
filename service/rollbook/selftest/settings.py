"""Settings for the checks, as plain objects.

The config's sections are pydantic models, and a machine with only torch, Transformers and PEFT may
lack pydantic. Engines only read their settings, so the checks give them objects with the same
attributes. A test holds those to the real sections.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

from rollbook_learner.engines.strategies import Fsdp

if TYPE_CHECKING:
    from rollbook_core.models.settings import ModelSettings
    from rollbook_learner.settings import LearnerSettings

# Adam's usual epsilon would turn the rounding of a tiny gradient into part of a step.
ADAM = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-2, "weight_decay": 0.0}
LEARNING_RATE = 1e-3


def model_keys(folder: Path, dtype: str, *, lora: bool = False) -> dict[str, object]:
    adapter = {"lora_r": 8, "lora_alpha": 16} if lora else {}
    return {"name": str(folder), "torch_dtype": dtype, "use_peft": lora, **adapter}


def model_settings(folder: Path, dtype: str, *, lora: bool = False) -> "ModelSettings":
    defaults = {
        "revision": None,
        "adapter": None,
        "lora_target_modules": "all-linear",
        "routing_replay": True,
    }
    off = ("trust_remote_code", "slide_window", "use_rslora", "use_dora", "text_part")
    keys = defaults | dict.fromkeys(off, False) | model_keys(folder, dtype, lora=lora)
    return cast("ModelSettings", SimpleNamespace(**keys))


def learner_settings(
    ranks: int = 1, *, saves_memory: bool = False, **layout: int
) -> "LearnerSettings":
    """`layout` has the sizes that are not 1, or else a `zero_stage`."""
    keys = ADAM | {"learning_rate": LEARNING_RATE, "gradient_checkpointing": saves_memory}
    if "zero_stage" in layout:  # DeepSpeed brings pydantic
        from rollbook_learner.settings import LearnerSettings

        zero = {"strategy": "deepspeed", "ranks": ranks}
        return LearnerSettings.model_validate(keys | layout | zero)
    sizes = {f"{kind}_size": layout.get(f"{kind}_size", 1) for kind in ("tp", "pp", "ep", "cp")}
    sizes["dp_size"] = ranks // (split := max(sizes.values()))
    found = SimpleNamespace(**keys, **sizes, splits_model=split > 1, sharding=Fsdp())
    return cast("LearnerSettings", found)
