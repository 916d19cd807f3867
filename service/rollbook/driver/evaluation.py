"""`rollbook eval`: samplers and rewarders without a learner."""

import shlex
from dataclasses import replace

from rollbook.config import Config
from rollbook.config.schema import RUN_PREFIX
from rollbook.driver import Result, branching, comparable, warm_start
from rollbook.driver.opening import open_as_driver
from rollbook.driver.scoring_apart import Scored, set_apart
from rollbook.driver.supervision import supervise
from rollbook.export.best import best_step
from rollbook.launch.plan import Plan
from rollbook.output.evaluations import of_set
from rollbook.output.progress import Display
from rollbook.preflight import datasets
from rollbook.preflight.agent import environment_checker, find_tools
from rollbook.preflight.refusals import RefusedResumeError
from rollbook.preflight.start_adapter import with_start_adapter
from rollbook_core.errors import ConfigError, RunError
from rollbook_rewarder.scorer import task_checker
from rollbook_storage.queries import curves, reports
from rollbook_storage.queues.evals import request_extra_evals
from rollbook_storage.queues.held_out import count_trained_on
from rollbook_storage.weights import versions


def evaluate(
    config: Config, step: int | None = None, *, best: bool = False, apart: bool = False
) -> Result:
    """Score the config's run, or with `apart` its model, as `load_for_evaluation` decides."""
    if not config.evaluates:
        raise ConfigError("data.eval is not set, so there is nothing to evaluate on.")
    if best and step is not None:
        raise ConfigError("Choose either a step or the best one.")
    if apart:
        with set_apart(config, step, best=best) as scored:
            result = _evaluate(scored.config, None, scored=scored)
        return replace(result, step=scored.step).stored_by(scored.config)
    try:
        return _evaluate(config, step, best=best).stored_by(config)
    except RefusedResumeError as error:
        weights = shlex.quote(RUN_PREFIX + config.run.name)
        raise ConfigError(
            f"{error.cause}\nTo score apart from the run, add --model {weights} for its weights, "
            "or --model with another model's name."
        ) from None


def _evaluate(
    config: Config, step: int | None, *, best: bool = False, scored: Scored | None = None
) -> Result:
    config = branching.with_parent(with_start_adapter(config), may_start=False)
    if config.warm_start:
        part = warm_start.main_part if warm_start.is_over(config) else warm_start.supervised_part
        config = part(config)
    can_score = task_checker(config.rewards, config.rewarder)
    held_out = datasets.scan_held_out(config, can_score, environment_checker(config))
    tools = find_tools(config)
    with (
        open_as_driver(config, None, can_score.versions) as opened,
        Display(
            opened.run, config, trains=False, subject=scored.title if scored else None
        ) as display,
    ):
        run, lifecycle, past = opened.run, opened.lifecycle, opened.past
        version = versions.stored_version(run, best_step(run) if best else step)
        run.blobs.require(version.files or {})
        # What trained the run stays on record. Its rewarders need the versions in any case.
        lifecycle.record_config(
            past.config if past.step else config.for_the_record(), opened.identity
        )
        sets = datasets.store_held_out(run, config, opened.model, held_out, display.say)
        display.describe_data(*held_out)
        display.describe_tools(tools)
        if scored:
            display.say(f"This scores {scored.title} apart, and changes no training run.")
        elif past.step == 0:
            display.say(f"Run {run.name} has not trained, so this scores the model as named.")
        comparable.rescore_if_changed(config, opened, display.say)
        start = scored.trained if scored else comparable.trained_before(config, opened)
        trained_on = []
        for name, dataset_id in sets.items():
            if count := count_trained_on(run, config.for_the_record(), dataset_id, start):
                trained_on.append(name)
                display.say(
                    f"The run has trained on {count} of these tasks{of_set(name)}.", "yellow"
                )
        settings = comparable.settings_of_evaluations(config, tools)
        ids = request_extra_evals(run, sets, version.number, settings, trained_on=trained_on)
        plan = Plan(config, config.run.folder, opened.model, trains=False)
        try:
            finished = supervise(
                plan, lifecycle, display, lambda s: s.wait_while(lifecycle.has_sampling_left)
            )
        finally:
            # Evaluating a run does not change how far its training got.
            was_cut_off = past.status in ("running", "stopping")
            lifecycle.set_status("stopped" if was_cut_off else past.status, past.reason)
        if scored:
            lifecycle.set_status("finished" if finished else "stopped", f"scored {scored.title}")
        reward = curves.mean_reward([x for x in reports.evals(run) if x["eval_id"] in ids])
        if finished and reward is None:
            lines = [*reports.unusable_tasks(run), *reports.trajectory_counts(run)]
            reasons = sorted({x["reason"] for x in lines if x["split"] == "eval" and x["reason"]})
            why = ", ".join(reasons) or "the run has trained on all of them"
            raise RunError(f"No held-out task got a score ({why}).")
        return Result(run.name, finished, version.step, reward if finished else None)
