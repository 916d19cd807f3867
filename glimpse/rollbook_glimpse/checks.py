"""What `model.glimpse` needs of the rest of a config, of the model and of the tasks."""

import hashlib
from collections.abc import Collection, Iterable
from typing import Protocol

from rollbook_core.config import refuse_idle
from rollbook_core.data.names import IMAGES
from rollbook_core.data.rows import BadRowError
from rollbook_core.data.settings import DataSettings
from rollbook_core.errors import ConfigError
from rollbook_core.models.conversations import check_has_reply
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_core.types import Task
from rollbook_glimpse.design import CONFIG, WEIGHTS, predictor_config_for, saved_folder
from rollbook_glimpse.masks import boxes_of
from rollbook_glimpse.settings import (
    BOX_LOSS_OPTIONS,
    FOR_TRAINING_ROLLOUTS,
    SELECTION,
    Design,
    GlimpseModelSettings,
    GlimpseObjectiveSettings,
    glimpse_of,
)
from rollbook_learner.objectives.policy_gradient import PolicyGradient
from rollbook_learner.settings import LearnerSettings
from rollbook_sampler.engines.vllm import VllmOptions
from rollbook_sampler.settings import SamplerSettings


class Config(Protocol):
    """What these checks read of a run's config, whose class is the service's."""

    @property
    def model(self) -> GlimpseModelSettings: ...
    @property
    def data(self) -> DataSettings: ...
    @property
    def sampler(self) -> SamplerSettings: ...
    @property
    def objective(self) -> GlimpseObjectiveSettings: ...
    @property
    def learner(self) -> LearnerSettings: ...
    @property
    def warm_start(self) -> object: ...
    @property
    def samples(self) -> bool: ...
    @property
    def evaluates(self) -> bool: ...
    @property
    def trains_on_stored(self) -> bool: ...


def check_config(config: Config) -> None:
    if config.model.glimpse is None:
        keys = ["loc_weight", "le_weight", *BOX_LOSS_OPTIONS]
        refuse_idle("objective", config.objective, keys, "model.glimpse is set")
        return
    _refuse_unsupported(config)
    _check_stage(config)
    _refuse_idle_options(config)


def check_against_model(config: Config, model: ModelSettings) -> None:
    glimpse = glimpse_of(config.model)
    predictor_config = predictor_config_for(glimpse, family_of(model_folder(model)))
    if saved := saved_folder(glimpse):
        from rollbook_glimpse.predictor import Predictor

        Predictor(predictor_config).load(
            saved
        )  # a damaged one is refused before the run is bound to it


def check_against_tasks(
    config: Config, train: Iterable[Task], features: Collection[str] | None
) -> None:
    glimpse = glimpse_of(config.model)
    boxed, bare = _count_images(config, train)
    if features is None:
        return
    if "image" not in features:
        raise ConfigError("model.glimpse has no effect unless a task has an image.")
    if config.objective.predictor_weights[0] and not boxed:
        raise ConfigError(
            "objective.loc_weight: no training task has boxes. Give rows `bboxes`, or use a "
            "mixture's cot_train mapper with norm_bboxes."
        )
    if not boxed:
        refuse_idle("model.glimpse", glimpse, ["gen_mask_usage_ratio"], "a task has boxes")
    if config.samples and not bare and not glimpse.gen_mask_usage_ratio:
        keys = ["gen_mask_max_ratio", *(() if config.evaluates else SELECTION)]
        unless = "some mask is predicted: every image has boxes, and gen_mask_usage_ratio is 0"
        refuse_idle("model.glimpse", glimpse, keys, unless)


def predictor_fingerprint(model: ModelSettings) -> str:
    """Equal for runs that begin with the same predictor, wherever it is kept."""
    glimpse = glimpse_of(model)
    if (saved := saved_folder(glimpse)) is None:
        return glimpse.model_dump_json(include=set(Design.model_fields), exclude_defaults=True)
    # The same weights fit other designs, as with another reduce_layer.
    content = b"".join((saved / name).read_bytes() for name in (CONFIG, WEIGHTS))
    return hashlib.sha256(content).hexdigest()


