"""Which of a vision-language model's modules are trained."""

from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import Family


def frozen_modules(family: Family | None, settings: ModelSettings) -> str | None:
    """Return a pattern that matches the whole name of each module or weight to leave alone."""
    if family is None:
        return None
    if settings.freeze_vision_modules:
        return rf"{family.tower}\..*"
    return rf"(?!{family.mergers}\.){family.tower}\..*" if settings.fix_vit else None
