"""Score rows that hold a `completion`, an `answer` and other columns. Print each with `reward`."""

import argparse
import sys

from pydantic import ValidationError, field_validator

from rollbook.cli.commands.tasks import add_reading_arguments, data_settings, json_line
from rollbook.output.terminal import number, printable
from rollbook_core.config import Section
from rollbook_core.data import read_rows
from rollbook_core.data.completions import CompletionReader
from rollbook_core.errors import ConfigError, DataError, RunError
from rollbook_rewarder.rescore import Mean
from rollbook_rewarder.score_file import describe, score_rows
from rollbook_rewarder.scorer import Scorer
from rollbook_rewarder.settings import RewarderSettings, RewardSettings


class _Sections(Section):
    """The part of a run's config that scoring reads."""

    rewards: list[RewardSettings] = []  # noqa: RUF012 - Pydantic copies it
    rewarder: RewarderSettings = RewarderSettings()
    system_prompt: str | None = None  # from `data`; a judge is shown it

    @field_validator("rewards", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str | dict) else value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="JSONL, or any format of a task file")
    add_reward_arguments(parser)
    add_reading_arguments(parser)


def add_reward_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reward",
        action="append",
        default=[],
        metavar="NAME[=WEIGHT]",
        help="a built-in reward or file.py:function; repeat it for a sum",
    )
    parser.add_argument(
        "--config", help="a YAML file whose `rewards` and `rewarder` are used, as a run's config"
    )


def scorer_from(arguments: argparse.Namespace) -> Scorer:
    """`--reward` replaces the config's list, and keeps the options of an entry that it names."""
    sections = _read_sections(arguments.config) if arguments.config else _Sections()
    listed = {entry.label or entry.name: entry for entry in sections.rewards}
    rewards = [_entry(text, listed) for text in arguments.reward] or sections.rewards
    if not rewards:
        raise ConfigError("Name a reward with --reward, or give a --config that has `rewards`.")
    return Scorer(rewards, sections.rewarder)


def run(arguments: argparse.Namespace) -> int:
    count, errors, first_error, mean = 0, 0, "", Mean()
    data = data_settings(arguments)
    rows = read_rows(arguments.file, encoding=data.encoding)
    reader = CompletionReader(tuple(data.columns.items()), arguments.file)
    system_prompt = _read_sections(arguments.config).system_prompt if arguments.config else None
    with scorer_from(arguments) as scorer:
        for row, verdict in score_rows(scorer, rows, reader, system_prompt):
            added = describe(verdict)
            print(json_line(row | added))
            count += 1
            mean.add(verdict.reward)
            if "reward_error" in added and verdict.reward is None:
                failed = (f"{each.function}: {each.error}" for each in verdict.scores if each.error)
                errors, first_error = errors + 1, first_error or "; ".join(failed)
    if not count:
        raise DataError(f"{arguments.file}: holds no rows.")
    sys.stdout.flush()
    summary = f"Scored {mean.count:,} of {count:,} rows, mean reward {number(mean.value, '.4f')}."
    if errors:
        summary += f" {errors:,} failed, first with {first_error}"
    if errors > scorer.settings.max_failure_rate * count:
        raise RunError(summary)
    print(printable(summary, keep_lines=True), file=sys.stderr)
    return 0


def _entry(text: str, listed: dict[str, RewardSettings]) -> RewardSettings:
    name, _, weight = text.rpartition("=")
    if not name or ":" in weight:  # no weight, or an = in a file's name
        name, weight = text, ""
    known = dict(listed[name]) if name in listed else {"name": name}
    try:
        # What is asked for by name counts, even a metric.
        return RewardSettings.model_validate(known | {"weight": weight or known.get("weight") or 1})
    except ValidationError as error:
        first = error.errors()[0]
        hint = "the weight must be a number." if first["loc"] else "give its model in a --config."
        raise ConfigError(f"--reward {text}: {hint}") from None


def _read_sections(source: str) -> _Sections:
    from rollbook.config.messages import explain
    from rollbook.config.reading import find_config, read_config

    path = find_config(source)
    values, origins = read_config(path, ())
    sections = {name: value for name, value in values.items() if name in ("rewards", "rewarder")}
    if isinstance(data := values.get("data"), dict):
        sections["system_prompt"] = data.get("system_prompt")
    try:
        return _Sections.model_validate(sections)
    except ValidationError as error:
        raise ConfigError(explain(error, origins, str(path))) from None
