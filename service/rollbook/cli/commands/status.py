"""Show where each run in a store is, what its workers wait for and what became of its rollouts."""

import argparse
import json
from dataclasses import asdict

from rollbook.cli.options import add_store_arguments, open_store
from rollbook.output.terminal import number, printable, table
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queries import curves, reports
from rollbook_storage.store import Run

_LATEST = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each run")


def run(arguments: argparse.Namespace) -> int:
    with open_store(arguments) as store:
        for name in [arguments.run] if arguments.run else store.run_names():
            facts = _facts(store.run(name))
            print(json.dumps(facts) if arguments.json else "\n\n".join(_paragraphs(facts)) + "\n")
    return 0


def _facts(run: Run) -> JsonObject:
    progress, evals = reports.progress(run), reports.evals(run)
    points = [
        asdict(point) | {"tasks": curve.tasks, "eval_set": name}
        for name, curve in curves.comparable_curves(run, evals).items()
        for point in curve.points
    ]
    return {
        "run": run.name,
        **asdict(progress),
        "max_steps": run.row().config.get("learner", {}).get("max_steps"),
        "steps": reports.steps(run, after=progress.step - _LATEST),
        "evals": evals,
        "held_out_reward": points,
        "other_evals": [line for line in evals if not line["on_curve"]],
        "also_held_out": reports.count_held_out(run),
        "trajectories": reports.trajectory_counts(run),
        "unusable_tasks": reports.unusable_tasks(run),
    }


def _paragraphs(facts: JsonObject) -> list[str]:
    why = f" ({printable(facts['reason'])})" if facts["reason"] else ""
    steps = f"step {facts['step']} of {number(facts['max_steps'], 'd')}"
    head = f"{facts['run']}: {facts['status']}{why}, {steps}"
    if facts["queues"]:
        head += "\nOpen groups: " + ", ".join(f"{n} {name}" for name, n in facts["queues"].items())
    if facts["also_held_out"]:
        head += f"\nTasks left out of training, as they are also held out: {facts['also_held_out']}"
    columns = {
        "workers": ["role", "host", "pid", "waiting_for"],
        "steps": [
            *("step", "reward", "loss", "trained_tokens"),
            *("max_staleness", "logprob_gap", "seconds"),
        ],
        "held_out_reward": ["step", "reward", "tasks", "eval_set"],
        "other_evals": ["step", "reward", "tasks", "unscored", "source", "settings"],
        "trajectories": ["split", "status", "reason", "trajectories"],
        "unusable_tasks": ["split", "reason", "tasks"],
    }
    tables = [
        f"{part.replace('_', ' ').capitalize()}\n"
        + table(names, [["" if row[n] is None else row[n] for n in names] for row in facts[part]])
        for part, names in columns.items()
        if facts[part]
    ]
    return [head, *tables]
