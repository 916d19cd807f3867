"""Read a task file and print the tasks it holds as JSONL."""

import argparse
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from rollbook.output.terminal import counted, printable
from rollbook_core.data import DataSettings, Findings, read_tasks
from rollbook_core.data.media import is_missing, media_of
from rollbook_core.data.sources import is_generated
from rollbook_core.errors import ConfigError
from rollbook_core.types import Task

# Each is a flag of the same name, which the settings convert and check.
_OPTIONS = {
    "val_split_ratio": "SHARE",
    "order_by": "COLUMN",
    "hf_config": "NAME",
    "hf_revision": "NAME",
    "train_split": "NAME",
    "sampling_seed": "N",
    "image_folders": "FOLDERS",
    "video_folder": "FOLDER",
    "preprocessed_data_path": "FOLDER",
    "prompt_type": "v1|v2|v3",
}
_SCHEMAS_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", nargs="+", help=_help("train"))
    add_reading_arguments(parser)
    add("--limit", type=int, metavar="N", help="Stop after N tasks.")
    add("--skip-bad-rows", action="store_true", help=_help("skip_bad_rows"))
    add(
        "--check-media",
        action=argparse.BooleanOptionalAction,
        help=f"{_help('check_media')} Otherwise it is only reported. On with --skip-bad-rows.",
    )
    add("--split", choices=["train", "eval"], default="train", help="Of --val-split-ratio's two.")
    add("--seed", type=int, default=0, metavar="N", help="As `run.seed`.")
    for key, metavar in _OPTIONS.items():
        add(f"--{key.replace('_', '-')}", metavar=metavar, help=_help(key))


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="PART=NAME",
        help="The column for a part of a task, such as prompt=text. Repeatable, also for a part.",
    )
    parser.add_argument(
        "--choice-answers", metavar="from_0|from_1|text", help=_help("choice_answers")
    )
    parser.add_argument("--encoding", metavar="NAME", help=_help("encoding"))


def data_settings(arguments: argparse.Namespace, **options: Any) -> DataSettings:
    """Return the settings for the FILE and the reading arguments."""
    if any("=" not in pair for pair in arguments.column):
        raise ConfigError("--column takes PART=NAME, such as prompt=text.")
    pairs = (pair.split("=", 1) for pair in arguments.column)
    listed = defaultdict(list)
    for part, name in pairs:
        listed[part].append(name)
    options["columns"] = {
        part: names if len(names) > 1 else names[0] or None for part, names in listed.items()
    }
    if arguments.choice_answers:
        options["choice_answers"] = arguments.choice_answers
    try:
        return DataSettings(train=arguments.file, encoding=arguments.encoding, **options)
    except ValidationError as error:
        first = error.errors()[0]
        key = f"{first['loc'][0]}: " if first["loc"] else ""
        raise ConfigError(key + first["msg"].removeprefix("Value error, ")) from None


def json_line(row: Mapping[str, object]) -> str:
    """Return a row as JSON, escaped only if standard output could not hold it."""
    line = json.dumps(row, ensure_ascii=False)
    try:
        line.encode(sys.stdout.encoding or "utf-8")
    except UnicodeEncodeError:
        return json.dumps(row)
    return line


def run(arguments: argparse.Namespace) -> int:
    if arguments.limit is not None and arguments.limit < 1:
        raise ConfigError("--limit must be at least 1.")
    data, findings = _settings(arguments), Findings()
    skipped: Counter[str] = Counter()
    tasks = read_tasks(data, arguments.split, arguments.seed, skipped=skipped, findings=findings)
    count, lacking, first_missing = 0, 0, ""
    for count, task in enumerate(tasks, 1):
        print(_as_line(task))
        if missing := next(filter(is_missing, media_of(task)), None):
            lacking, first_missing = lacking + 1, first_missing or f"{task.where}: {missing}"
        if count == arguments.limit:
            break
    sys.stdout.flush()
    report = [_summary(count, findings)]
    for reason, example in findings.first_skipped.items():
        number = f" {counted(skipped[reason], 'row')}" if skipped else " rows"
        report.append(f"Skipped{number} like {example}")
    if lacking:
        report.append(f"Media is missing for {counted(lacking, 'task')}, first {first_missing}")
    print(*map(printable, report), sep="\n", file=sys.stderr)
    return 0


def _settings(arguments: argparse.Namespace) -> DataSettings:
    options = {key: getattr(arguments, key) for key in _OPTIONS}
    options = {key: value for key, value in options.items() if value is not None}
    is_builtin = all(each.startswith("builtin:") or is_generated(each) for each in arguments.file)
    check = arguments.check_media
    options["check_media"] = (arguments.skip_bad_rows or is_builtin) if check is None else check
    data = data_settings(arguments, skip_bad_rows=arguments.skip_bad_rows, shuffle=False, **options)
    if arguments.split == "eval" and not data.val_split_ratio:
        raise ConfigError("--split eval needs --val-split-ratio.")
    return data


def _as_line(task: Task) -> str:
    row = {"id": task.key, "prompt": task.prompt, "answer": task.answer}
    row |= {name: value for name, value in task.columns.items() if name not in row}
    return json_line(row)


def _summary(count: int, findings: Findings) -> str:
    schemas = [schema for schema, _ in findings.schemas.most_common()]
    shown = schemas[:_SCHEMAS_SHOWN]
    if len(schemas) > _SCHEMAS_SHOWN:
        shown.append("others")
    detail = f": {'; '.join(shown)}" if shown else ""
    return f"{counted(count, 'task')}, {', '.join(findings.formats)}{detail}."


def _help(key: str) -> str:
    return DataSettings.model_fields[key].description or ""
