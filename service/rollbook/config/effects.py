"""Which settings decide a run's weights, and which its evaluations.

Both functions take a config as it is stored. The other settings say where and how fast a run
works, and what it keeps.
"""

from pathlib import Path
from typing import Any

from rollbook.config.extension import EXTENSIONS
from rollbook_learner.parallel.settings import LayoutSettings
from rollbook_sampler.engines.registry import EngineSettings
from rollbook_sampler.teacher.settings import is_url

StoredConfig = dict[str, Any]  # as `Config.for_the_record` returns it

SAMPLER_HARDWARE = ("replicas", "max_concurrent_rollouts", *EngineSettings.model_fields)
_NOT_TRAINING = {
    "model": {"feature_cache_gib"},
    "data": {"eval", "max_eval_tasks", "eval_image_folders", "eval_split", "wait_for_tasks"},
    "sampler": {
        *SAMPLER_HARDWARE,
        *("target_concurrency", "eval_temperature", "num_generations_eval", "top_logprobs"),
    },
    "learner": {
        *LayoutSettings.model_fields,
        *("micro_batch_tokens", "loss_seq_chunk_size", "output_router_logits"),
        *("eval_steps", "eval_on_start", "save_steps", "save_total_limit", "save_each_epoch"),
        *("save_history_gib", "save_best", "max_skipped_steps", "max_logprob_gap"),
    },
}
_SHAPE_ROLLOUTS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("max_new_tokens", "max_prompt_tokens", "stop_tokens", "max_turns", "tool_call_parser"),
    *("end_on_plain_reply", "repetition_early_stop_times", "enable_repetition_compress"),
    *("new_context", "context_margin", "outside_agents", "max_tool_result_chars"),
    *("deny_arguments", "history_tools"),
)


def training_settings(record: StoredConfig) -> StoredConfig:
    """Return what decides the weights, without addresses and folders: it gets published."""
    settings = {"run": {"seed": record["run"]["seed"]}}
    for section in ("model", "data", "sampler", "objective", "learner", "warm_start"):
        idle = _NOT_TRAINING.get(section, set())
        settings[section] = {k: v for k, v in (record.get(section) or {}).items() if k not in idle}
    if named := settings["objective"].get("teacher_model"):
        settings["objective"]["teacher_model"] = _without_addresses(named)
    if not record["sampler"]["enable_sampling"]:  # then rollouts and rewards only evaluate
        shown = ("enable_sampling", "mcp_servers", "tools", "tool_call_parser")
        settings["sampler"] = {key: record["sampler"].get(key) for key in shown}
        return dict(_shareable(settings))
    rewards = [reward for reward in record["rewards"] if reward["weight"]]
    judge = {key: record["rewarder"].get(key) for key in ("judge", "agent_config_path")}
    return dict(_shareable(settings | {"rewards": rewards, "rewarder": judge}))


def evaluation_settings(record: StoredConfig) -> StoredConfig:
    """Return what decides a held-out rollout, but for what may never change within a run."""
    sampler = record["sampler"]
    settings = {key: sampler[key] for key in _SHAPE_ROLLOUTS}
    if sampler["eval_temperature"] is not None:
        settings["temperature"] = sampler["eval_temperature"]
    if sampler["num_generations_eval"] > 1:
        settings["num_generations"] = sampler["num_generations_eval"]
    settings |= {each.key: _shareable(record["model"].get(each.key)) for each in EXTENSIONS}
    return {k: v for k, v in settings.items() if v is not None and v is not False and v != []}


def flatten(record: StoredConfig) -> StoredConfig:
    """Return the values by dotted key, as in `learner.max_steps`."""
    flat: StoredConfig = {}
    for section, values in record.items():
        if isinstance(values, dict):
            flat |= {f"{section}.{key}": value for key, value in values.items()}
        else:
            flat[section] = values
    return flat


def _without_addresses(named: str | dict[str, str]) -> object:
    if isinstance(named, dict):
        return {name: _without_addresses(each) for name, each in named.items()}
    return (named.partition("#")[2] or "a server's model") if is_url(named) else named


def _shareable(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        kept = {k: v for k, v in value.items() if not (isinstance(v, str) and k.endswith("url"))}
        items = {name: _shareable(item, name) for name, item in kept.items()}
        return {name: item for name, item in items.items() if item not in (None, [], {})}
    if isinstance(value, list):
        return [_shareable(item, key) for item in value]
    if not isinstance(value, str) or key in ("system_prompt", "teacher_hint"):
        return value
    return without_folders(value)


def without_folders(text: str) -> str:
    """Shorten each path in a list such as `/data/a.jsonl:/data/b.jsonl` to its last part."""
    if "://" in text:
        return text
    parts = text.split(":")
    return ":".join(Path(p).name if p.startswith(("/", "~", "../")) else p for p in parts)
