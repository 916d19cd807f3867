"""`rollbook doctor`: what is wrong, in plain words, and what to do about it.

environment.py tries what a config needs of this machine before a run. run.py reads a live or
finished run's rows for the usual signs of trouble. Both yield `Note`s, and neither changes a run.
"""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "note", "warning", "problem"]


@dataclass(frozen=True)
class Note:
    level: Level
    topic: str
    text: str
