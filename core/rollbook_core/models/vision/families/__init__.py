"""What differs between vision-language models, in one small adapter for each family."""

import json
from pathlib import Path

from rollbook_core.models.vision.families.base import Family
from rollbook_core.models.vision.families.qwen import Qwen3, Qwen25
from rollbook_core.models.vision.families.smolvlm import SmolVlm

__all__ = ["BY_MODEL_TYPE", "NAMES", "Family", "family_name", "family_of"]

NAMES = "Qwen2.5-VL, Qwen3-VL or SmolVLM"
BY_MODEL_TYPE: dict[str, type[Family]] = {
    "qwen2_5_vl": Qwen25,
    "qwen3_vl": Qwen3,
    "qwen3_vl_moe": Qwen3,
    "idefics3": SmolVlm,
}


def family_of(folder: Path) -> Family | None:
    """Return the adapter for the model in a folder; None if it is taken to read text alone."""
    kind = BY_MODEL_TYPE.get(json.loads((folder / "config.json").read_bytes()).get("model_type"))
    return kind(folder) if kind else None


def family_name(folder: Path) -> str | None:
    """Equal for models that can be shown the same stored pictures."""
    family = family_of(folder)
    return family.name if family else None
