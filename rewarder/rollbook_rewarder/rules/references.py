"""Reading a task's reference answer, and saying what is wrong with a malformed one."""

import math
import re
import reprlib
from decimal import Decimal

from rollbook_core.data.schemas.chat import last_user_message
from rollbook_core.data.schemas.values import as_float
from rollbook_core.models.replies import parse_json
from rollbook_core.types import Task

_WORKED = re.compile(r"(?:^|\s)####")
_TAG_NAME = re.compile(r"[\w.:-]+")


def read_schema(task: Task) -> str | None:
    schema = task.columns.get("answer_schema") or None
    if schema is not None and not (isinstance(schema, str) and _TAG_NAME.fullmatch(schema)):
        raise ValueError(f"needs `answer_schema` to be a tag's name or boxed, not {show(schema)}")
    return schema


def last_question(task: Task) -> str:
    if isinstance(task.prompt, str):
        return task.prompt
    content = last_user_message(task.prompt)["content"]
    if isinstance(content, list):
        return "\n".join(part.get("text") or "" for part in content)
    return str(content)


def given_answers(task: Task) -> list[object]:
    """Return the accepted answers, which Search-R1 keeps under `target` and SQuAD under `text`."""
    answer = task.answer
    if isinstance(answer, dict) and answer.keys() == {"target"}:
        answer = answer["target"]
    elif isinstance(answer, dict) and answer.keys() == {"text", "answer_start"}:
        answer = answer["text"]
    return answer if isinstance(answer, list) else [answer]


def read_texts(task: Task) -> list[str]:
    """Return the accepted answers: one, or a list. A worked solution gives what follows `####`."""
    texts = []
    for value in given_answers(task):
        is_nan = isinstance(value, float) and math.isnan(value)
        if is_nan or not isinstance(value, str | int | float):
            raise malformed(task, "text, a number or a list of them")
        texts += _spellings(value)
    if not texts or not all(texts):
        raise malformed(task, "text that is not empty")
    return texts


def _spellings(value: str | float) -> list[str]:
    if isinstance(value, float):  # tables turn 18 into 18.0, and Python writes 0.00001 as 1e-05
        plain = format(Decimal(str(value)), "f")
        return list(dict.fromkeys([plain.removesuffix(".0"), plain]))
    text = str(value).strip()
    final = _WORKED.split(text)[-1].strip()
    return [text if "\n" in final else final]  # a Markdown heading has more lines under it


def read_numbers(task: Task, count: int, shape: str) -> list[float]:
    """Return an answer that is a list of numbers, or JSON text of one."""
    values = parse_json(task.answer) if isinstance(task.answer, str) else task.answer
    if isinstance(values, list | tuple) and len(values) == count:
        numbers = [number for value in values if (number := as_float(value)) is not None]
        if len(numbers) == count:
            return numbers
    raise malformed(task, shape)


def malformed(task: Task, shape: str) -> ValueError:
    found = "the task has none" if task.answer is None else f"it is {show(task.answer)}"
    return ValueError(f"needs an `answer` that is {shape}, but {found}")


def show(value: object) -> str:
    short = reprlib.Repr()
    short.maxstring = 80
    return short.repr(value)
