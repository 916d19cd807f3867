"""Built-in rewards that take linear time, and so need no process or deadline.

A rule is a function of a completion and a reference. The reference comes from a reader, a function
of the task that raises ValueError if the task's answer is malformed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollbook_core.types import Task
from rollbook_rewarder.reward import Outcome, Request, Reward
from rollbook_rewarder.rules import answers, boxes, choices, diversity, gui, reasoning, temporal
from rollbook_rewarder.settings import RewardSettings


@dataclass(frozen=True)
class Rule:
    score: Callable[..., Any]
    read: Callable[[Task], Any] | None = None
    sees_group: bool = False
    version: str = "1"  # raise it with any change that can alter a value


RULES = {
    "exact_match": Rule(answers.exact_match, answers.read_accepted, version="3"),
    "precision_match": Rule(answers.precision_match, answers.read_folded, version="2"),
    "last_number": Rule(answers.last_number, answers.read_number, version="2"),
    "single_choice": Rule(choices.single_choice, choices.read_letter, version="2"),
    "mqa_answer_reward": Rule(choices.single_choice, choices.read_mqa, version="2"),
    "format_reward": Rule(reasoning.has_answer_block, version="2"),
    "format": Rule(reasoning.thinks_then_answers),
    "action_reward": Rule(gui.action_matches, gui.read_action, version="2"),
    "iou": Rule(temporal.iou, temporal.read_span, version="2"),
    "iou_v2": Rule(temporal.iou_v2, temporal.read_span_and_duration, version="2"),
    "one_box_format": Rule(boxes.has_one_box, version="2"),
    "one_box_iou": Rule(boxes.box_iou, boxes.read_box, version="2"),
    "reward_timestep_pair": Rule(reasoning.timestep_pair, version="2"),
    "reward_think_length": Rule(reasoning.think_length, version="2"),
    "reward_keyword_usage": Rule(reasoning.keyword_usage, version="2"),
    "reward_paragraph_structure": Rule(reasoning.paragraph_structure, version="2"),
    "diversity_reward_func": Rule(diversity.diversity, sees_group=True),
}


class RuleReward(Reward):
    def __init__(self, settings: RewardSettings) -> None:
        super().__init__(settings)
        self._rule = RULES[settings.name]
        self.sees_group, self.derived_version = self._rule.sees_group, self._rule.version

    def read(self, task: Task) -> Any:
        return self._rule.read(task) if self._rule.read else None

    def score_now(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        if self.sees_group:
            values = self._rule.score(request.completions)
            return [values[place] for place in places]
        arguments = (reference,) if self._rule.read else ()
        return [float(self._rule.score(request.completions[p], *arguments)) for p in places]
