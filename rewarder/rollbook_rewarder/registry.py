"""The kinds of reward: which one a name means, which options it may have, and how it is built.

An entry of `rewards` has one flat set of keys, but its name decides which of them are read, as the
tag of a union does. Each kind declares its own, and any other that is set is refused here.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from rollbook_core.config import Section
from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_core.plugins.loading import is_plugin
from rollbook_rewarder.episodes import EnvironmentReward
from rollbook_rewarder.isolated.gym_reward import GymReward
from rollbook_rewarder.isolated.math_reward import MathReward
from rollbook_rewarder.isolated.pool import ProcessPool
from rollbook_rewarder.isolated.rewards import FunctionReward, ModelReward
from rollbook_rewarder.judges.client import Judge, read_scorer_agent
from rollbook_rewarder.judges.rewards import JUDGE_REWARDS, JudgeReward
from rollbook_rewarder.reward import Reward
from rollbook_rewarder.rules import RULES, RuleReward
from rollbook_rewarder.settings import RewarderSettings, RewardSettings
from rollbook_rewarder.unit_tests.reward import UnitTestReward

BUILT_IN: dict[str, type[Reward]] = {
    **dict.fromkeys(RULES, RuleReward),
    **JUDGE_REWARDS,
    "environment": EnvironmentReward,
    "math": MathReward,
    "reasoning_gym": GymReward,
    "reward_model": ModelReward,
    "unit_tests": UnitTestReward,
}


def kind_of(name: str) -> type[Reward] | None:
    return FunctionReward if is_plugin(name) else BUILT_IN.get(name)


def default_weight(name: str) -> float:
    return RULES[name].default_weight if name in RULES else 1.0


def build_rewards(entries: Sequence[RewardSettings], settings: RewarderSettings) -> list[Reward]:
    """Make a reward of each entry. No process is started, and no judge is called."""
    # Each of the user's files has processes of its own, and so has `math`.
    pools: defaultdict[str, ProcessPool] = defaultdict(lambda: ProcessPool(settings.processes))
    judge_settings, template = settings.judge, None
    if settings.agent_config_path:
        judge_settings, template = read_scorer_agent(settings.agent_config_path)
    shared_judge = Judge(judge_settings) if judge_settings else None

    def build(entry: RewardSettings) -> Reward:
        if (kind := kind_of(entry.name)) is None:
            names = sorted(BUILT_IN)
            raise ConfigError(
                f"rewards: {entry.name!r} is unknown.{did_you_mean(entry.name, names)} Name your "
                f"own as file.py:function, or one of {', '.join(names)}."
            )
        if issubclass(kind, JudgeReward):
            return kind(entry, shared_judge, template)
        if issubclass(kind, MathReward):
            return kind(entry, pools[""])
        if issubclass(kind, GymReward):
            return kind(entry, pools[entry.name])
        if issubclass(kind, FunctionReward):
            file = entry.name.rpartition(":")[0]
            return kind(entry, pools[file], settings.max_async_calls)
        return kind(entry)

    rewards = [build(entry) for entry in entries]
    labels = [reward.label for reward in rewards]
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise ConfigError(f"rewards: {twice[0]} is listed twice. Remove one, or give it a label.")
    if entries and not any(entry.weight for entry in entries):
        raise ConfigError("rewards: at least one needs a weight other than 0, which only logs.")
    return rewards


def check_entry_options(entry: RewardSettings) -> None:
    """Raise ValueError if an entry sets an option that only other kinds of reward read."""
    own_kind = kind_of(entry.name)
    in_use = own_kind.entry_options if own_kind else ()
    notes = {"timeout": " (a judge has judge.timeout)"}
    _refuse_unread(entry, in_use, lambda kind: kind.entry_options, "name", notes)


def check_rewarder_options(rewards: Sequence[Reward], settings: RewarderSettings) -> None:
    """Raise ConfigError if `rewarder` sets an option that none of these rewards reads."""
    in_use = {key for reward in rewards for key in reward.rewarder_options_for(reward.settings)}
    notes = dict.fromkeys(JudgeReward.rewarder_options, ", and has no judge of its own")
    try:
        _refuse_unread(settings, in_use, lambda kind: kind.rewarder_options, "a reward", notes)
    except ValueError as error:
        raise ConfigError(f"rewarder.{error}") from None


def _refuse_unread(
    section: Section,
    in_use: Collection[str],
    declared_by: Callable[[type[Reward]], tuple[str, ...]],
    subject: str,
    notes: Mapping[str, str],
) -> None:
    """Refuse a declared option that is set but not in use, and name the rewards that read it."""
    kinds = BUILT_IN | {"your own function": FunctionReward}
    for option in type(section).model_fields:
        readers = [name for name, kind in kinds.items() if option in declared_by(kind)]
        if readers and option not in in_use:
            *others, last = readers
            names = f"{', '.join(others)} or {last}" if others else last
            section.refuse_idle([option], f"{subject} is {names}{notes.get(option, '')}")
