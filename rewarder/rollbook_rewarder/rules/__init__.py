"""Built-in rewards that are plain functions of text.

A rule maps a completion and the task's reference to a score. The reference comes from the rule's
reader, a function of the task that raises ValueError if the task's answer is malformed. Rules take
linear time, so they run in the caller's thread with no process or deadline. To add one, write its
function and list it in `RULES`. `extraction` finds the final answer in a reply.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rollbook_core.types import Task
from rollbook_rewarder.reward import Outcome, Request, Reward
from rollbook_rewarder.rules import answers, choices, grounding, style
from rollbook_rewarder.settings import RewardSettings


@dataclass(frozen=True)
class Rule:
    score: Callable[..., float]  # of a completion, and of the reference if there is a reader
    read: Callable[[Task], object] | None = None
    version: str = "1"  # raise it with any change that can alter a value
    default_weight: float = 1.0


@dataclass(frozen=True)
class GroupRule:
    """A rule that scores each completion against the others of its group."""

    score: Callable[[Sequence[str]], list[float]]
    read: None = None
    version: str = "1"
    default_weight: float = 1.0


RULES: dict[str, Rule | GroupRule] = {
    "exact_match": Rule(answers.exact_match, answers.read_accepted, version="3"),
    "precision_match": Rule(answers.precision_match, answers.read_lowercase, version="2"),
    "last_number": Rule(answers.last_number, answers.read_number, version="2"),
    "single_choice": Rule(choices.single_choice, choices.read_letter, version="2"),
    "mqa_answer_reward": Rule(choices.single_choice, choices.read_mqa, version="2"),
    "format_reward": Rule(style.has_answer_block, version="2"),
    "format": Rule(style.thinks_then_answers),
    "action_reward": Rule(grounding.action_matches, grounding.read_action, version="2"),
    "iou": Rule(grounding.iou, grounding.read_span, version="2"),
    "iou_v2": Rule(grounding.iou_v2, grounding.read_span_and_duration, version="2"),
    "one_box_format": Rule(grounding.has_one_box, version="2"),
    "one_box_iou": Rule(grounding.box_iou, grounding.read_box, version="2"),
    "reward_timestep_pair": Rule(style.timestep_pair, version="2", default_weight=0.0),
    "reward_think_length": Rule(style.think_length, version="2", default_weight=0.0),
    "reward_keyword_usage": Rule(style.keyword_usage, version="2", default_weight=0.0),
    "reward_paragraph_structure": Rule(style.paragraph_structure, version="2", default_weight=0.0),
    "diversity_reward_func": GroupRule(style.diversity),
}


class RuleReward(Reward[object]):
    def __init__(self, settings: RewardSettings) -> None:
        super().__init__(settings)
        self._rule = RULES[settings.name]
        self.scores_whole_group = isinstance(self._rule, GroupRule)
        self.derived_version = self._rule.version

    def read_reference(self, task: Task) -> object:
        return self._rule.read(task) if self._rule.read else None

    def score_now(self, request: Request, reference: object, indices: list[int]) -> list[Outcome]:
        """Score in the caller's thread, which is what the scorer does with a rule."""
        rule = self._rule
        if isinstance(rule, GroupRule):
            values = rule.score(request.completions)
            return [values[index] for index in indices]
        completions = [request.completions[index] for index in indices]
        if rule.read is None:
            return [float(rule.score(completion)) for completion in completions]
        return [float(rule.score(completion, reference)) for completion in completions]

    async def score(self, request: Request, reference: object, indices: list[int]) -> list[Outcome]:
        return self.score_now(request, reference, indices)
