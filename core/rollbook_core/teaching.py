"""What an algorithm asks of teachers, and what a teacher says of a rollout.

A teacher is a model that scores the tokens that the policy sampled. It runs in a worker of its own,
and its log-probs reach the learner through the store.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rollbook_core.errors import DataError, did_you_mean
from rollbook_core.types import Floats, Ids, Message, Task

DEFAULT_TEACHER = "default"
TEACHER_COLUMN = "teacher"
_FIELD = re.compile(r"\{([^\W\d]\w*)\}")


@dataclass(frozen=True)
class Teaching:
    models: Mapping[str, str | None]  # by name. None is the model that the run began with
    top_k: int = 0
    hint: str | None = None  # with a task's fields in braces

    def teacher_of(self, task: Task) -> str:
        if list(self.models) == [DEFAULT_TEACHER]:
            return DEFAULT_TEACHER
        chosen = task.columns.get(TEACHER_COLUMN)
        name = DEFAULT_TEACHER if chosen in (None, "") else str(chosen).strip()
        if name in self.models:
            return name
        known = f"objective.teacher_model has {', '.join(self.models)}"
        if name == DEFAULT_TEACHER:
            raise DataError(f"it has no `{TEACHER_COLUMN}`, and {known} but no {DEFAULT_TEACHER}.")
        hint = did_you_mean(name, self.models)
        raise DataError(f"its `{TEACHER_COLUMN}` is {name!r:.80}, but {known}.{hint}")

    def hint_for(self, task: Task) -> str | None:
        """A task in which a field of the hint is empty gets no hint."""
        if self.hint is None:
            return None
        fields = task.columns | {"answer": task.answer}
        names = _FIELD.findall(self.hint)
        if missing := [name for name in names if name not in fields]:
            raise DataError(
                f"objective.teacher_hint needs `{missing[0]}`, but the task's fields are "
                f"{', '.join(fields)}."
            )
        if any(fields[name] in (None, "") for name in names):
            return None
        return _FIELD.sub(lambda found: str(fields[found[1]]), self.hint)

    def check(self, task: Task) -> None:
        self.teacher_of(task)
        self.hint_for(task)


def with_hint(messages: list[Message], hint: str | None) -> list[Message]:
    """Add it to the user's last message, or else to the last of any kind."""
    if hint is None:
        return messages
    asked = [place for place, each in enumerate(messages) if each["role"] == "user"]
    place = asked[-1] if asked else len(messages) - 1
    hinted = messages[place] | {"content": f"{messages[place]['content']}\n\n{hint}"}
    return [*messages[:place], hinted, *messages[place + 1 :]]


@dataclass(frozen=True, eq=False)
class TokenScores:
    """A model's plain log-probs of some tokens, and of the k that it finds likeliest in each place.

    `top_ids` and `top_logprobs` are [tokens, k], best first. A log-prob of -inf marks a gap.
    """

    logprobs: Floats
    top_ids: Ids
    top_logprobs: Floats

    @classmethod
    def of(cls, tokens: Sequence[int], lines: Sequence[Mapping[int, float]], top_k: int) -> Self:
        """Each line has the log-probs of its token and of the likeliest, as vLLM lists them."""
        best = [sorted(line, key=line.__getitem__, reverse=True)[:top_k] for line in lines]
        values = [[line[each] for each in ids] for line, ids in zip(lines, best, strict=True)]
        return cls(
            np.array([line[token] for token, line in zip(tokens, lines, strict=True)], np.float32),
            np.array(best, np.int32).reshape(len(lines), top_k),
            np.array(values, np.float32).reshape(len(lines), top_k),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __getitem__(self, places: slice | NDArray[np.int64]) -> Self:
        return type(self)(*(values[places] for values in vars(self).values()))


@dataclass(frozen=True)
class TeacherScore:
    """It has the scores of all of a trajectory's sampled tokens, in order, or else an error."""

    teacher: str
    version: str
    tokens: TokenScores | None
    error: str | None = None