def _count_images(config: Config, train: Iterable[Task]) -> tuple[int, int]:
    """Refuse a bad training row. Count the tasks with boxes, and those with an image but none."""
    boxed = bare = 0
    for task in train:
        try:
            has_boxes = bool(boxes_of(task))
        except BadRowError as error:
            raise error.at(task.where) from None
        if config.objective.predictor_weights[1]:
            check_has_reply(task)
        if has_boxes:
            boxed += 1
        elif task.columns.get(IMAGES):
            bare += 1
    return boxed, bare


def _refuse_unsupported(config: Config) -> None:
    model, sampler, objective = config.model, config.sampler, config.objective
    reasons = {
        "sampler.engine: vllm, which cannot drop tokens from its cache part-way through "
        "prefill. Use the transformers engine": sampler.engine == "vllm",
        "several learner ranks or DeepSpeed, which shard a model's whole forward pass, while "
        "pruning runs it a layer at a time": config.learner.is_distributed,
        "tools or an environment: a mask is chosen for one question, and a later turn may need "
        "what it dropped": sampler.is_multi_turn,
        "XPO or DPO, whose two models would not share a mask": objective.algorithm.trains_on_pairs,
        "OPD, whose teacher would not share a mask": objective.algorithm.teaching(),
        "objective.reference_model: the reference is the model beneath the adapter": (
            objective.reference_model
        ),
        "model.slide_window, as pruning changes what a window holds": model.slide_window,
        "warm_start. Run that apart, and name its result as model.name": config.warm_start,
        "data.train: run:NAME. Its stages train on task files": config.trains_on_stored,
    }
    for reason, applies in reasons.items():
        if applies:
            raise ConfigError(f"model.glimpse does not work with {reason}.")
    if not model.freeze_vision_modules:
        raise ConfigError(
            "model.glimpse needs model.freeze_vision_modules: true, as the predictor reads the "
            "encoder's blocks."
        )


def _check_stage(config: Config) -> None:
    model, objective = config.model, config.objective
    assert model.glimpse is not None
    fits_predictor = objective.loss == "CrossEntropy" and not (config.samples or model.use_peft)
    adapts = isinstance(objective.algorithm, PolicyGradient) and config.samples and model.use_peft
    if not (fits_predictor or adapts):
        raise ConfigError(
            "model.glimpse either fits the predictor (sampler.enable_sampling: false, "
            "objective.loss: CrossEntropy, no model.use_peft), or trains an adapter on pruned "
            "rollouts (sampling on, a policy-gradient loss, model.use_peft: true)."
        )
    if any(objective.predictor_weights):
        return
    if not config.samples:
        raise ConfigError("objective.loc_weight and le_weight are both 0, so nothing is trained.")
    if model.glimpse.load_new_modules is None:
        raise ConfigError(
            "model.glimpse.load_new_modules is not set, so the predictor would stay untrained. "
            "Name a saved one, or train it too with objective.loc_weight."
        )


def _refuse_idle_options(config: Config) -> None:
    glimpse, objective = glimpse_of(config.model), config.objective
    for keys, acts, unless in (
        (FOR_TRAINING_ROLLOUTS, config.samples, "sampler.enable_sampling is true"),
        (["max_remain_ratio"], config.evaluates, "data.eval is set (see gen_mask_max_ratio)"),
        (SELECTION, config.samples or config.evaluates, "the run samples or evaluates"),
        (["le_dropout_prob"], any(objective.predictor_weights), "the predictor is trained"),
    ):
        if not acts:
            refuse_idle("model.glimpse", glimpse, keys, unless)
    if not objective.predictor_weights[0]:
        refuse_idle("objective", objective, BOX_LOSS_OPTIONS, "loc_weight is above 0")
    refuse_idle(
        "sampler",
        config.sampler,
        ["prefix_cache_gib", *VllmOptions.model_fields],
        "model.glimpse is unset",
    )
