"""Score a stopped run's trajectories with the config's rewards, keeping the old scores."""

import argparse

from rollbook.cli.options import add_config_arguments
from rollbook.config import load_config
from rollbook.output.terminal import number, printable, table
from rollbook_core.errors import ConfigError
from rollbook_rewarder.rescore import Comparison, Report, rescore
from rollbook_storage.store import Store

_HEADER = ["function", "version", "mean before", "mean after", "rose", "fell", "gained", "lost"]
_ERRORS_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="report, and store nothing")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config, arguments.overrides)
    if config.trains_on_stored:
        raise ConfigError(f"This run's rewards are copied from {config.data.train}. Rescore that.")
    if not config.rewards:
        raise ConfigError("rewards is empty, so there is nothing to score with. Name at least one.")
    with Store(config.store, config.run.folder) as store:
        stored = store.run(config.run.name)
        report = rescore(
            stored,
            config.rewards,
            config.rewarder,
            config.data.system_prompt,
            dry_run=arguments.dry_run,
        )
    print(_as_text(report, config.run.name, arguments.dry_run))
    return 0


def _as_text(report: Report, name: str, dry_run: bool) -> str:
    rows = [_row(function, each) for function, each in report.functions.items()]
    lines = [
        f"{name}: {report.trajectories:,} trajectories, {report.reused:,} stored scores reused.\n",
        table(_HEADER, [*rows, _row("(reward)", report.reward)]) + "\n",
    ]
    for error, count in report.errors.most_common(_ERRORS_SHOWN):
        lines.append(f"{count:,} failed with {printable(error, keep_lines=True)}")
    if dry_run:
        lines.append("Nothing was stored.")
    else:
        lines.append(f"Stored. Waiting groups that get new advantages: {report.reopened:,}.")
    return "\n".join(lines)


def _row(name: str, each: Comparison) -> list[object]:
    old, new = (",".join(sorted(v)) or "-" for v in (each.versions_before, each.versions_after))
    means = [number(mean.value, ".4f") for mean in (each.before, each.after)]
    version = old if old == new else f"{old} -> {new}"
    return [name, version, *means, each.rose, each.fell, each.gained, each.lost]
