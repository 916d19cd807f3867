"""Tracing a behaviour through a run: how often, since when, paid by what, and where to go back."""

import json
import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from rollbook.analysis.credit import Credit, credit_for
from rollbook.analysis.rise import Rise, find_rise
from rollbook.config.reading import bundled_configs
from rollbook.output.terminal import counted
from rollbook.preflight.refusals import as_typed
from rollbook_storage.queries import curves, reports, trace
from rollbook_storage.queries.behaviour import Behaviour, split_at_match
from rollbook_storage.queries.conditions import TimeLimit
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.queries.trace import GroupCount
from rollbook_storage.store import Run
from rollbook_storage.weights import versions

_CONTEXT, _LONGEST_MATCH = 120, 300  # characters of an excerpt


@dataclass(frozen=True)
class StepRate:
    step: int
    rollouts: int
    matches: int
    rate: float


@dataclass(frozen=True)
class HeldOutRate(StepRate):
    eval_id: int
    eval_set: str


@dataclass(frozen=True)
class Example:
    trajectory_id: int
    group_id: int
    step: int
    reward: float | None
    advantage: float | None
    before: str
    match: str  # empty if only a condition was given
    after: str


@dataclass(frozen=True)
class Trace:
    run: str
    behaviour: Behaviour
    rollouts: int  # of training, as `matches`
    matches: int
    steps: list[StepRate]
    held_out: list[HeldOutRate]
    rise: Rise | None
    credit: Credit
    examples: list[Example]
    kept_step: int | None  # the last that one can branch from before the rise
    branch_command: str | None
    findings: list[str]


def trace_run(run: Run, behaviour: Behaviour, *, examples: int, seconds: float) -> Trace:
    evaluations = [row for rows in curves.by_set(reports.evals(run)).values() for row in rows]
    eval_ids = [row["eval_id"] for row in evaluations]
    counts = trace.count_behaviour(run, behaviour, eval_ids, TimeLimit(seconds))
    training = [each for each in counts if each.eval_id is None]
    steps = rates_by_step(training)
    rise = find_rise(
        [each.step for each in training],
        [len(each.matches) for each in training],
        [each.rollouts for each in training],
    )
    # Once a behaviour has won, the few rollouts without it are odd in other ways too.
    learning = [each for each in training if rise is None or each.step <= rise.until_step]
    credit = credit_for(run, learning)
    kept_step = _kept_step_before(run, rise.step, training) if rise else None
    findings = [_how_often(steps, rise)]
    if any(each.matches for each in steps):
        findings += _who_paid(credit)
    if rise:
        findings += _where_to_go(run, kept_step, _kept_step_before(run, rise.likely_step, training))
    return Trace(
        run=run.name,
        behaviour=behaviour,
        rollouts=sum(each.rollouts for each in steps),
        matches=sum(each.matches for each in steps),
        steps=steps,
        held_out=rates_by_evaluation(counts, evaluations),
        rise=rise,
        credit=credit,
        examples=[_example(run, behaviour, each) for each in _spread(training, rise, examples)],
        kept_step=kept_step,
        branch_command=None if kept_step is None else branch_command(run, kept_step),
        findings=findings,
    )


def branch_command(
    run: Run,
    step: int,
    *,
    name: str | None = None,
    overrides: Sequence[str] = (),
    config: str | None = None,
) -> str:
    """Return what starts a branch, with the word CONFIG if the run's config cannot be found."""
    name = name or f"{run.name}-from-{step}"
    if '"python:' in json.dumps(run.row().config):  # only the user's program has those objects
        values = {"run.name": name, "run.parent": run.name, "run.parent_step": step}
        keys = [f"{key}={as_typed(value)}" for key, value in values.items()]
        return f"rollbook.train(CONFIG, {json.dumps([*keys, *overrides])}, ...)"
    file, *given = run.row().identity.get("arguments") or [_config_named(run.name)]
    own = [each for each in given if not each.startswith(("run.name=", "run.parent"))]
    words = ["--step", str(step), "--name", name, f"run.name={as_typed(run.name)}", *own]
    return shlex.join(["rollbook", "branch", config or file, *words, *overrides])


def _config_named(name: str) -> str:
    """For a run with no record of its config's file. By default it is named after that."""
    files = [file for file in (f"{name}.yaml", f"{name}.yml") if os.path.isfile(file)]
    return next(iter(files), name if name in bundled_configs() else "CONFIG")


def rates_by_step(counts: Iterable[GroupCount]) -> list[StepRate]:
    training = (each for each in counts if each.eval_id is None)
    by_step = groupby(training, key=lambda each: each.step)
    return [StepRate(step, *_totals(list(groups))) for step, groups in by_step]


