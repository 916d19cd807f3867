"""`rollbook doctor`: what is wrong, in plain words, and what to do about it."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Note:
    level: Literal["ok", "note", "warning", "problem"]
    topic: str
    text: str
