"""From the config's `rewards` to rewards that can run. Nothing is started here."""

from collections import defaultdict
from collections.abc import Sequence

from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.plugins.loading import is_plugin
from rollbook_rewarder.episodes import EnvironmentReward
from rollbook_rewarder.isolated.math_reward import MathReward
from rollbook_rewarder.isolated.pool import Pool
from rollbook_rewarder.isolated.rewards import FunctionReward, ModelReward
from rollbook_rewarder.judges.agent_config import read_scorer_agent
from rollbook_rewarder.judges.client import Judge
from rollbook_rewarder.judges.rewards import JUDGE_REWARDS, Correctness
from rollbook_rewarder.reward import Reward
from rollbook_rewarder.rules import RULES, RuleReward
from rollbook_rewarder.settings import RewarderSettings, RewardSettings

BUILT_IN = sorted([*RULES, *JUDGE_REWARDS, "environment", "math", "reward_model"])


def build_rewards(entries: Sequence[RewardSettings], settings: RewarderSettings) -> list[Reward]:
    pools: defaultdict[str, Pool] = defaultdict(lambda: Pool(settings.processes))  # by file
    judge, agent_template = settings.judge, None
    if settings.agent_config_path:
        judge, agent_template = read_scorer_agent(settings.agent_config_path)
    shared_judge = Judge(judge) if judge else None

    def build(entry: RewardSettings) -> Reward:
        if entry.name in RULES:
            return RuleReward(entry)
        if entry.name in JUDGE_REWARDS:
            return _judge_reward(entry, shared_judge, agent_template)
        if entry.name == "environment":
            return EnvironmentReward(entry)
        if entry.name == "math":
            return MathReward(entry, pools[""])
        if entry.name == "reward_model":
            return ModelReward(entry)
        if is_plugin(entry.name):
            pool = pools[entry.name.rpartition(":")[0]]
            return FunctionReward(entry, pool, settings.max_async_calls)
        raise ConfigError(
            f"rewards: {entry.name!r} is unknown.{did_you_mean(entry.name, BUILT_IN)} Name your "
            f"own as file.py:function, or one of {', '.join(BUILT_IN)}."
        )

    rewards = [build(entry) for entry in entries]
    labels = [reward.label for reward in rewards]
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise ConfigError(f"rewards: {twice[0]} is listed twice. Remove one, or give it a label.")
    if not any(entry.weight for entry in entries):
        raise ConfigError("rewards: at least one needs a weight other than 0, which only logs.")
    return rewards


def refuse_idle_settings(entries: Sequence[RewardSettings], settings: RewarderSettings) -> None:
    try:
        if not any(entry.name in JUDGE_REWARDS and not entry.judge for entry in entries):
            settings.refuse_idle(["judge", "agent_config_path"], "a reward uses that judge")
        if not any(entry.runs_in_pool for entry in entries):
            settings.refuse_idle(["processes"], "a reward is math or your own function")
        if not any(is_plugin(entry.name) for entry in entries):
            settings.refuse_idle(["max_async_calls"], "a reward is your own function")
    except ValueError as error:
        raise ConfigError(f"rewarder.{error}") from None


def _judge_reward(entry: RewardSettings, shared: Judge | None, template: str | None) -> Reward:
    if (judge := Judge(entry.judge) if entry.judge else shared) is None:
        raise ConfigError(
            f"rewards: {entry.name} needs a judge. Set rewarder.judge.base_url and "
            "rewarder.judge.model, or rewarder.agent_config_path."
        )
    kind = JUDGE_REWARDS[entry.name]
    # The agent file's template asks for correct or incorrect, so it suits no other kind.
    inherited = template if kind is Correctness and judge is shared else None
    return kind(entry, judge, entry.judge_prompt_template or inherited)
