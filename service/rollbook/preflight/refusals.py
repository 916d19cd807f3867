"""Refusing to resume a run, with the commands that do what the user may have wanted.

Only the caller knows how the run was asked for, so a way on is kept as what to add to that. The
command line spells it out as a whole command, and in Python it is a list of overrides.
"""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from rollbook.config import Config
from rollbook.config.schema import RUN_PREFIX
from rollbook.runs import WARM_START_SUFFIX
from rollbook_core.errors import ConfigError
from rollbook_storage.store import Run

NO_PARENT: dict[str, object] = {"run.parent": None, "run.parent_step": None}


@dataclass(frozen=True)
class Way:
    purpose: str  # follows "To"
    changes: Mapping[str, object] = field(default_factory=dict)
    command: str = "train"

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={as_typed(value)}" for key, value in self.changes.items()]


class RefusedResumeError(ConfigError):
    def __init__(self, cause: str, ways: Sequence[Way]) -> None:
        lines = [
            f"To {way.purpose}, add the overrides {json.dumps(way.overrides, ensure_ascii=False)}."
            if way.command == "train"
            else f"To {way.purpose}, run `rollbook {way.command}` on this config."
            for way in ways
        ]
        super().__init__("\n".join([cause, *lines]))
        self.cause, self.ways = cause, ways

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.cause, self.ways)


@contextmanager
def naming_commands(config: str, overrides: Sequence[str]) -> Iterator[None]:
    """Have a refusal give each way on as a command that begins as the user's own did."""
    try:
        yield
    except RefusedResumeError as error:
        lines = [error.cause]
        for way in error.ways:
            kept = [each for each in overrides if each.partition("=")[0] not in way.changes]
            words = ["rollbook", way.command, config, *kept, *way.overrides]
            lines += [f"To {way.purpose}:", f"    {shlex.join(words)}"]
        raise ConfigError("\n".join(lines)) from None


def afresh(config: Config, run: Run) -> Way:
    return Way("start afresh with this config", _as_a_new_run(config, run))


def from_its_weights(config: Config, run: Run, step: int) -> Way:
    return with_weights_of(config, run.name, step, _as_a_new_run(config, run))


def with_weights_of(config: Config, name: str, step: int, changes: dict[str, object]) -> Way:
    changes = changes | {"model.name": f"{RUN_PREFIX}{name}@{step}"}
    inherited = {
        "model.adapter": config.model.adapter,
        "model.revision": config.model.revision,
        "warm_start": config.warm_start,
    }
    changes |= {key: None for key, value in inherited.items() if value}
    return Way(f"start a new run from the weights of step {step}", changes)


def as_a_branch(config: Config, run: Run, step: int) -> Way:
    changes = {"run.name": _free_name(config, run), "run.parent": run.name, "run.parent_step": step}
    if step >= config.learner.max_steps:
        changes["learner.max_steps"] = 2 * step
    return Way(f"go on from step {step} with this config, as a branch of the run", changes)


def _as_a_new_run(config: Config, run: Run) -> dict[str, object]:
    return {"run.name": _free_name(config, run)} | (NO_PARENT if config.run.parent else {})


def _free_name(config: Config, run: Run) -> str:
    stem, taken = run.name.removesuffix(WARM_START_SUFFIX), run.store.run_names()
    names = (f"{stem}-{number}" for number in count(2))
    return next(n for n in names if n not in taken and not (config.run.folder.parent / n).exists())


def as_typed(value: object) -> str:
    """Return what an override reads back as this value."""
    is_plain = isinstance(value, str) and value[:1].isalpha() and shlex.quote(value) == value
    is_word = is_plain and str(value).lower() not in ("true", "false", "null", "yes", "no")
    return str(value) if is_word else json.dumps(value, ensure_ascii=False)
