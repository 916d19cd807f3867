"""The `model` section, and what its keys mean to a chat template and to a model's config."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from rollbook_core.config import Section

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

LORA_OPTIONS = ("lora_r", "lora_alpha", "lora_target_modules", "use_rslora", "use_dora")
WINDOW_OPTIONS = ("slide_window", "sliding_window_length")
VISION_OPTIONS = ("min_pixels", "max_pixels", "freeze_vision_modules", "fix_vit")
# Arguments of `apply_chat_template` and of its renderer, which no template would receive.
_RESERVED_TEMPLATE_KWARGS = {
    *("self", "conversation", "conversations", "messages", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens", "tokenize"),
    *("padding", "truncation", "max_length", "tokenizer_kwargs", "compiled_template"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "bos_token", "eos_token"),
}


def check_template_kwargs(names: Iterable[str]) -> None:
    """Raise ValueError for a key that would change how the template is applied."""
    if reserved := sorted(_RESERVED_TEMPLATE_KWARGS.intersection(names)):
        raise ValueError(
            f"{reserved[0]} is set by Rollbook, and is not a variable of the chat template. "
            "Remove it."
        )


class ModelSettings(Section):
    name: str = Field(min_length=1, description="A Hugging Face model id, or a folder.")
    revision: str | None = Field(None, description="A branch, tag or commit of a hub model.")
    trust_remote_code: bool = Field(False, description="Run the model's own Python code.")
    torch_dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="Compute precision. `auto` is bfloat16 on a GPU, and on a CPU that is faster "
        "in it for a LoRA run. Otherwise it is float32.",
    )
    use_peft: bool = Field(False, description="Train a LoRA adapter instead of all weights.")
    adapter: str | None = Field(
        None, min_length=1, description="A PEFT LoRA folder or hub id to go on training."
    )
    lora_r: int = Field(16, ge=1, description="The adapter's rank.")
    lora_alpha: float = Field(32, gt=0, description="The adapter is scaled by alpha / rank.")
    lora_target_modules: list[str] | Literal["all-linear"] = Field(
        "all-linear", description="Names of the layers to adapt."
    )
    use_rslora: bool = Field(False, description="Scale the adapter by alpha / √rank instead.")
    use_dora: bool = Field(False, description="Also train each adapted row's magnitude (DoRA).")
    slide_window: bool = Field(False, description="Sliding-window attention in a Qwen decoder.")
    sliding_window_length: int = Field(4096, ge=8, description="The window, in tokens.")
    routing_replay: bool = Field(
        True, description="Train a mixture of experts with the experts that the sampler chose."
    )
    min_pixels: int | None = Field(
        None, ge=1, le=2**25, description="Smaller images are enlarged. Unset: the model's own."
    )
    max_pixels: int | None = Field(
        None, ge=1, description="Larger images are shrunk. Unset: the model's own."
    )
    freeze_vision_modules: bool = Field(False, description="Train the language model alone.")
    fix_vit: bool = Field(False, description="Freeze the vision encoder, and train its merger.")
    feature_cache_gib: float = Field(
        0.5, ge=0, description="Memory in each worker for what the vision encoder has computed."
    )
    _text_part: bool = PrivateAttr(False)

    @property
    def text_part(self) -> bool:
        """Whether the run's stored weights are named as in the model's text part alone."""
        return self._text_part

    def with_text_part(self, text_part: bool) -> Self:
        copy = self.model_copy()
        copy._text_part = text_part
        return copy

    @model_validator(mode="after")
    def _options_can_act(self) -> Self:
        if not (self.use_peft or self.adapter):
            self.refuse_idle(LORA_OPTIONS, "use_peft is true")
        if not self.slide_window:
            self.refuse_idle(["sliding_window_length"], "slide_window is true")
        if self.freeze_vision_modules:
            self.refuse_idle(["fix_vit"], "freeze_vision_modules is false")
        if self.min_pixels and self.max_pixels and self.min_pixels > self.max_pixels:
            raise ValueError("min_pixels cannot exceed max_pixels.")
        return self


def can_slide(config: "PreTrainedConfig") -> bool:
    return hasattr(config.get_text_config(), "use_sliding_window")


def with_window(config: "PreTrainedConfig", length: int) -> "PreTrainedConfig":
    """Change a model's config so that every layer of its decoder has the window."""
    if can_slide(config):  # vLLM first calls this with a blank config
        text = config.get_text_config()
        text.use_sliding_window, text.sliding_window, text.max_window_layers = True, length, 0
        text.layer_types = ["sliding_attention"] * text.num_hidden_layers
    return config
