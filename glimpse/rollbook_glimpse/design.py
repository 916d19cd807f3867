"""Fitting a predictor's design to a model, and finding a saved one. No weights are read here."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from rollbook_core.errors import ConfigError, ModelError
from rollbook_core.json_file import read_json
from rollbook_core.models.vision.families import Family
from rollbook_glimpse.settings import Design, GlimpseSettings

CONFIG, WEIGHTS = "config.json", "new_modules_gp.pt"
FOLDER = "predictor"  # beside an adapter, where a config.json would be taken for a model's
FAMILIES = ("Qwen2.5-VL", "SmolVLM")
_KEY = "model.glimpse.load_new_modules"
_VISUAL_LAYERS = 4


@dataclass(frozen=True)
class ModelSizes:
    """Those of a model that a predictor depends on."""

    layers: int
    hidden_size: int
    heads: int
    visual_layers: int
    visual_size: int

    @classmethod
    def of(cls, family: Family) -> Self:
        text, vision = family.config.get_text_config(), family.config.vision_config
        depth = getattr(vision, "depth", None) or vision.num_hidden_layers
        decoder = text.num_hidden_layers, text.hidden_size, text.num_attention_heads
        return cls(*decoder, depth, vision.hidden_size)


@dataclass(frozen=True)
class PredictorConfig:
    """A design with its layers settled for a model."""

    design: Design
    sizes: ModelSizes
    reduce_layer: int
    selected_layers: list[int]
    le_layers: list[int]
    selected_visual_layers: list[int]

    def save(self, folder: Path) -> None:
        values = self.design.model_dump(include=set(Design.model_fields)) | {
            name: getattr(self, name) for name in ("reduce_layer", "selected_layers", "le_layers")
        }
        if self.design.attn_fuse_type != "AttnFuserDummy":
            values["selected_visual_layers"] = self.selected_visual_layers
        text = json.dumps(values | {"base_model_sizes": asdict(self.sizes)}, indent=2)
        (folder / CONFIG).write_text(text + "\n")


def predictor_config_for(settings: GlimpseSettings, family: Family | None) -> PredictorConfig:
    if family is None or family.name not in FAMILIES:
        raise ConfigError(f"model.glimpse needs a {' or a '.join(FAMILIES)} model.")
    sizes, saved = ModelSizes.of(family), saved_folder(settings)
    design = _read_design(saved / CONFIG, sizes) if saved else settings
    published = math.ceil(2 * sizes.layers / 3) - 1
    reduce_layer = published if design.reduce_layer is None else design.reduce_layer
    depth = sizes.visual_layers
    spread = range(depth - 1, -1, -max(1, depth // _VISUAL_LAYERS))[:_VISUAL_LAYERS]
    found = PredictorConfig(
        design,
        sizes,
        reduce_layer,
        design.selected_layers or [reduce_layer],
        design.le_layers or list(range(sizes.layers)),
        design.selected_visual_layers or list(spread),
    )
    for key, layers, last, why in (
        ("reduce_layer", [reduce_layer], sizes.layers - 1, "the decoder's last layer"),
        ("le_layers", found.le_layers, sizes.layers - 1, "the decoder's last layer"),
        ("selected_layers", found.selected_layers, reduce_layer, "reduce_layer"),
        ("selected_visual_layers", found.selected_visual_layers, depth - 1, "the encoder's last"),
    ):
        if max(layers) > last:
            where = f"{_KEY}: {saved / CONFIG}: " if saved else "model.glimpse."
            raise ConfigError(
                f"{where}{key}: layer {max(layers)} is beyond {why}, which is {last}. "
                "Layers count from 0."
            )
    return found


def predictor_in(weights: Path) -> Path:
    """Return where a version, a checkpoint or an export has its predictor."""
    return weights / FOLDER if (weights / FOLDER).is_dir() else weights


def saved_folder(settings: GlimpseSettings) -> Path | None:
    """Return the folder of the predictor to start from, if one is named."""
    if settings.load_new_modules is None:
        return None
    named = Path(settings.load_new_modules).expanduser().absolute()
    if ((folder := predictor_in(named)) / WEIGHTS).is_file():
        return folder
    raise ModelError(
        f"{_KEY}: there is no {named / WEIGHTS}. Train a predictor, as glimpse_predictor does, "
        "and write it there with `rollbook export`."
    )


def _read_design(file: Path, sizes: ModelSizes) -> Design:
    where = f"{_KEY}: {file}"
    if not isinstance(values := read_json(file, where, '{"reduce_layer": 18}'), dict):
        raise ConfigError(f"{where} must hold an object.")
    if (theirs := values.get("base_model_sizes", asdict(sizes))) != asdict(sizes):
        raise ModelError(f"{where} is for a model with {theirs}. This one has {asdict(sizes)}.")
    try:
        return Design(**{key: values[key] for key in Design.model_fields if key in values})
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(": ".join([where, *map(str, first["loc"][:1]), first["msg"]])) from None
