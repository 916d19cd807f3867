"""Refusing options that this model, or these tasks, would give nothing to act on."""

from rollbook.config import Config
from rollbook.config.extension import EXTENSIONS
from rollbook.preflight.datasets import Dataset
from rollbook_core.config import refuse_idle
from rollbook_core.data import read_tasks
from rollbook_core.data.settings import CLIP_OPTIONS
from rollbook_core.errors import ConfigError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import VISION_OPTIONS, ModelSettings, can_slide
from rollbook_core.models.vision.families import NAMES, family_of


def check_extensions(config: Config) -> None:
    for extension in EXTENSIONS:
        extension.check_config(config)


def check_against_model(config: Config, model: ModelSettings) -> None:
    check_extensions(config)
    if config.extension:
        config.extension.check_against_model(config, model)
    if model.slide_window:
        from transformers import AutoConfig

        remote = model.trust_remote_code
        architecture = AutoConfig.from_pretrained(model_folder(model), trust_remote_code=remote)
        if not can_slide(architecture):
            raise ConfigError(
                f"model.slide_window: {architecture.model_type} has no such setting. "
                "Qwen2, Qwen3 and Qwen2.5-VL have."
            )
    if (family := family_of(model_folder(model))) is None:
        refuse_idle(
            "model", model, [*VISION_OPTIONS, "feature_cache_gib"], f"it is a {NAMES} model"
        )
        return
    if not family.has_grid_positions:
        unless = "the model is a Qwen: this one scales everything to whole tiles"
        refuse_idle("model", model, ["min_pixels"], unless)
        refuse_idle("data", config.data, ["video_total_pixels", "video_min_pixels"], unless)
    if not family.takes_max_pixels:
        unless = "the model is a Qwen or a SmolVLM: this one chooses its sizes itself"
        refuse_idle("model", model, ["max_pixels"], unless)
    if model.max_pixels and model.max_pixels < family.least_pixels:
        raise ConfigError(f"model.max_pixels: this model needs at least {family.least_pixels}.")


def as_trained(config: Config, model: ModelSettings, training: Dataset | None) -> ModelSettings:
    """Freeze vision weights that no row can reach, so that they keep their values at no cost."""
    if model.adapter:  # which says what is trained
        return model
    # Stored rollouts, posted tasks and tools' results may all have pictures.
    is_known = training and not (config.data.wait_for_tasks or config.sampler.is_multi_turn)
    if training and is_known and not {"image", "video"} & set(training.features):
        return model.model_copy(update={"freeze_vision_modules": True, "fix_vit": False})
    return model


def check_against_tasks(config: Config, *datasets: Dataset | None) -> None:
    check_extensions(config)
    features = {feature for dataset in datasets if dataset for feature in dataset.features}
    # Tasks that are yet to be posted may have what the options act on.
    has_all_tasks = not config.data.wait_for_tasks
    if config.extension and config.data.train:
        train = read_tasks(config.data, "train", config.run.seed, clamps_boxes=False)
        config.extension.check_against_tasks(config, train, features if has_all_tasks else None)
    if not has_all_tasks:
        return
    if "video" not in features:
        refuse_idle("data", config.data, CLIP_OPTIONS, "a task has a video")
    elif "image" not in features and not config.sampler.is_multi_turn:
        unless = "a task has an image. The data.video_ options size clips"
        refuse_idle("model", config.model, ["min_pixels", "max_pixels"], unless)
    if "coordinates" not in features:
        unless = "a task has an image, and a box or a click for its answer"
        refuse_idle("data", config.data, ["coordinate_frame"], unless)