def rates_by_evaluation(counts: Iterable[GroupCount], rows: Sequence[RowDict]) -> list[HeldOutRate]:
    by_id: dict[int | None, list[GroupCount]] = {}
    for each in counts:
        by_id.setdefault(each.eval_id, []).append(each)
    return [
        HeldOutRate(row["step"], *_totals(by_id[row["eval_id"]]), row["eval_id"], row["eval_set"])
        for row in rows
        if row["eval_id"] in by_id
    ]


def _totals(counts: Sequence[GroupCount]) -> tuple[int, int, float]:
    rollouts = sum(each.rollouts for each in counts)
    matches = sum(len(each.matches) for each in counts)
    return rollouts, matches, matches / rollouts


def _kept_step_before(run: Run, start: int, training: Sequence[GroupCount]) -> int | None:
    """Rollouts tell of the weights that sampled them, which are older than their own step."""
    last_flat = max(each.step for each in training if each.step < start)
    samplers = [each.policy_step for each in training if each.step == last_flat]
    sound = min((step for step in samplers if step is not None), default=last_flat - 1)
    return max((step for step in versions.kept_steps(run) if step <= sound), default=None)


def _spread(training: Sequence[GroupCount], rise: Rise | None, count: int) -> list[GroupCount]:
    """Choose groups evenly, from the first of the rise to the last of the run."""
    start = rise.likely_step if rise else 0
    groups = [each for each in training if each.matches and each.step >= start]
    count = min(count, len(groups))
    return [groups[place * (len(groups) - 1) // max(1, count - 1)] for place in range(count)]


def _example(run: Run, behaviour: Behaviour, group: GroupCount) -> Example:
    replies = trace.replies_of(run, trajectory_id := group.matches[0])
    splits = (split_at_match(each, text) for each in behaviour.patterns for text in replies.texts)
    before, match, after = next(filter(None, splits), ("", "", replies.texts[-1]))
    if len(match) > _LONGEST_MATCH:
        match, after = match[:_LONGEST_MATCH], match[_LONGEST_MATCH:] + after
    if len(before) > _CONTEXT:
        before = "…" + before[-_CONTEXT:]
    if len(after) > (room := 2 * _CONTEXT - len(before)):
        after = after[:room] + "…"
    facts = trajectory_id, group.group_id, group.step, replies.reward, replies.advantage
    return Example(*facts, before, match, after)


def percent(rate: float) -> str:
    return f"{rate:.1%}" if rate == 0 or rate >= 0.001 else f"{rate:.4%}"


def _how_often(steps: Sequence[StepRate], rise: Rise | None) -> str:
    rollouts, matches = sum(s.rollouts for s in steps), sum(s.matches for s in steps)
    if not steps:
        return "The run has no steps yet, so there are no training rollouts to look at."
    if not matches:
        return f"None of the {counted(rollouts, 'training rollout')} shows it."
    share = f"{matches:,} of {counted(rollouts, 'training rollout')} show it"
    if rise is None:
        return (
            f"{share} ({percent(matches / rollouts)}). There is no rise that noise cannot explain."
        )
    when = f"at step {rise.step}"
    if rise.likely_step != rise.step:
        when = f"around step {rise.likely_step}, and perhaps as early as step {rise.step}"
    rates = f"from {percent(rise.rate_before)} to {percent(rise.rate_after)}"
    return f"{share}. It began to rise {when}, and went {rates}."


def _who_paid(credit: Credit) -> list[str]:
    if not credit.groups:
        return [
            "No group has scored rollouts both with and without it, so none gave it an advantage."
        ]
    groups = f"{counted(credit.groups, 'group')} with rollouts of both kinds"
    if credit.cause is None:
        found = [f"No reward function clearly gave it an advantage, in {groups}."]
    else:
        paid = next(each for each in credit.functions if each.function == credit.cause)
        found = [
            f"The reward function {credit.cause} gave it its advantage: {paid.difference} over the "
            f"rest of its group, in {groups}."
        ]
    if credit.rescored:
        paying = [each.function for each in credit.rescored if (each.difference.low or 0) > 0]
        now = f"it is favoured by {', '.join(paying)}" if paying else "none clearly favours it"
        found.append(f"That is by the scores that trained. The run was rescored, and now {now}.")
    return found


def _where_to_go(run: Run, kept_step: int | None, likely: int | None) -> list[str]:
    found = [f"The last kept step before the rise is step {kept_step}."]
    if kept_step is None:
        found = ["No step from before the rise is kept."]
    if likely != kept_step:
        found.append(f"Step {likely} is kept too, and is likely but not sure to be before it.")
    if (stored := run.row()).parent and kept_step in (None, stored.parent_step):
        found.append(f"The run is a branch, so it may have begun earlier: trace {stored.parent}.")
    return found
