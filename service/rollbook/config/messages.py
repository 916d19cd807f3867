"""Turning validation errors into one message that names the place and the fix."""

import re

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from rollbook.config.reading import Origins, origin_of
from rollbook.config.schema import SECTIONS, Config
from rollbook_core.errors import did_you_mean
from rollbook_core.parsing import Key, dotted
from rollbook_core.redaction import hide
from rollbook_rewarder.settings import RewardSettings

_MAX_LINES = 10
# What other trainers call an option that has another name here.
ELSEWHERE = {
    "loss_calculater": "objective.loss",
    "model_name_or_path": "model.name",
    "train_file": "data.train",
    "db_connection_string": "store.database_url",
    "oss_connection_string": "store.blob_url",
    "sync_sampling": "sampler.max_staleness: 0",
    "max_completion_length": "sampler.max_new_tokens",
    "max_concurrent_samples_per_process": "sampler.max_concurrent_rollouts",
    "num_train_epochs": "data.epochs",
    "output_dir": "run.dir",
    "reward_funcs": "rewards",
    "epsilon_high": "objective.epsilon_higher, which is added to epsilon",
    "apply_chat_template_kwargs": "data.chat_template_kwargs",
    "enable_thinking": "data.chat_template_kwargs: {enable_thinking: false}",
    "lr": "learner.learning_rate",
}


def explain(error: ValidationError, origins: Origins, source: str) -> str:
    problems: dict[Key, str] = {}
    for detail in error.errors():
        key, text = _describe(detail)
        problems.setdefault(key, f"{origin_of(key, origins, source)}: {text}")
    return "\n".join(list(problems.values())[:_MAX_LINES])


def _describe(detail: ErrorDetails) -> tuple[Key, str]:
    # Pydantic puts the union member it tried, such as `list[str]`, among the keys.
    *parents, last = detail["loc"] or ("",)
    unknown = detail["type"] == "extra_forbidden"
    key = tuple(part for part in parents if _is_key(part))
    if unknown or _is_key(last):
        key += (last,)
    if unknown:
        return key, f"{dotted(key)} is not an option.{_suggest(key)}"
    if detail["type"] == "missing":
        first = {"model": ".name", "data": ".train"}.get(dotted(key), "")
        return key, f"{dotted(key)}{first} is required."
    if detail["type"] == "value_error":
        return _from_a_check(key, str(detail["ctx"]["error"]))
    if detail["type"] == "model_type":
        return key, f"{dotted(key)} must hold `key: value` lines."
    if key == ("run", "name") and detail["type"] == "string_pattern_mismatch":
        return key, "run.name may hold letters, digits, spaces and . _ + = - only."
    is_section = isinstance(detail["input"], dict | list)
    is_secret = is_section or re.search("url|key|secret|token$", dotted(key))
    given = "" if is_secret else f", not {hide(repr(detail['input']))[:60]}"
    return key, f"{dotted(key)}: {detail['msg']}{given}."


def _from_a_check(key: Key, message: str) -> tuple[Key, str]:
    """Our checks begin with the option they refuse, which tells the line to name."""
    named = (*key, *message.split(" ")[0].rstrip(":").split("."))
    if dotted(named) in _options():
        return named, f"{dotted(key)}.{message}" if key else message
    return key, f"{dotted(key)}: {message}" if key else message


def _is_key(part: str | int) -> bool:
    return isinstance(part, int) or (
        part.isidentifier() and part not in ("int", "str", "bool", "float")
    )


def _suggest(key: Key) -> str:
    name, options = str(key[-1]), _options()
    if len(key) == 1 and name in options:
        return " In a file, write the section and then the option indented beneath it."
    if name in ELSEWHERE:
        return f" Use {ELSEWHERE[name]}."
    if key[0] == "rewards":
        return did_you_mean(name, RewardSettings.model_fields)
    own_places = (each for each in options if not each.startswith(("warm_start.", "rewards.")))
    if moved := [option for option in own_places if option.endswith(f".{name}")]:
        return f" Use {' or '.join(moved)}."
    siblings = [option.split(".")[1] for option in options if option.startswith(f"{key[0]}.")]
    near = did_you_mean(name, Config.model_fields if len(key) == 1 else siblings)
    return near or " docs/reference/config.md lists them all."


def _options() -> list[str]:
    return [
        f"{section}.{name}"
        for section, settings in SECTIONS.items()
        for name in settings.model_fields
    ]
