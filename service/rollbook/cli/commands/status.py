"""Show where a run is, what its workers wait for and what became of its rollouts.

Runs in several folders are listed in a table, and --run picks one.
"""

import argparse
import json
import sys
import time
from dataclasses import asdict

from rollbook.catalog import Entry
from rollbook.cli.options import add_store_arguments, open_catalog
from rollbook.output.terminal import number, printable, size, table
from rollbook_core.errors import NoRunError
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queries import curves, history, monitoring, reports
from rollbook_storage.store import Run

_LATEST = 5
_HEADER = ["run", "status", "step", "reward", "held-out", "branched from", "started"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each run")


def run(arguments: argparse.Namespace) -> int:
    with open_catalog(arguments) as catalog:
        if arguments.run:
            print(_report(arguments.run, catalog.run(arguments.run), arguments.json))
            return 0
        entries, unreadable = catalog.entries()
        in_table = not arguments.json and len({each.folder for each in entries}) > 1
        rows, shown = [], 0
        for entry in entries:
            with catalog.reading(entry.folder, unreadable):
                if in_table:
                    rows.append(_row(entry))
                else:
                    print(_report(entry.key, entry.run, arguments.json))
                shown += 1
    if rows:
        print(table(_HEADER, rows))
    for each in unreadable:
        print(printable(f"warning: {each.folder}: {each.detail}"), file=sys.stderr)
    if not shown:
        raise NoRunError("There is no run to show. Name a store with --dir DIR or --url URL.")
    return 0


def _row(entry: Entry) -> list[object]:
    row, stored = history.one_run(entry.run), entry.run.row()
    last = reports.steps(entry.run, after=row["step"] - 1)
    return [
        entry.key,
        row["status"],
        f"{row['step']} of {number(row['config'].get('learner', {}).get('max_steps'), 'd')}",
        number(last[-1]["reward"] if last else None),
        number(curves.mean_reward(curves.newest_evals(entry.run))),
        f"{stored.parent}@{stored.parent_step}" if stored.parent else "",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.created_at)),
    ]


def _report(key: str, run: Run, as_json: bool) -> str:
    facts = _facts(run) | {"run": key}
    return json.dumps(facts) if as_json else "\n\n".join(_paragraphs(facts)) + "\n"


def _facts(run: Run) -> JsonObject:
    progress, evals = reports.progress(run), reports.evals(run)
    points = [
        asdict(point) | {"tasks": curve.tasks, "eval_set": name}
        for name, curve in curves.comparable_curves(run, evals).items()
        for point in curve.points
    ]
    row = run.row()
    return {
        "run": run.name,
        **asdict(progress),
        "parent": row.parent,
        "parent_step": row.parent_step,
        "max_steps": row.config.get("learner", {}).get("max_steps"),
        "steps": reports.steps(run, after=progress.step - _LATEST),
        "kept_steps": monitoring.kept_steps(run),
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
    if facts["parent"]:
        head += f", branched from {printable(facts['parent'])} at step {facts['parent_step']}"
    if facts["queues"]:
        head += "\nOpen groups: " + ", ".join(f"{n} {name}" for name, n in facts["queues"].items())
    if facts["also_held_out"]:
        head += f"\nTasks left out of training, as they are also held out: {facts['also_held_out']}"
    kept = [row | {"size": row["bytes"] and size(row["bytes"])} for row in facts["kept_steps"]]
    facts = facts | {"kept_steps": kept}
    columns = {
        "workers": ["role", "host", "pid", "waiting_for"],
        "steps": [
            *("step", "reward", "loss", "trained_tokens"),
            *("max_staleness", "logprob_gap", "seconds"),
        ],
        "kept_steps": ["step", "reason", "size"],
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
