"""What a run is, so that a config which contradicts it is refused rather than mixed in."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollbook.config import Config
from rollbook.driver.glimpse_options import predictor_fingerprint
from rollbook.start_model import vocabulary_fingerprint, weights_fingerprint
from rollbook_core.errors import ConfigError
from rollbook_core.hub import model_folder
from rollbook_core.settings import LORA_OPTIONS, WINDOW_OPTIONS, ModelSettings
from rollbook_core.tasks.settings import CLIP_OPTIONS
from rollbook_core.vision.families import family_name
from rollbook_storage.lifecycle import Past

# Stored rollouts mean what they do only under these...
_ONCE_SAMPLED = (
    "model.name",
    "run.seed",
    "rewards",
    "data.train",
    "data.shuffle",
    "data.system_prompt",
    "sampler.environment",
    "warm_start",
    "model.glimpse",
    *(f"model.{key}" for key in ("min_pixels", "max_pixels", *WINDOW_OPTIONS)),
    *(f"data.{key}" for key in ("coordinate_frame", *CLIP_OPTIONS)),
)
# ...and stored steps and checkpoints only under these.
_ONCE_TRAINED = (
    "model.use_peft",
    *(f"model.{key}" for key in (*LORA_OPTIONS, "freeze_vision_modules", "fix_vit")),
    "objective.loss",
    "sampler.num_generations",
)
_FINGERPRINTED = {"model.name": "other weights", "data.train": "other tasks"}


def identity_of(config: Config, model: ModelSettings, train_digest: str | None) -> dict[str, Any]:
    # The file is left out: it may have moved, and the weights that it gave are fingerprinted.
    warm_start = config.warm_start and config.warm_start.model_dump(exclude={"train"})
    values = _flatten(config.for_the_record()) | {"warm_start": warm_start}
    folder = model_folder(model)
    identity = {key: values[key] for key in (*_ONCE_SAMPLED, *_ONCE_TRAINED)} | {
        "model.name": weights_fingerprint(folder),
        "model.source": model.name,
        "model.revision": model.revision,
        "vocabulary": vocabulary_fingerprint(folder),
        "family": family_name(folder),
        "model.glimpse": predictor_fingerprint(model),
        "rewards": [[reward.name, reward.weight] for reward in config.rewards],
        "data.train": train_digest,
        # It is part of the reward. Its folder is left out, as that moves with the config.
        "sampler.environment": Path(config.sampler.environment or "").name or None,
    }
    if not config.samples or train_digest is None:
        for key in ("data.shuffle", "objective.loss", "sampler.num_generations"):
            del identity[key]
    if not config.samples:
        del identity["warm_start"]
    if train_digest is None:  # an evaluation, or training on stored rollouts
        del identity["data.train"]
    if not any(reward.name == "environment" for reward in config.rewards):
        del identity["sampler.environment"]
    if not config.rewards:
        del identity["rewards"]
    return identity


def refuse_contradictions(config: Config, identity: dict[str, Any], past: Past) -> None:
    past = replace(past, identity={"model.glimpse": None} | past.identity)  # older runs had none
    binding = (*_ONCE_SAMPLED * past.has_trajectories, *_ONCE_TRAINED * (past.step > 0))
    known = [key for key in binding if key in identity and key in past.identity]
    if clashes := [
        _clash(key, identity, past) for key in known if identity[key] != past.identity[key]
    ]:
        raise ConfigError(
            f"This config contradicts the stored run {config.run.name}: {'; '.join(clashes)}. "
            "Restore the setting to resume it, or set another run.name to start afresh."
        )


def changes_since(config: Config, past: Past) -> list[str]:
    before, now = _flatten(past.config), _flatten(config.for_the_record())
    return [
        f"{key} {json.dumps(before[key])} → {json.dumps(value)}"
        for key, value in now.items()
        if key in before and before[key] != value and key != "run.dir"
    ]


def _clash(key: str, identity: dict[str, Any], past: Past) -> str:
    if key == "model.glimpse":
        return "model.glimpse does not give the predictor that the run began with"
    if key not in _FINGERPRINTED:
        return f"{key} was {json.dumps(past.identity[key])} and is now {json.dumps(identity[key])}"
    revision = past.identity["model.revision"] if key == "model.name" else None
    source = _flatten(past.config)[key] + (f" at revision {revision}" if revision else "")
    return f"{key} has {_FINGERPRINTED[key]} than the run began with, from {source}"


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for section, values in config.items():
        inside = values.items() if isinstance(values, dict) else None
        flat |= {section: values} if inside is None else {f"{section}.{k}": v for k, v in inside}
    return flat
