"""Compare runs, or steps as RUN@STEP: curves, settings, and the held-out tasks that flipped."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import fmean

from rollbook.analysis.comparison import Comparison, Curves, Side, compare_runs
from rollbook.analysis.paired import Paired
from rollbook.cli.analysis_options import add_behaviour_arguments, behaviour_in, count, finding_runs
from rollbook.cli.options import add_store_arguments
from rollbook.output.terminal import counted, number, printable, shorten, table

_COLUMNS, _VALUE_WIDTH = 8, 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="RUN[@STEP]", nargs="+", help="names or folders; the first is the baseline"
    )
    add_behaviour_arguments(parser)
    parser.add_argument("--flips", type=count, default=4, help="tasks to show (default: 4)")
    add_store_arguments(parser, one_run=False)


def run(arguments: argparse.Namespace) -> int:
    behaviour = behaviour_in(arguments)
    with finding_runs(arguments) as find:
        found = compare_runs(
            arguments.runs, find, behaviour, flips=arguments.flips, seconds=arguments.seconds
        )
    print(json.dumps(asdict(found)) if arguments.json else "\n\n".join(_paragraphs(found)))
    return 0


def _paragraphs(found: Comparison) -> Iterator[str]:
    yield "\n".join(map(printable, [*map(_side, found.sides), *found.notes]))
    if found.settings:
        rows = [[each.key, *map(_value, each.values)] for each in found.settings]
        yield "Settings that differ\n" + table(["key", *(s.label for s in found.sides)], rows)
    else:
        yield "No setting differs."
    for eval_set in dict.fromkeys(each.eval_set for each in found.curves if each.series):
        title = "Training" if eval_set is None else f"Held-out ({printable(eval_set)})"
        curves = [each for each in found.curves if each.eval_set == eval_set and each.series]
        yield f"{title}, by step\n{_curves(curves)}"
    yield from map(_paired, found.held_out)


def _side(side: Side) -> str:
    origin = f", branched from {side.parent} at step {side.parent_step}" if side.parent else ""
    return f"{side.label}: step {side.step}{origin}"


def _value(value: object) -> str:
    return "-" if value is None else shorten(json.dumps(value, ensure_ascii=False), _VALUE_WIDTH)


def _curves(curves: Sequence[Curves]) -> str:
    """A column is the mean over a stretch of steps."""
    steps = sorted({step for each in curves for series in each.series for step, _ in series.points})
    width = -(-len(steps) // _COLUMNS)
    stretches = [steps[start : start + width] for start in range(0, len(steps), width)]
    rows = []
    for each in curves:
        for series in each.series:
            by_step = dict(series.points)
            values = ([by_step[step] for step in some if step in by_step] for some in stretches)
            means = [number(fmean(some) if some else None, ".3g") for some in values]
            rows.append([each.name + ("" if each.comparable else " *"), series.label, *means])
    header = ["-".join(dict.fromkeys(map(str, (some[0], some[-1])))) for some in stretches]
    notes = dict.fromkeys(f"* Not comparable: {each.note}." for each in curves if each.note)
    return "\n".join([table(["name", "run", *header], rows), *map(printable, notes)])


def _paired(pair: Paired) -> str:
    sides = (
        f"{pair.other} at step {pair.other_step} against {pair.baseline} at step "
        f"{pair.baseline_step}"
    )
    head = f"Held-out ({pair.eval_set}): {sides}, on {counted(pair.tasks, 'task')}"
    lines = [*map(printable, [head, *pair.notes])]
    if pair.measures:
        header = ["name", "tasks", pair.baseline, pair.other, "difference (paired 95% interval)"]
        rows = [
            [
                m.name,
                m.tasks,
                number(m.baseline),
                number(m.other),
                m.difference or f"none: {m.note}",
            ]
            for m in pair.measures
        ]
        lines.append(table(header, rows))
    if pair.flipped_by:
        flipped = f"{counted(pair.better, 'task')} got better and {pair.worse:,} worse"
        lines.append(printable(f"\nBy {pair.flipped_by}, {flipped}.", keep_lines=True))
    for flip in pair.flips:
        lines += [
            shorten(flip.prompt, 160),
            printable(f"  {pair.baseline} ({flip.baseline:.3g}): {flip.baseline_completion}"),
            printable(f"  {pair.other} ({flip.other:.3g}): {flip.other_completion}"),
        ]
    return "\n".join(lines)
