"""The base of every config section, and the `model` section."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Return those of `keys` that differ from their defaults."""
        fields = type(self).model_fields
        return [
            key
            for key in keys
            if getattr(self, key) != fields[key].get_default(call_default_factory=True)
        ]

    def refuse_idle(self, keys: Iterable[str], unless: str) -> None:
        """Refuse options that would do nothing; `unless` says what would make them act."""
        if idle := self.changed(keys):
            raise ValueError(f"{idle[0]} has no effect unless {unless}. Remove it, or change that.")


class ModelSettings(Section):
    name: str = Field(min_length=1, description="A Hugging Face model id, or a folder.")
    revision: str | None = Field(None, description="A branch, tag or commit of a hub model.")
    trust_remote_code: bool = Field(False, description="Run the model's own Python code.")
    torch_dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Compute precision. `auto` is bfloat16 on a GPU, else float32."
    )
    use_peft: bool = Field(False, description="Train a LoRA adapter instead of all weights.")
    lora_r: int = Field(16, ge=1, description="The adapter's rank.")
    lora_alpha: float = Field(32, gt=0, description="The adapter is scaled by alpha / rank.")
    lora_target_modules: list[str] | Literal["all-linear"] = Field(
        "all-linear", description="Names of the layers to adapt."
    )

    @model_validator(mode="after")
    def _lora_options_need_lora(self) -> Self:
        if not self.use_peft:
            self.refuse_idle(["lora_r", "lora_alpha", "lora_target_modules"], "use_peft is true")
        return self
