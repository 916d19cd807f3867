"""Turning on sliding-window attention, in the same way for Transformers and for vLLM."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def can_slide(config: "PreTrainedConfig") -> bool:
    return hasattr(config.get_text_config(), "use_sliding_window")


def with_window(config: "PreTrainedConfig", length: int) -> "PreTrainedConfig":
    """Change a model's config so that every layer of its decoder has the window."""
    if can_slide(config):  # vLLM first calls this with a blank config
        text = config.get_text_config()
        text.use_sliding_window, text.sliding_window, text.max_window_layers = True, length, 0
        text.layer_types = ["sliding_attention"] * text.num_hidden_layers
    return config
