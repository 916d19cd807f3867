"""What `rollbook eval` is asked to score, from its config, its flags or a stored run.

A run's own weights are scored within the run. Anything that the run could not hold, which is
another model or other rewards, is marked to be scored apart (scoring_apart.py).
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollbook.config import Config, load_config
from rollbook.config.effects import StoredConfig
from rollbook.config.extension import EXTENSIONS, RunModelSettings
from rollbook.config.reading import Override, find_config, read_with_templates
from rollbook.config.schema import RUN_PREFIX
from rollbook.config.variables import as_written
from rollbook.driver.scoring_apart import SAME_FOR_ANY_WEIGHTS
from rollbook.preflight.start_adapter import with_start_adapter
from rollbook.preflight.start_model import run_and_step, weights_fingerprint
from rollbook.runs import WARM_START_SUFFIX, find_other_run
from rollbook_core.errors import ConfigError, NoRunError
from rollbook_core.models.hub import model_folder
from rollbook_rewarder.scorer import task_checker
from rollbook_storage.db.columns import DbRow
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store

Source = str | Path | Mapping[str, Any]
_WHICH_WEIGHTS = {"model.name", "model.adapter", "model.revision"}
# These describe the config's own held-out tasks.
_FOR_OTHER_TASKS: list[Override] = [
    ("data.val_split_ratio", 0),
    *((f"data.{key}", None) for key in ("max_eval_tasks", "eval_split", "eval_image_folders")),
]


def load_for_evaluation(
    source: Source | None,
    overrides: Sequence[Override] = (),
    *,
    model: str | None = None,
    adapter: str | None = None,
    data: str | Sequence[str] | Mapping[str, str] | None = None,
    rewards: Sequence[str] = (),
) -> tuple[Config, bool]:
    """Return the config, and whether its model is to be scored apart from the config's run."""
    flags = {"model.name": model, "model.adapter": adapter, "data.eval": data}
    given: list[Override] = [(key, value) for key, value in flags.items() if value]
    given += [("rewards", list(rewards)), ("rewarder.pass_thresholds", {})] if rewards else []
    given = [*(_FOR_OTHER_TASKS if data else ()), *given, *overrides]
    keys = {each.partition("=")[0] if isinstance(each, str) else each[0] for each in given}
    config = _load(_from_run(model) if source is None else source, given)
    if source is None or model or adapter:
        return _without_training_keys(config, keys), True
    if (stored := _stored_run(config)) is None:
        return config, False
    if keys & _WHICH_WEIGHTS:
        other = _without_training_keys(config, keys)
        if _is_another_model(with_start_adapter(other), stored):
            return other, True
    own_rewards = [[reward.name, reward.weight] for reward in config.rewards]
    if stored.identity.get("rewards", own_rewards) == own_rewards:
        return config, False
    return with_its_runs_weights(config), True


def with_its_runs_weights(config: Config) -> Config:
    own = config.model.model_copy(update={"name": RUN_PREFIX + config.run.name})
    return _without_training_keys(config.model_copy(update={"model": own}), {"model.name"})


def has_other_callables(config: Config) -> bool:
    """Whether a reward from Python only shares its name with the run's, as any two lambdas do."""
    if not (labels := config.rewards_from_python) or (stored := _stored_run(config)) is None:
        return False
    now = task_checker(config.rewards, config.rewarder).versions
    then = stored.identity.get("reward_versions", {})
    return any(then.get(label) != now[label] for label in labels)


def _load(source: Source, overrides: list[Override]) -> Config:
    found = source if isinstance(source, Mapping) else find_config(str(source))
    values = read_with_templates(found, overrides)[0]
    for is_missing, what in (
        (not values.get("model"), "a model with --model, or give a config"),
        (not values.get("data"), "the tasks with --data or data.eval"),
        (not values.get("rewards"), "a reward with --reward or rewards, as in --reward math"),
    ):
        if is_missing:
            raise ConfigError(f"To evaluate, name {what}.")
    if isinstance(values["data"], dict) and not values["data"].get("train"):
        overrides = [*overrides, ("data.wait_for_tasks", True)]  # as none are needed
    return load_config(source, overrides)


def _from_run(model: str | None) -> StoredConfig:
    """Return the settings of the run whose weights are to be scored, if they are a run's."""
    if not (model and model.startswith(RUN_PREFIX)):
        return {}
    store = StoreSettings(database_url=os.environ.get("ROLLBOOK_DATABASE_URL") or None)
    store = store.model_copy(update={"blob_url": os.environ.get("ROLLBOOK_BLOB_URL") or None})
    name = run_and_step(model)[0]
    with find_other_run("model.name", name, store, Path("runs", name).absolute()) as run:
        stored = run.row().config
        if not stored:
            raise ConfigError(f"Run {run.name} has not started.")
        unused: StoredConfig = {"store": {}, "teacher": {}}  # both may hold a key
        values: StoredConfig = as_written(
            stored | unused | {"run": {"seed": stored["run"]["seed"]}}
        )
        if run.store.settings.database_url:
            values["store"] = store.model_dump()
    return values


def _without_training_keys(config: Config, given: set[str]) -> Config:
    """The config's revision, adapter and LoRA keys belong to its own model."""
    keys = {key.split(".")[1] for key in given if key.startswith("model.")}
    if "name" not in keys:
        keys |= {"revision", *(each.key for each in EXTENSIONS)}
    kept = config.model.model_dump(
        include={"name", *SAME_FOR_ANY_WEIGHTS, *keys}, exclude_unset=True
    )
    return config.model_copy(update={"model": RunModelSettings(**kept)})


def _stored_run(config: Config) -> DbRow | None:
    """Return the row of the run that began with the config's model, if it has started."""
    name = config.run.name + (WARM_START_SUFFIX if config.warm_start else "")
    with suppress(NoRunError), Store(config.store, config.run.folder) as store:
        if name in store.run_names() and (row := store.run(name).row()).config:
            return row
    return None


def _is_another_model(config: Config, stored: DbRow) -> bool:
    """A model or an adapter that has only moved is still the run's."""
    now, then = config.model, stored.config["model"]
    if now.adapter != (adapter := then.get("adapter")):
        return not (now.adapter and adapter) or Path(adapter).expanduser().exists()
    if (now.name, now.revision) == (then["name"], then["revision"]):
        return False
    if now.name.startswith(RUN_PREFIX):
        return True
    return bool(weights_fingerprint(model_folder(now)) != stored.identity["model.name"])
