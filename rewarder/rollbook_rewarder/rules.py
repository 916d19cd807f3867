"""Rewards that compare a completion with the task's answer."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def exact_match(completion: str, answer: object) -> float:
    return float(completion.strip() == str(answer).strip())


def last_number(completion: str, answer: object) -> float:
    found = _last_number(completion)
    return float(found is not None and found == _last_number(str(answer)))


def _last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None
