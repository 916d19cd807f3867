"""What a user's function asks for, and so which trainer's convention it follows."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Shape(Enum):
    """What one call scores."""

    TEXT = "one completion"
    GROUP = "a list of completions, with every column as a list"
    RECORD = "one of EasyR1's records"
    RECORDS = "a list of EasyR1's records"


# The first of these parameters that a function has decides how it is called.
_SHAPES = {
    "completion": Shape.TEXT,
    "solution_str": Shape.TEXT,  # verl
    "completions": Shape.GROUP,  # TRL and ms-swift
    "solution_strs": Shape.GROUP,  # verl's batch manager
    "reward_input": Shape.RECORD,
    "reward_inputs": Shape.RECORDS,
    "prompts": Shape.GROUP,
    "completion_ids": Shape.GROUP,
    "predicts": Shape.GROUP,  # this and the rest: verl's own scorers, and early EasyR1
    "predict": Shape.TEXT,
    "predict_str": Shape.TEXT,
    "model_output": Shape.TEXT,
}
_REWARD_TYPES = {"sequential": Shape.RECORD, "batch": Shape.RECORDS}


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    required: tuple[str, ...]
    positional_only: tuple[str, ...]
    takes_kwargs: bool
    is_async: bool
    is_swift: bool  # it is an ms-swift reward class
    reward_type: str  # an EasyR1 file's REWARD_TYPE
    constructor_options: tuple[str, ...]  # those that went to a class's constructor

    @property
    def subject(self) -> str | None:
        """The parameter that takes what is scored. EasyR1 and ms-swift give it by position."""
        for name in _SHAPES:
            if name in self.names:
                return name
        is_by_position = self.is_swift or self.reward_type in _REWARD_TYPES
        return self.names[0] if self.names and is_by_position else None

    @property
    def shape(self) -> Shape:
        subject = self.subject
        by_name = _SHAPES.get(subject) if subject else None
        if by_name in (Shape.TEXT, Shape.GROUP):
            return by_name
        if subject and self.reward_type in _REWARD_TYPES:
            return _REWARD_TYPES[self.reward_type]
        if by_name:
            return by_name
        return Shape.GROUP if self.is_swift else Shape.TEXT

    @property
    def scores_whole_group(self) -> bool:
        return self.shape in (Shape.GROUP, Shape.RECORDS)

    def accepts(self, name: str) -> bool:
        return self.takes_kwargs or name in self.names


@dataclass(frozen=True)
class FunctionInfo:
    """What a process reports of a function that it has loaded."""

    signature: Signature
    source_digest: str | None  # None if the config gives the version


def read_signature(
    function: Callable[..., object],
    is_class: bool,
    reward_type: str,
    constructor_options: tuple[str, ...],
) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    needed = [p for p in parameters if p.default is p.empty]
    names = tuple(p.name for p in parameters if p.kind in BY_KEYWORD)
    is_orm = any(base.__name__ in ("ORM", "AsyncORM") for base in type(function).__mro__)
    return Signature(
        names,
        required=tuple(p.name for p in needed if p.kind in BY_KEYWORD),
        positional_only=tuple(p.name for p in needed if p.kind is p.POSITIONAL_ONLY),
        takes_kwargs=any(p.kind is p.VAR_KEYWORD for p in parameters),
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        is_swift=is_orm or (is_class and "prompts" not in names),  # only TRL gives `prompts`
        reward_type=reward_type,
        constructor_options=constructor_options,
    )


class RewardInput(dict[str, object]):
    """EasyR1's record. A length that is not known is left out, not guessed."""

    def __missing__(self, key: str) -> object:
        if key == "response_length":
            raise LookupError("response_length needs a column of that name, or completion_ids")
        raise KeyError(key)
