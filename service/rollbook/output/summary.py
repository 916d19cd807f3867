"""What `rollbook train` says at the end."""

import shlex
from collections.abc import Iterator

from rollbook.config import Config
from rollbook.output.evaluations import caveat, of_set
from rollbook.output.progress import Display
from rollbook.output.terminal import duration, number, question, shorten
from rollbook.runs import WARM_START_SUFFIX, main_run_names
from rollbook_storage.queries import curves, reports
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.store import Run
from rollbook_storage.weights.best import best_version

_EXAMPLES, _WIDTH = 3, 88


def summarise(run: Run, config: Config, display: Display, finished: bool) -> None:
    display.stop()
    progress = reports.progress(run)
    if not finished:
        display.say(f"Stopped at step {progress.step}. The same command resumes the run.", "bold")
        return
    display.say(
        f"\nFinished at step {progress.step} in {duration(display.elapsed)}: {progress.reason}.",
        "bold",
    )
    if config.warm_start and not config.samples:  # the run proper follows, and reports on both
        display.say("")
        return
    for line in _report(run, config):
        display.say(line)


def _report(run: Run, config: Config) -> Iterator[str]:
    sets = curves.by_set(reports.evals(run)) if config.rewards else {}
    for name, evals in sets.items():
        title = f"Held-out reward{of_set(name)}"
        has_own_warm_start = config.warm_start and not config.run.parent
        base = _before_warm_start(run, evals) if has_own_warm_start else []
        curve = curves.compare(run, [*base, *curves.first_and_last(evals)])
        if base and curve.points:
            yield f"{title} before the warm start: {number(curve.points[0].reward)}"
        if len(evals) > 1:
            held_out = evals[-1]["tasks"] + evals[-1]["unscored"]
            yield from _scores(run, title, curve, held_out, max(1, _EXAMPLES // len(sets)))
    best = best_version(run)
    if best and best.step == reports.progress(run).step:
        best = None
    if best:
        reward = f"a held-out reward of {number(best.reward)}"
        yield f"The best kept step is {best.step}, with {reward}. {caveat(run, best)}".rstrip()
    yield from _bookkeeping(run)
    yield from _next_steps(run, config, has_earlier_best=best is not None)


def _before_warm_start(run: Run, evals: list[RowDict]) -> list[RowDict]:
    """Return the untrained model's evaluation, if there is one that is like the run's own."""
    earlier = reports.evals(run.store.run(run.name + WARM_START_SUFFIX))
    return [
        line
        for line in curves.by_set(earlier).get(evals[0]["eval_set"], [])
        if line["step"] == 0
        and curves.conditions(run, line["eval_id"]) == curves.conditions(run, evals[0]["eval_id"])
    ]


def _scores(
    run: Run, title: str, curve: curves.Curve, held_out: int, examples: int
) -> Iterator[str]:
    if not curve.points:
        yield f"{title}: no task got a score both before and after."
        return
    first, last = curve.points[-2:]
    before = "before" if first.step == 0 else f"at step {first.step}"
    tasks = f"{curve.tasks} tasks"
    if curve.tasks < held_out:
        tasks = f"the {curve.tasks} of {held_out} tasks that got a score each time"
    yield f"{title}: {number(first.reward)} {before}, {number(last.reward)} after ({tasks})"
    for line in reports.before_and_after(run, first.eval_id, last.eval_id, examples):
        answer = f"  [{shorten(line['answer'], 20)}]" if line["answer"] else ""
        yield f"\n  {shorten(question(line['prompt']), _WIDTH)}{answer}"
        for when in ("before", "after"):
            reward = number(line[f"reward_{when}"], ".2f")
            yield f"    {when:6} {reward}  {shorten(line[when], _WIDTH)}"
    yield ""


def _bookkeeping(run: Run) -> Iterator[str]:
    if counts := [line for line in reports.trajectory_counts(run) if line["split"] == "train"]:
        parts = [f"{line['trajectories']} {line['reason'] or line['status']}" for line in counts]
        yield f"Training rollouts: {', '.join(parts)}"
    for line in reports.unusable_tasks(run):
        yield f"Unusable {line['split']} tasks: {line['tasks']} ({line['reason']})"
    if held_out := reports.count_held_out(run):
        yield f"Tasks left out of training, as they are also held out: {held_out}"
    gaps = [line["logprob_gap"] for line in reports.steps(run) if line["logprob_gap"] is not None]
    if gaps:
        yield f"Largest sampler-learner log-prob gap: {max(gaps):.1e}"


def _next_steps(run: Run, config: Config, *, has_earlier_best: bool) -> Iterator[str]:
    folder = shlex.quote(config.run.dir or f"runs/{run.name}")
    store = "--url URL" if config.store.database_url else f"--dir {folder}"
    which = f" --run {shlex.quote(run.name)}" if len(main_run_names(run.store)) > 1 else ""
    yield f'Query it:  rollbook sql {store} "SELECT reward, completion FROM trajectories LIMIT 5"'
    yield f"Export it: rollbook export {store}{which} my-model"
    if has_earlier_best:
        yield f"Its best:  rollbook export {store}{which} --best my-best-model"
