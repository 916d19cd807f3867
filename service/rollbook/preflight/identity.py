"""What a run is, so that a config which contradicts it is refused rather than mixed in.

A run's identity is a flat mapping that is stored with it: the settings that may not change once it
has rollouts or steps, with the model and the tasks as fingerprints. Other settings may change when
a run resumes, and those changes are listed for the user.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rollbook.config import Config
from rollbook.config.effects import StoredConfig, flatten, training_settings
from rollbook.config.extension import EXTENSIONS
from rollbook.preflight.agent import environment_reads
from rollbook.preflight.start_model import fingerprints, weights_fingerprint
from rollbook_core.data.settings import CLIP_OPTIONS
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import LORA_OPTIONS, WINDOW_OPTIONS, ModelSettings
from rollbook_core.models.vision.families import family_name
from rollbook_core.plugins.data_files import source_fingerprint
from rollbook_core.plugins.loading import is_plugin
from rollbook_rewarder.reward import version_of
from rollbook_sampler.environments.names import code_of, without_location
from rollbook_sampler.teacher.settings import PinnedTeacher
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.runs.lifecycle import PreviousState

_EXTENSIONS = {f"model.{extension.key}": extension for extension in EXTENSIONS}
START_MODEL = (
    *("model.name", "model.tensors", "model.adapter", "vocabulary", "model.chat", "warm_start"),
    *_EXTENSIONS,
)
# These say which tensors a checkpoint and its optimizer have.
TRAINED_PART = tuple(
    f"model.{key}" for key in ("use_peft", *LORA_OPTIONS, "freeze_vision_modules", "fix_vit")
)
# Stored rollouts mean what they do only under these...
_FIXED_ONCE_SAMPLED = (
    *START_MODEL,
    "run.seed",
    "rewards",
    "data.train",
    "data.shuffle",
    "data.system_prompt",
    "data.chat_template_kwargs",
    "sampler.environment",
    *(f"model.{key}" for key in ("min_pixels", "max_pixels", *WINDOW_OPTIONS)),
    *(f"data.{key}" for key in ("coordinate_frame", *CLIP_OPTIONS)),
)
# ...and stored steps and checkpoints only under these.
_FIXED_ONCE_TRAINED = (*TRAINED_PART, "objective.loss", "sampler.num_generations")
_FINGERPRINTED = {
    "model.name": "other weights",
    "model.adapter": "other weights",
    "data.train": "other tasks",
}


def identity_of(config: Config, model: ModelSettings, train_digest: str | None) -> JsonObject:
    # The file is left out: it may have moved, and the weights that it gave are fingerprinted.
    warm_start = config.warm_start and config.warm_start.model_dump(exclude={"train"})
    folder = model_folder(model)
    values = (
        flatten(config.for_the_record())
        | {"warm_start": warm_start}
        | fingerprints(folder, model.use_peft)
    )
    fixed = (*_FIXED_ONCE_SAMPLED, *_FIXED_ONCE_TRAINED)
    identity = {key: values[key] for key in fixed if key in values}
    identity |= {
        "model.architecture": values["model.architecture"],  # only a merge depends on it
        "model.adapter": model.adapter and Path(model.adapter).name,  # a digest of it
        "model.source": model.name,
        "model.revision": model.revision,
        "model.text_part": model.text_part,
        "family": None if model.text_part else family_name(folder),
        "environment_reads": environment_reads(config),
        **{
            key: each.fingerprint(model) if each is config.extension else None
            for key, each in _EXTENSIONS.items()
        },
        "rewards": [[reward.name, reward.weight] for reward in config.rewards],
        "data.train": train_digest,
        # It is part of the reward. Its folder or address is left out, as that may move.
        "sampler.environment": without_location(config.sampler.environment or "") or None,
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
    if not (config.rewards or config.teaching):
        del identity["rewards"]
    return identity


def fixed_keys(config: Config, identity: JsonObject, past: PreviousState) -> list[str]:
    """Return the keys in which this start may not differ from the run."""
    fixed: list[str] = []
    if past.has_trajectories:
        fixed += _FIXED_ONCE_SAMPLED
    if past.step > 0:
        fixed += _FIXED_ONCE_TRAINED
    free = set()
    if config.samples and flatten(past.config).get("sampler.enable_sampling"):
        free.add("data.train")  # its tasks are compared one by one, as they are stored
    # A config that shares no reward with the run is more likely another experiment.
    if dict(identity.get("rewards", ())).keys() & dict(past.identity.get("rewards", ())):
        free.add("rewards")
    if past.identity.get("rewards") == []:  # it has learnt from a teacher alone
        free.add("rewards")
    return [key for key in fixed if key not in free]


def differing(keys: Iterable[str], identity: JsonObject, past: PreviousState) -> list[str]:
    # Earlier releases could not start from an adapter.
    before = past.identity and {"model.adapter": None} | past.identity
    # Either side may lack a key: an evaluation, for one, has no training tasks.
    return [
        key for key in keys if key in identity and identity[key] != before.get(key, identity[key])
    ]


def with_other_versions(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the names that both have, under different versions."""
    return [name for name, version in now.items() if then.get(name, version) != version]


