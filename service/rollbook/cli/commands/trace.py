"""Trace a behaviour: when it began to rise, which reward paid for it, and where to go back to."""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict

from rollbook.analysis.credit import FunctionCredit
from rollbook.analysis.trace import Example, StepRate, Trace, percent, trace_run
from rollbook.cli.analysis_options import add_behaviour_arguments, behaviour_in, count, finding_runs
from rollbook.cli.options import add_store_arguments, open_run
from rollbook.output.terminal import number, printable, table
from rollbook_core.errors import ConfigError

_ROWS, _BAR = 20, 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="RUN", nargs="?", help="a run's name or folder, as --run")
    add_behaviour_arguments(parser)
    parser.add_argument("--examples", type=count, default=3, help="(default: %(default)s)")
    add_store_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if (behaviour := behaviour_in(arguments)) is None:
        raise ConfigError("Say what to trace, with --text, --pattern or --where.")
    if arguments.name and arguments.run:
        raise ConfigError("Name one run. `rollbook compare` shows a behaviour in several.")
    with ExitStack() as stack:
        if key := arguments.name or arguments.run:
            traced = stack.enter_context(finding_runs(arguments))(key)
        else:
            traced = stack.enter_context(open_run(arguments))
        found = trace_run(traced, behaviour, examples=arguments.examples, seconds=arguments.seconds)
    print(json.dumps(asdict(found)) if arguments.json else "\n\n".join(_paragraphs(found)))
    return 0


def _paragraphs(found: Trace) -> Iterator[str]:
    yield "\n".join(map(printable, found.findings))
    if found.matches:
        yield "Training rollouts\n" + _rates(found.steps)
    for name in dict.fromkeys(each.eval_set for each in found.held_out if each.matches):
        rates = [each for each in found.held_out if each.eval_set == name]
        yield f"Held-out rollouts ({printable(name)})\n" + _rates(rates)
    if found.credit.functions:
        title = "Weighted score with it, less without it, in the same group"
        yield f"{title}\n{_functions(found.credit.functions)}"
    if found.credit.rescored:
        yield f"The same, as rescored since\n{_functions(found.credit.rescored)}"
    if found.examples:
        yield "Examples\n" + "\n".join(map(_example, found.examples))
    if found.branch_command:
        command = printable(found.branch_command)
        yield f"Mend the reward, and go on from before the rise:\n  {command}"


def _rates(steps: Sequence[StepRate]) -> str:
    """A long run's steps are added up in stretches."""
    width, rows = -(-len(steps) // _ROWS), []
    for stretch in (steps[start : start + width] for start in range(0, len(steps), width)):
        rollouts = sum(each.rollouts for each in stretch)
        matches = sum(each.matches for each in stretch)
        place = "-".join(dict.fromkeys(str(each.step) for each in (stretch[0], stretch[-1])))
        rate = matches / rollouts
        rows.append([place, rollouts, matches, percent(rate), "#" * round(rate * _BAR)])
    return table(["step", "rollouts", "with it", "rate", ""], rows)


def _functions(functions: Sequence[FunctionCredit]) -> str:
    return table(
        ["function", "version", "weight", "groups", "difference (95% interval)"],
        [[f.function, f.version, number(f.weight, "g"), f.groups, f.difference] for f in functions],
    )


def _example(example: Example) -> str:
    marked = f">>{example.match}<<" if example.match else ""
    return (
        f"step {example.step}, trajectory {example.trajectory_id}, reward "
        f"{number(example.reward)}, advantage {number(example.advantage, '+.3f')}\n"
        f"  {printable(example.before + marked + example.after)}"
    )
