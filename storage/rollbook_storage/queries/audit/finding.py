"""The result of one check."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Self

_EXAMPLES = 5


@dataclass(frozen=True)
class Finding:
    check: str
    claim: str
    violations: int
    examples: list[str]

    @classmethod
    def of(cls, check: str, claim: str, cases: Iterable[str]) -> Self:
        examples = list(islice(rest := iter(cases), _EXAMPLES))
        return cls(check, claim, len(examples) + sum(1 for _ in rest), examples)
