"""What a user's function asks for, and so which trainer's convention it follows."""

from dataclasses import dataclass
from enum import Enum


class Shape(Enum):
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
    takes_any: bool
    is_async: bool
    is_swift: bool  # it is an ms-swift reward class
    reward_type: str  # an EasyR1 file's REWARD_TYPE
    used_options: tuple[str, ...]  # those that went to a class's constructor

    @property
    def subject(self) -> str | None:
        """The parameter that takes what is scored. EasyR1 and ms-swift give it by position."""
        known = next((name for name in _SHAPES if name in self.names), None)
        is_by_position = self.is_swift or self.reward_type in _REWARD_TYPES
        return known or (self.names[0] if self.names and is_by_position else None)

    @property
    def shape(self) -> Shape:
        if self.subject in _SHAPES and not str(self.subject).startswith("reward_input"):
            return _SHAPES[self.subject]
        if self.subject and self.reward_type in _REWARD_TYPES:
            return _REWARD_TYPES[self.reward_type]
        return _SHAPES.get(self.subject or "", Shape.GROUP if self.is_swift else Shape.TEXT)

    @property
    def sees_group(self) -> bool:
        return self.shape in (Shape.GROUP, Shape.RECORDS)

    def accepts(self, name: str) -> bool:
        return self.takes_any or name in self.names


class RewardInput(dict[str, object]):
    """EasyR1's record. A length that is not known is left out, not guessed."""

    def __missing__(self, key: str) -> object:
        if key == "response_length":
            raise LookupError("response_length needs a column of that name, or completion_ids")
        raise KeyError(key)
