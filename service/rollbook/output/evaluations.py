"""An evaluation in words: a few lines during training, and a table for `rollbook eval`."""

from collections.abc import Iterator

from rollbook.config.effects import without_folders
from rollbook.output.terminal import number, table
from rollbook_core.data.settings import EVAL_SET
from rollbook_storage.queries import curves
from rollbook_storage.queries.curves import Metric, Metrics
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.runs.pass_rules import rules_of
from rollbook_storage.store import Run
from rollbook_storage.weights.best import Evaluated, better_than


def of_set(name: str) -> str:
    """Return words that name a set, unless it is the run's only and unnamed one."""
    return "" if name == EVAL_SET else f" of {name}"


def describe(
    run: Run, line: RowDict, curve: list[RowDict], *, in_full: bool, subject: str | None = None
) -> Iterator[str]:
    """`line` is a row of the `evals` view, and `curve` has those of its set's curve.

    `subject` names weights that are scored apart, whose run has no steps or curve to speak of.
    """
    weights = f"for {subject}" if subject else f"at step {line['step']}"
    rollouts = f", {line['rollouts']} rollouts" if line["rollouts"] > line["tasks"] else ""
    unscored = f" ({line['unscored']} more had no score)" if line["unscored"] else ""
    yield (
        f"eval{of_set(line['eval_set'])} {weights}: reward {number(line['reward'])} "
        f"on {line['tasks']} held-out tasks{unscored}{rollouts}"
    )
    if line["tasks"]:
        metrics = curves.metrics_of(run, line["eval_id"])
        lines = _table if in_full else _brief
        yield from (f"  {each}" for each in lines(metrics, what_passes(run, metrics)))
    if not (line["on_curve"] or subject):
        yield "  It has other tasks or settings than the run's curve, and is kept apart."
    elif curve and curve[0]["step"] < line["step"]:
        yield from _on_common_tasks(run, curve[0], line)


def without_rewards(run: Run, line: RowDict) -> str:
    metrics = curves.metrics_of(run, line["eval_id"])
    figures = "  ".join(_figure(name, metric) for name, metric in metrics.items())
    return (
        f"eval{of_set(line['eval_set'])} at step {line['step']}: {figures}\n"
        "  To score it, name a reward and set objective.reward_weight to 0."
    )


def caveat(run: Run, best: Evaluated) -> str:
    """Return a sentence on a step that scored higher than the best kept one, if there is any."""
    if (rival := better_than(run, best)) is None:
        return ""
    if rival.step == 0:
        return f"The model that the run began with scored higher, at {number(rival.reward)}."
    return f"Step {rival.step} scored higher, at {number(rival.reward)}, but its weights are gone."


def _brief(metrics: Metrics, rule: str) -> Iterator[str]:
    passes = [name for name in metrics if name.startswith("pass@")]
    yield "  ".join(_figure(name, metrics[name]) for name in metrics if name not in passes)
    shown = [name for name in passes if name == passes[-1] or int(name[5:]).bit_count() == 1]
    if shown:
        yield "  ".join([*(_figure(name, metrics[name]) for name in shown), f"({rule})"])


def _table(metrics: Metrics, rule: str) -> Iterator[str]:
    rows = [
        [name, number(each.value), number(each.stderr), each.tasks]
        for name, each in metrics.items()
    ]
    yield from table(["name", "value", "stderr", "tasks"], rows).splitlines()
    yield f"{rule[0].upper()}{rule[1:]}."


def _figure(name: str, metric: Metric) -> str:
    form = ".1f" if name == "completion_tokens" else ".3f"
    error = "" if metric.stderr is None else f" ± {number(metric.stderr, form)}"
    return f"{name} {number(metric.value, form)}{error}"


def what_passes(run: Run, metrics: Metrics) -> str:
    """Name the rules that decide, which are more than one if rewards score different tasks."""
    rules = [rule for rule in rules_of(run) if f"reward/{rule.function}" in metrics]
    places = []
    for place in dict.fromkeys(rule.place for rule in rules):
        own = [rule for rule in rules if rule.place == place]
        terms = (f"{without_folders(rule.function)} ≥ {rule.threshold:g}" for rule in own)
        places.append(" and ".join(terms))
        if any(metrics[f"reward/{r.function}"].tasks >= metrics["reward"].tasks for r in own):
            break
    return f"a pass is {', else '.join(places) or 'reward ≥ 1'}"


def _on_common_tasks(run: Run, first: RowDict, line: RowDict) -> Iterator[str]:
    """The two printed means compare as they are only if they cover the same tasks."""
    pair = curves.compare(run, [first, line])
    if pair.points and pair.tasks < max(first["tasks"], line["tasks"]):
        then, now = (number(point.reward) for point in pair.points)
        yield (
            f"  On the {pair.tasks} that also got a score at step {first['step']}: "
            f"{then} then, {now} now"
        )
