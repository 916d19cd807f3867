"""What must hold between a config's sections. Each check raises ValueError, as a validator does."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rollbook_core.data.settings import DataSettings
from rollbook_core.data.sources import SEEDS, split_list
from rollbook_rewarder.settings import RewarderSettings
from rollbook_sampler.settings import SamplerSettings
from rollbook_sampler.teacher.settings import (
    ENGINE_OPTIONS,
    SERVER_OPTIONS,
    TeacherSettings,
    is_url,
)

if TYPE_CHECKING:
    from rollbook.config.schema import Config

_MASKS = ("token_mask", "row_mask", "shift_mask")
# At their defaults, tokens are drawn from the model's own distribution.
_SHAPE_DISTRIBUTION = (
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "outside_agents"),
)
_SHAPE_DEMONSTRATIONS = (
    *("mcp_servers", "mcp_manager_url", "mcp_auth_token", "mcp_server_name", "tools"),
    *("environment", "allow_tools", "deny_tools", "rename_tools", "tool_call_parser"),
    "tool_connections",
)


def check_combinations(config: Config) -> None:
    _check_teachers(config)
    _check_credit(config)
    _check_source(config)
    _check_groups(config)
    _check_replay(config)
    _check_updates(config)
    _check_episodes(config)
    if (config.samples or config.evaluates) and not (config.rewards or config.teaching):
        raise ValueError("rewards is empty. Name at least one, as in `rewards: [last_number]`.")
    if not config.samples and not config.evaluates:
        _idle(config, "run", ["joined_roles"], "the run samples or evaluates")
    if config.warm_start:
        _idle(config, "run", ["joined_roles"], "warm_start is unset, as no job can join that")
    if not config.evaluates:
        _idle(config, "learner", ["eval_steps", "eval_on_start", "save_best"], "data.eval is set")
        _idle(config, "sampler", ["eval_temperature", "num_generations_eval"], "data.eval is set")
        _idle(config, "rewarder", ["pass_thresholds"], "data.eval is set")
    config.rewarder.thresholds_by_label(config.rewards)


def _check_teachers(config: Config) -> None:
    if (teaching := config.teaching) is None:
        _idle(config, "teacher", list(TeacherSettings.model_fields), "objective.loss is OPD")
        if "teacher" in config.run.joined_roles:
            _idle(config, "run", ["joined_roles"], "objective.loss is OPD, for `teacher`")
        return
    if not config.samples:
        raise ValueError(
            f"{config.objective.loss} trains on its own samples. Set sampler.enable_sampling."
        )
    if not config.rewards:
        if config.objective.algorithm.reads_rewards:
            raise ValueError("objective.reward_weight is above 0, but rewards is empty.")
        of_episodes = {"max_failure_rate", "failure_window"} if config.plays_episodes else set()
        others = RewarderSettings.model_fields.keys() - of_episodes
        _idle(config, "rewarder", sorted(others), "there are rewards")
        _idle(config, "learner", ["save_best"], "there are rewards")
    if not any(map(is_url, teaching.models.values())):
        _idle(config, "teacher", list(SERVER_OPTIONS), "a teacher is a server's URL")
    if all(map(is_url, teaching.models.values())):
        _idle(config, "teacher", list(ENGINE_OPTIONS), "a teacher is a model, and not a URL")
    if config.sampler.outside_agents:
        _idle(config, "objective", ["teacher_hint"], "sampler.outside_agents is false")
    masks, shaping = config.objective.changed(_MASKS), config.sampler.changed(_SHAPE_DISTRIBUTION)
    if masks and shaping:
        raise ValueError(
            f"objective.{masks[0]} would take the effect of sampler.{shaping[0]} for a drift, "
            f"as {config.objective.loss} works with the plain distribution. Remove one of them."
        )


def _check_credit(config: Config) -> None:
    """Copied rollouts come with their rewards, but not with the terms of those."""
    if not config.plays_episodes:
        _idle(config, "objective", ["turn_credit"], "the run samples episodes")
    if not config.samples or sum(bool(reward.weight) for reward in config.rewards) < 2:
        unless = "the run samples, and two rewards have a weight"
        _idle(config, "objective", ["multi_objective_aggregation"], unless)


def _check_source(config: Config) -> None:
    objective = config.objective
    if config.samples and config.trains_on_stored:
        raise ValueError("data.train names a run, so set sampler.enable_sampling to false.")
    if not config.trains_on_stored:
        _idle(config, "data", ["where"], "data.train is run:NAME")
    else:
        _idle(config, "data", ["val_split_ratio", "order_by"], "data.train is a task file")
        if not config.evaluates:
            others = DataSettings.model_fields.keys() - {"train", "shuffle", "epochs"}
            _idle(config, "data", sorted(others), "data.train is a task file or data.eval is set")
    if config.samples:
        return
    if objective.algorithm.trains_on_pairs:
        raise ValueError(f"{objective.loss} samples its pairs: sampler.enable_sampling is false.")
    if objective.algorithm.reads_rewards and not config.trains_on_stored:
        raise ValueError(
            "With sampling off, a task file has no rewards to compare. Set objective.loss to "
            "CrossEntropy with no advantage filter, or data.train to run:NAME."
        )
    unless = "sampler.enable_sampling is true"
    _idle(config, "objective", ["max_trained_count"], f"{unless} (data.epochs repeats the data)")
    _idle(config, "objective", ["resample_error_records", "out_of_date_decay"], unless)
    _idle(config, "sampler", ["num_generations", "max_staleness", "update_in_flight"], unless)
    _idle(config, "learner", ["max_replaced_groups"], unless)
    _idle(config, "data", ["wait_for_tasks", "skip_flat_after"], unless)
    _idle(config, "sampler", ["remove_experience"], unless)
    _idle(config, "model", ["routing_replay"], unless)
    if config.warm_start:
        raise ValueError(f"warm_start comes before RL, so it has no effect unless {unless}.")
    if not config.evaluates:
        # Conversations to imitate are shown the tools, and written in their format.
        shown = () if config.trains_on_stored else _SHAPE_DEMONSTRATIONS
        others = SamplerSettings.model_fields.keys() - {"enable_sampling", *shown}
        _idle(config, "sampler", sorted(others), f"{unless} or data.eval is set")


def _check_groups(config: Config) -> None:
    size, objective = config.sampler.num_generations, config.objective
    if any(reward.name == "pairwise" for reward in config.rewards):
        _idle(config, "objective", ["missing_eos_penalty"], "scores rank the pair, not a judge")
    if objective.algorithm.trains_on_pairs and size != 2:
        _idle(config, "sampler", ["num_generations"], "the loss trains on groups, not pairs")
    if config.samples and size == 1 and objective.algorithm.reads_rewards:
        other = " To learn from the teacher alone, set objective.reward_weight to 0."
        raise ValueError(
            "sampler.num_generations must be at least 2: advantages compare them."
            + (other if config.teaching else "")
        )
    if not objective.algorithm.reads_rewards:
        _idle(config, "data", ["skip_flat_after"], "the objective compares rewards")
    most = config.sampler.max_concurrent_rollouts
    if config.samples and most and most < (2 if objective.algorithm.trains_on_pairs else size):
        raise ValueError("sampler.max_concurrent_rollouts must hold at least one whole group.")


def _check_replay(config: Config) -> None:
    objective, staleness = config.objective, config.sampler.max_staleness
    needed = (objective.max_trained_count - 1) * objective.retrained_interval
    if needed > staleness:
        raise ValueError(
            f"objective.max_trained_count = {objective.max_trained_count} reuses a group "
            f"{needed} steps after its first use, so sampler.max_staleness must be at least "
            f"{needed}, not {staleness}."
        )
    if staleness == 0:
        _idle(config, "objective", ["out_of_date_decay"], "sampler.max_staleness is above 0")
        _idle(config, "sampler", ["update_in_flight"], "sampler.max_staleness is above 0")


def _check_updates(config: Config) -> None:
    learner = config.learner
    if learner.mini_batches > learner.groups_per_step:
        raise ValueError("learner.mini_batches cannot exceed learner.groups_per_step.")
    on_policy = config.samples and config.sampler.max_staleness == 0
    if (on_policy or config.objective.proximal == "recompute") and learner.updates_per_step == 1:
        _idle(
            config,
            "objective",
            ["beta1", "beta2"],
            "a ratio can leave 1, which on-policy or under proximal: recompute needs "
            "learner.mini_batches or learner.num_iterations above 1",
        )


def _check_episodes(config: Config) -> None:
    is_paid = config.sampler.environment or config.sampler.outside_agents
    if not is_paid and any(r.name == "environment" for r in config.rewards):
        raise ValueError(
            "rewards has `environment`, but sampler.environment is not set, "
            "nor sampler.outside_agents."
        )
    sources = [*split_list(config.data.train), *config.data.eval_sources]
    if not is_paid and any(source.partition("(")[0] == SEEDS for source in sources):
        raise ValueError(
            f"{SEEDS} holds only seeds, so it needs sampler.environment or sampler.outside_agents."
        )
    if config.objective.algorithm.trains_on_pairs and config.sampler.new_context != "disabled":
        raise ValueError(
            f"sampler.new_context splits an episode into rows, and {config.objective.loss} "
            "compares whole sequences. Remove it, or choose another objective.loss."
        )
    if config.objective.algorithm.trains_on_pairs:
        _idle(
            config,
            "sampler",
            ["history_tools", "outside_agents"],
            "the loss trains on groups, not pairs",
        )


def _idle(config: Config, section: str, keys: list[str], unless: str) -> None:
    getattr(config, section).refuse_idle(keys, unless, prefix=f"{section}.")
