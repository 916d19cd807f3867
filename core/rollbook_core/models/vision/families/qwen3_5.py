"""Qwen3.5: Qwen3-VL's pictures, with one merger, before a decoder with linear attention."""

from rollbook_core.models.vision.families.qwen import Qwen3


class Qwen35(Qwen3):
    name = "Qwen3.5"
    model_types = ("qwen3_5", "qwen3_5_moe")
