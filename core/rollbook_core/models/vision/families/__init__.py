"""What differs between vision-language models, in one adapter for each family.

To add a family, subclass `Family` (base.py) in a file of its own and list the class in `FAMILIES`.
tests/core/models/vision/test_families.py then compares it with Transformers' own processor and
model, once tests/support/vision.py can build a tiny one. A text-only model needs no adapter.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from rollbook_core.models.vision.families.base import Family
from rollbook_core.models.vision.families.gemma import Gemma3
from rollbook_core.models.vision.families.minicpm import MiniCpmV
from rollbook_core.models.vision.families.qwen import Qwen3, Qwen25
from rollbook_core.models.vision.families.qwen3_5 import Qwen35
from rollbook_core.models.vision.families.smolvlm import SmolVlm
from rollbook_core.models.vision.families.smolvlm2 import SmolVlm2

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from rollbook_core.models.settings import ModelSettings

__all__ = [
    "BY_MODEL_TYPE",
    "FAMILIES",
    "NAMES",
    "Family",
    "family_name",
    "family_of",
    "frozen_modules",
]

FAMILIES: tuple[type[Family], ...] = (Qwen25, Qwen3, Qwen35, Gemma3, SmolVlm, SmolVlm2, MiniCpmV)

BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}
NAMES = f"{', '.join(family.name for family in FAMILIES[:-1])} or {FAMILIES[-1].name}"


def family_of(folder: Path) -> Family | None:
    """Return the adapter for the model in a folder; None if it is taken to read text alone."""
    kind = BY_MODEL_TYPE.get(json.loads((folder / "config.json").read_bytes()).get("model_type"))
    return kind(folder) if kind else None


def family_name(folder: Path) -> str | None:
    """Equal for models that can be shown the same stored pictures."""
    family = family_of(folder)
    return family.name if family else None


def frozen_modules(
    model: "PreTrainedModel", settings: "ModelSettings", family: Family | type[Family] | None
) -> str | None:
    """Return a pattern that matches the whole name of each module or weight not to train."""
    from rollbook_core.models.layers import unused_by_text

    return family.frozen_modules(settings) if family else unused_by_text(model)