def clashes(keys: Iterable[str], identity: JsonObject, past: PreviousState) -> list[str]:
    """Return a sentence for each of these keys that differs."""
    found = differing(keys, identity, past)
    return list(dict.fromkeys(_clash(key, identity, past) for key in found))


def changes_since(config: Config, past: PreviousState) -> list[str]:
    before, now = flatten(past.config), flatten(config.for_the_record())
    return _changes(before, now, [key for key in now if key in before and key != "run.dir"])


def training_changes(config: Config, past: PreviousState) -> list[str]:
    """Return the changes that would give other weights. Files count by content, not by name."""
    if not past.config:
        return []
    records = past.config, config.for_the_record()
    before, now = (flatten(training_settings(record)) for record in records)
    by_content = ("model.name", "model.adapter", "model.revision", "data.train")
    # The default of tool_connections has changed, and a run that finished under the old one must
    # still be accepted with its own config file.
    known = flatten(past.config).keys() - {*by_content, "sampler.tool_connections"}
    return _changes(before, now, [key for key in before | now if key in known])


def _changes(before: StoredConfig, now: StoredConfig, keys: list[str]) -> list[str]:
    return [line for key in keys for line in _change(key, before.get(key), now.get(key))]


def _change(key: str, old: Any, new: Any) -> list[str]:
    if old == new:
        return []
    if key == "rewards" and old is not None and new is not None:  # too long to show whole
        if len(old) != len(new):
            old, new = ([each["name"] for each in rewards] for rewards in (old, new))
        else:
            return [
                line
                for place, (was, now) in enumerate(zip(old, new, strict=True))
                for name in was | now
                for line in _change(f"{key}.{place}.{name}", was.get(name), now.get(name))
            ]
    return [f"{key} {json.dumps(old)} → {json.dumps(new)}"]


def _clash(key: str, identity: JsonObject, past: PreviousState) -> str:
    if key in _EXTENSIONS:
        return f"{key} does not give the {_EXTENSIONS[key].weights} that the run began with"
    if key == "vocabulary":
        return "model.name has another tokenizer than the run began with"
    if key == "model.chat":
        return (
            "model.name has other special tokens or another chat template than the run began with"
        )
    if key == "model.adapter" and past.identity.get(key) is None:
        return "model.adapter is set, and the run began without one"
    key = "model.name" if key == "model.tensors" else key
    if key not in _FINGERPRINTED:
        return f"{key} was {json.dumps(past.identity[key])} and is now {json.dumps(identity[key])}"
    revision = past.identity["model.revision"] if key == "model.name" else None
    source = flatten(past.config)[key] + (f" at revision {revision}" if revision else "")
    return f"{key} has {_FINGERPRINTED[key]} than the run began with, from {source}"


def content_versions(
    config: Config, frozen_models: dict[str, ModelSettings], teachers: dict[str, PinnedTeacher]
) -> dict[str, str]:
    """Return a version for each setting that names a file on which the weights depend."""
    objective, sampler = config.objective, config.sampler
    named = {
        "objective.loss": [objective.loss],
        "objective.advantage_estimator": [objective.advantage_estimator],
        "sampler.environment": [code_of(sampler.environment)] if sampler.environment else [],
        "sampler.tools": sampler.tools,
    }
    found = {
        key: [source_fingerprint(n) for n in names if is_plugin(n)] for key, names in named.items()
    }
    for key, name in objective.algorithm.frozen_models().items():
        if name is not None:
            found[f"objective.{key}"] = [weights_fingerprint(model_folder(frozen_models[key]))]
    found["objective.teacher_model"] = [f"{name} {each.version}" for name, each in teachers.items()]
    return {key: version_of(each) for key, each in found.items() if each}
