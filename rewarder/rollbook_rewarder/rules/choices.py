"""Multiple choice: finding the letter that a reply means."""

import re

from rollbook_core.records import Task
from rollbook_core.replies import first_block
from rollbook_rewarder.reward import NOT_APPLICABLE
from rollbook_rewarder.rules.text import malformed

# Latin letters only, so that a letter is still alone amid Chinese.
_WORD = "[0-9A-Za-zÀ-ɏ]"


def _patterns(capitals: str) -> list[re.Pattern[str]]:
    either_case = f"([{capitals}{capitals.lower()}])"
    lone = f"(?<!{_WORD})([{capitals}])(?!{_WORD})"
    in_order = [
        rf"(?<!{_WORD})(?i:answer|choice|option)\s*+(?i:is)?\s*+[:：]?\s*+\(?{lone}",
        rf"\({either_case}\)",
        rf"{lone}[.)]",
        rf"\A{either_case}\Z",
        rf"(?!I){lone}",
    ]
    return [re.compile(pattern) for pattern in in_order]


_ANY_LETTER, _A_TO_G = _patterns("A-Z"), _patterns("A-G")


def read_letter(task: Task) -> str:
    letter = task.answer.strip().upper() if isinstance(task.answer, str) else ""
    if not re.fullmatch("[A-Z]", letter):
        raise malformed(task, "one letter")
    return letter


def single_choice(completion: str, letter: str) -> bool:
    return _letter(completion, _ANY_LETTER) == letter


def read_mqa(task: Task) -> object:
    if task.columns.get("task_type") != "mqa":
        return NOT_APPLICABLE
    text = task.answer if isinstance(task.answer, str) else ""
    if (letter := _letter(first_block(text, "answer") or text, _A_TO_G)) is None:
        raise malformed(task, "a letter from A to G")
    return letter


def mqa_answer(completion: str, letter: str) -> bool:
    return _letter(first_block(completion, "answer") or "", _A_TO_G) == letter


def _letter(text: str, patterns: list[re.Pattern[str]]) -> str | None:
    text = text.strip()
    return next((found[1].upper() for each in patterns if (found := each.search(text))), None)
