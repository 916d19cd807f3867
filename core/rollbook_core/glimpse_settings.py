"""The keys of `model.glimpse`."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from rollbook_core.config import Section

Layers = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=256)]
Anchor = Literal["tl", "tr", "bl", "br"]
FOR_TRAINING_ROLLOUTS = ("gen_mask_usage_ratio", "gen_mask_max_ratio", "max_seq_length")
SELECTION = ("reduce_threshold", "min_remain_num", "anchor_positions")
_OF_A_LEARNT_FUSER = (
    *("attn_fuse_size", "attn_fuse_num_heads", "attn_fuse_hidden_act", "attn_fuse_global"),
    *("selected_visual_layers", "visual_cond_size", "deep_supervision", "use_attention_logits"),
)


class Design(Section):
    """What a predictor is made of. It is saved with the weights."""

    reduce_layer: int | None = Field(None, ge=0)
    selected_layers: Layers | None = None
    use_attention_logits: bool = True
    le_layers: Layers | None = None
    le_length: int = Field(1, ge=1, le=64)
    le_norm_type: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    attn_fuse_type: Literal["AttnFuserV1", "AttnFuserV2", "AttnFuserDummy"] = "AttnFuserV1"
    attn_fuse_size: int = Field(256, ge=4, le=4096)
    attn_fuse_num_heads: int = Field(4, ge=1)
    attn_fuse_hidden_act: Literal["silu", "gelu", "relu"] = "silu"
    attn_fuse_global: bool = True
    selected_visual_layers: Layers | None = None
    visual_cond_size: int = Field(512, ge=4, le=4096)
    deep_supervision: bool = False

    @property
    def condition_size(self) -> int:
        return self.visual_cond_size if self.attn_fuse_type == "AttnFuserV1" else 0

    @field_validator("selected_layers", "le_layers", "selected_visual_layers")
    @classmethod
    def _each_once(cls, layers: list[int] | None) -> list[int] | None:
        if layers and len(set(layers)) < len(layers):
            raise ValueError("a layer is listed twice.")
        return layers

    @model_validator(mode="after")
    def _can_be_built(self) -> Self:
        if self.le_layers and 0 not in self.le_layers:
            raise ValueError("le_layers must have 0, where the glimpse tokens enter.")
        if self.attn_fuse_type == "AttnFuserDummy":
            self.refuse_idle(_OF_A_LEARNT_FUSER, "attn_fuse_type is AttnFuserV1 or AttnFuserV2")
        if self.attn_fuse_type == "AttnFuserV2":
            self.refuse_idle(["visual_cond_size"], "attn_fuse_type is AttnFuserV1")
        heads, joint = self.attn_fuse_num_heads, self.attn_fuse_size + self.condition_size
        if self.attn_fuse_size % heads or joint % (4 * heads):
            raise ValueError(
                f"attn_fuse_num_heads = {heads} must divide attn_fuse_size, and split the "
                f"queries' width of {joint} into multiples of 4, for rotary positions."
            )
        return self


class GlimpseSettings(Design):
    load_new_modules: str | None = Field(None, min_length=1)
    le_dropout_prob: float = Field(0.1, ge=0, lt=1)
    reduce_threshold: float = Field(0.5, ge=0, le=1)
    max_remain_ratio: float | None = Field(None, gt=0, le=1)
    min_remain_num: int = Field(1, ge=0)
    anchor_positions: list[Anchor] = []  # noqa: RUF012 - Pydantic copies it
    gen_mask_usage_ratio: float = Field(0.0, ge=0, le=1)
    gen_mask_max_ratio: float | None = Field(None, gt=0, le=1)
    max_seq_length: int | None = Field(None, ge=2)

    @model_validator(mode="after")
    def _has_one_design(self) -> Self:
        if self.load_new_modules:
            unless = "load_new_modules is unset: a saved predictor has its own"
            self.refuse_idle(Design.model_fields, unless)
        return self
