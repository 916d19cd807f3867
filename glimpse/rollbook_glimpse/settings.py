"""The keys of `model.glimpse`, and those that it adds to `objective`."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from rollbook_core.config import Section
from rollbook_core.models.settings import ModelSettings
from rollbook_learner.objectives.settings import ObjectiveSettings

Layers = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=256)]
Anchor = Literal["tl", "tr", "bl", "br"]
FOR_TRAINING_ROLLOUTS = ("gen_mask_usage_ratio", "gen_mask_max_ratio", "max_seq_length")
SELECTION = ("reduce_threshold", "min_remain_num", "anchor_positions")
_MASK_LOSS = ("loc_dice_weight", "loc_bce_weight")
BOX_LOSS_OPTIONS = ("loc_loss_class", *_MASK_LOSS)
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


class GlimpseModelSettings(ModelSettings):
    glimpse: GlimpseSettings | None = Field(
        None, description="Prune visual tokens. Its keys are in [glimpse.md](glimpse.md)."
    )


class GlimpseObjectiveSettings(ObjectiveSettings):
    loc_weight: float | None = Field(
        None, ge=0, description="Pruning: of the box loss. Unset: 1 for CrossEntropy, else 0."
    )
    le_weight: float | None = Field(
        None, ge=0, description="Pruning: of the answer loss. Unset: likewise."
    )
    loc_loss_class: Literal["MaskLoss", "DiceLoss", "BCELoss"] = Field(
        "MaskLoss", description="Pruning: the box loss. `MaskLoss` adds the other two."
    )
    loc_dice_weight: float = Field(1.0, ge=0, description="Pruning: Dice's weight in `MaskLoss`.")
    loc_bce_weight: float = Field(0.1, ge=0, description="Pruning: BCE's weight in `MaskLoss`.")

    @property
    def predictor_weights(self) -> tuple[float, float]:
        """Those of the box loss and of the answer loss."""
        default = 1.0 if self.loss == "CrossEntropy" else 0.0
        loc, le = (default if each is None else each for each in (self.loc_weight, self.le_weight))
        return loc, le

    @model_validator(mode="after")
    def _has_a_box_loss(self) -> Self:
        if not (self.loc_dice_weight or self.loc_bce_weight):
            raise ValueError("loc_dice_weight and loc_bce_weight are both 0. Set loc_weight to 0.")
        if self.loc_loss_class != "MaskLoss":
            self.refuse_idle(_MASK_LOSS, "loc_loss_class is MaskLoss")
        return self


def glimpse_of(model: ModelSettings) -> GlimpseSettings:
    """Return `model.glimpse`, in code that runs only when it is set."""
    assert isinstance(model, GlimpseModelSettings)
    assert model.glimpse is not None
    return model.glimpse
