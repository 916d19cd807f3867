"""The `reasoning_gym` reward: 1 if the final answer solves a generated task, and otherwise 0.

The answer is extracted here. Unless it is the reference itself, it is then checked in a child
process, because a generator's scorer may take for ever on it.
"""

import re
from importlib.metadata import version

from rollbook_core.data.generated.gym_tasks import COLUMN
from rollbook_core.named import require_extra
from rollbook_core.types import Task
from rollbook_rewarder.isolated.pool import HandlerSpec, ProcessPool
from rollbook_rewarder.isolated.rewards import IsolatedReward
from rollbook_rewarder.reward import NOT_APPLICABLE, NotApplicable, Outcome, Request
from rollbook_rewarder.rules.extraction.statements import (
    first_sentence,
    statements,
    without_emphasis,
    without_fonts,
)
from rollbook_rewarder.rules.references import read_schema
from rollbook_rewarder.settings import RewardSettings

_TIMEOUT = 10
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_CASELESS = {
    *("true", "false", "yes", "no"),
    *("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"),
}


class GymReward(IsolatedReward[Task]):
    entry_options = ("timeout",)
    rewarder_options = ("processes",)

    def __init__(self, settings: RewardSettings, pool: ProcessPool) -> None:
        require_extra("reasoning-gym", "rewards: reasoning_gym", "reasoning_gym")
        super().__init__(settings, pool, HandlerSpec("gym_check", {}, settings.timeout or _TIMEOUT))
        # Raise the first part with any change that can alter a value.
        self.derived_version = f"1-{version('reasoning-gym')}"

    def read_reference(self, task: Task) -> Task | NotApplicable:
        match task.columns.get(COLUMN):
            case None:
                return NOT_APPLICABLE
            case {"generator": str(), "options": dict(), "metadata": dict()}:
                read_schema(task)
                return task
        raise ValueError(f"needs `{COLUMN}` to hold a `generator`, its `options` and `metadata`")

    async def score(self, request: Request, reference: Task, indices: list[int]) -> list[Outcome]:
        origin, schema = reference.columns[COLUMN], read_schema(reference)
        oracle = None if reference.answer is None else str(reference.answer)
        entry = {"question": reference.prompt, "answer": oracle, "metadata": origin["metadata"]}
        answers = [spellings(request.completions[index], schema) for index in indices]
        outcomes: dict[tuple[str, ...], Outcome] = {(): 0.0}
        outcomes |= {each: 1.0 for each in answers if oracle and _is_among(oracle.strip(), each)}
        unknown = [each for each in dict.fromkeys(answers) if each not in outcomes]
        calls = [(origin["generator"], origin["options"], entry, each) for each in unknown]
        outcomes |= zip(unknown, await self._call_each(calls), strict=True)
        return [outcomes[each] for each in answers]


def _is_among(oracle: str, answers: tuple[str, ...]) -> bool:
    """Case counts in the word puzzles, but not in a verdict or a weekday."""
    if oracle.lower() in _CASELESS:
        return oracle.lower() in map(str.lower, answers)
    is_integer = re.fullmatch(r"-?[1-9][0-9]{3,99}", oracle)
    return oracle in answers or bool(is_integer and f"{int(oracle):,}" in answers)


def spellings(completion: str, schema: str | None = None) -> tuple[str, ...]:
    """Return the reply's one final answer, as it stands and without the markup around it."""
    if (stated := next(statements(completion, schema), None)) is None:
        return ()
    text = stated.text.strip()
    fenced = _FENCED.fullmatch(text)
    plain = fenced[1] if fenced else first_sentence(text) if stated.mark == "cue" else text
    bare = without_fonts(without_emphasis(plain)).strip().removesuffix(".").strip("$")
    return tuple(dict.fromkeys(filter(None, map(str.strip, (text, plain, bare)))))
