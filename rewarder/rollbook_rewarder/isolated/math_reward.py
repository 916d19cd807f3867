"""The `math` reward: finds the answer here, and compares it in a child process."""

from typing import Any

from rollbook_core.records import Task
from rollbook_core.replies import final_answer
from rollbook_rewarder.isolated.pool import Pool
from rollbook_rewarder.isolated.rewards import IsolatedReward
from rollbook_rewarder.reward import Outcome, Request
from rollbook_rewarder.rules.text import read_schema, read_texts
from rollbook_rewarder.settings import RewardSettings

_MATH_CHARACTERS = 2000


class MathReward(IsolatedReward):
    def __init__(self, settings: RewardSettings, pool: Pool) -> None:
        super().__init__(settings, pool, "maths", 10)
        self.derived_version = "2"  # raise it with any change that can alter a value

    def read(self, task: Task) -> tuple[list[str], str | None]:
        return read_texts(task), read_schema(task)

    async def score(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        accepted, schema = reference
        texts = (_math_excerpt(request.completions[place], schema) for place in places)
        return await self._call_each([(text, accepted) for text in texts])


def _math_excerpt(completion: str, schema: str | None) -> str:
    """Return the part that holds the answer: math-verify's search is far from linear."""
    completion = final_answer(completion, schema)
    if schema == "boxed":
        return f"\\boxed{{{completion[:_MATH_CHARACTERS]}}}"
    boxed, tail = completion.rfind("\\boxed"), max(0, len(completion) - _MATH_CHARACTERS)
    start = boxed if 0 <= boxed < tail else tail
    return completion[start : start + _MATH_CHARACTERS]
