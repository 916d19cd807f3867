"""`rollbook train`, from a checked config to the closing summary."""

from dataclasses import replace
from itertools import product

from rollbook.config import Config
from rollbook.config.extension import EXTENSIONS
from rollbook.config.schema import RUN_PREFIX
from rollbook.driver import Result, branching, comparable, going_on, warm_start
from rollbook.driver.opening import OpenedRun, open_as_driver
from rollbook.driver.supervision import Supervisor, supervise
from rollbook.driver.teachers import check_teachers, pinned_teachers
from rollbook.launch.plan import Plan, retention_of
from rollbook.output.progress import Display
from rollbook.output.summary import summarise
from rollbook.preflight import datasets, offline_data
from rollbook.preflight.identity import changes_since, content_versions
from rollbook.preflight.inputs import Inputs, check_inputs
from rollbook.preflight.model_options import as_trained
from rollbook.preflight.prompts import check_call_format
from rollbook.preflight.start_adapter import with_start_adapter
from rollbook.preflight.start_model import pinned_frozen_models
from rollbook_core.errors import RunError
from rollbook_core.models.conversations import check_has_reply
from rollbook_core.models.hub import refuse_quantised
from rollbook_core.models.settings import ModelSettings
from rollbook_storage.queries import curves, reports
from rollbook_storage.queues import evals
from rollbook_storage.queues.teaching import teach_again
from rollbook_storage.weights import versions
from rollbook_storage.weights.best import best_versions


def train(config: Config) -> Result:
    config = branching.with_parent(with_start_adapter(config))
    inputs = check_inputs(config)
    if not config.model.name.startswith(RUN_PREFIX):
        refuse_quantised(config.model)
    if not config.warm_start:
        return _train(config, inputs)
    if not warm_start.is_over(config):
        check_teachers(config)  # now, and not once the warm start has been paid for
        first = warm_start.supervised_part(config)
        if config.sampler.outside_agents:  # they play the run proper, so none would evaluate this
            unsplit = first.data.model_copy(update={"eval": None, "val_split_ratio": 0})
            first = first.model_copy(update={"data": unsplit})
        demonstrations = datasets.scan(first, "train", check_has_reply)
        result = _train(first, replace(inputs, training=demonstrations))
        if not result.finished:
            return result
        warm_start.forget_result(config)
    return _train(warm_start.main_part(config), inputs)


def _train(config: Config, inputs: Inputs) -> Result:
    digest = inputs.training.digest if inputs.training else None
    with (
        open_as_driver(config, digest, inputs.reward_versions) as opened,
        Display(opened.run, config) as display,
    ):
        opened = replace(opened, model=as_trained(config, opened.model, inputs.training))
        frozen_models = pinned_frozen_models(config, opened.model)
        features = inputs.training.features if inputs.training else ()
        teachers = pinned_teachers(config, opened.model, opened.run.store, features)
        contents = content_versions(config, frozen_models, teachers)
        found = {"versions": contents, "vision_is_frozen": opened.model.freeze_vision_modules}
        found |= {"arguments": config.arguments}  # for the command that branches from it
        opened = replace(opened, identity=opened.identity | found)
        curve, checkpoint = evals.curve_of(opened.run), _checkpoint(opened)
        changes = going_on.changes_that_need_a_step(config, opened.identity, opened.past)
        if changes and checkpoint.step >= config.learner.max_steps:
            raise going_on.nothing_to_train(
                config, opened.run, "reached learner.max_steps", changes
            )
        plan = _store_inputs(config, opened, inputs, frozen_models, display.say)
        plan = replace(plan, teachers=teachers)
        display.describe_data(inputs.training if config.data.train else None, *inputs.held_out)
        _say_what_to_serve(config, display)
        display.describe_tools(inputs.tools)
        if opened.parent:
            branching.start(plan, opened, display.say)
        plan = _resume(plan, opened, display)
        plan = _make_comparable(plan, opened, inputs, display.say)
        finished = _run(plan, opened, display)
        if finished and changes and _checkpoint(opened).number == checkpoint.number:
            # No step was trained with the changes, so put back the record of what was.
            contents = opened.past.identity.get("versions", contents)
            opened.lifecycle.record_config(
                opened.past.config, opened.run.row().identity | {"versions": contents}
            )
            if curve:
                evals.start_curve(opened.run, *curve)
            raise going_on.nothing_to_train(config, opened.run, opened.run.row().reason, changes)
        if finished and plan.trains:
            opened.lifecycle.clean_up(retention_of(config))
        summarise(opened.run, config, display, finished)
        return _result(opened, finished)


def _result(opened: OpenedRun, finished: bool) -> Result:
    step = reports.progress(opened.run).step
    last = [each[-1] for each in curves.by_set(reports.evals(opened.run)).values()]
    is_evaluated = all(each["step"] == step for each in last)
    return Result(
        opened.run.name, finished, step, curves.mean_reward(last) if is_evaluated else None
    )


def _checkpoint(opened: OpenedRun) -> versions.Version:
    with opened.run.read() as db:
        return versions.newest_checkpoint(db, opened.run)


def _say_what_to_serve(config: Config, display: Display) -> None:
    awaited = {"tasks": config.data.wait_for_tasks, "agents": config.sampler.outside_agents}
    if config.samples and (names := [name for name, is_on in awaited.items() if is_on]):
        where = "--url URL" if config.store.database_url else f"--dir {config.run.folder}"
        display.say(f"It waits for {' and '.join(names)} from: rollbook serve {where}")


def _store_inputs(
    config: Config,
    opened: OpenedRun,
    inputs: Inputs,
    frozen_models: dict[str, ModelSettings],
    say: datasets.Say,
) -> Plan:
    training, held_out = inputs.training, inputs.held_out
    run, model, offline_id = opened.run, opened.model, None
    check_call_format(config, model, inputs.tools)
    if training is None:
        offline_id = offline_data.copy_stored(run, config, model)
    elif going_on.has_other_tasks(opened.identity, opened.past):
        going_on.take_more_tasks(config, run, model, opened.past, inputs, say)
    elif config.samples:
        datasets.store(run, config, model, training, say)
    else:
        offline_id = offline_data.store_chat_file(run, config, model, training, inputs.tools, say)
    eval_sets = datasets.store_held_out(run, config, model, held_out, say)
    return Plan(config, config.run.folder, model, frozen_models, eval_sets, offline_id)


def _resume(plan: Plan, opened: OpenedRun, display: Display) -> Plan:
    """Go back to the newest checkpoint, and decide whether there is anything left to train."""
    run, past, config = opened.run, opened.past, plan.config
    checkpoint = _checkpoint(opened)
    run.blobs.require(checkpoint.checkpoint or {})
    opened.lifecycle.record_config(config.for_the_record(), opened.identity)
    opened.lifecycle.roll_back()
    changes = changes_since(config, past)
    if going_on.has_other_tasks(opened.identity, past):
        changes.append(going_on.OTHER_TASKS)
    is_over = checkpoint.step >= config.learner.max_steps or (
        past.status == "finished" and not changes
    )
    if not is_over:
        opened.lifecycle.reopen_unused_groups()
        teach_again(run, [teacher.version for teacher in plan.teachers.values()])
    decide_what_fits = ("sampler.max_prompt_tokens", *(f"model.{each.key}" for each in EXTENSIONS))
    if any(change.startswith(decide_what_fits) for change in changes):
        opened.lifecycle.retry_skipped_tasks()
    if past.has_trajectories:
        display.describe_resume(past.step, checkpoint.step, changes, is_over)
    return replace(plan, trains=not is_over)


def _make_comparable(plan: Plan, opened: OpenedRun, inputs: Inputs, say: datasets.Say) -> Plan:
    config, run = plan.config, opened.run
    sets = comparable.hold_out(config, opened, plan.eval_sets, say)
    comparable.rescore_if_changed(config, opened, say)
    if not (sets and config.evaluates):
        evals.drop_unfinished_evals(run)
        return replace(plan, eval_sets={})
    with run.read() as db:
        best_so_far = best_versions(db, run)
    evals.start_curve(run, sets, comparable.settings_of_evaluations(config, inputs.tools))
    # On a new curve it has no score yet, and clean-up would take it unseen.
    for version, dataset_id in product(sorted(best_so_far), sets.values()):
        evals.request_eval(run, dataset_id, version)
    return replace(plan, eval_sets=sets)


def _run(plan: Plan, opened: OpenedRun, display: Display) -> bool:
    run, lifecycle = opened.run, opened.lifecycle
    ending = opened.past.reason if opened.past.status == "finished" else None

    def evaluate(version: int) -> None:
        for dataset_id in plan.eval_sets.values():
            evals.request_eval(run, dataset_id, version)

    def work(supervisor: Supervisor) -> None:
        nonlocal ending
        supervisor.wait_while(lambda: supervisor.workers.has("learner"))
        ending = supervisor.workers.ending or ending
        _refuse_if_nothing_was_trained(opened)
        evaluate(versions.stored_version(run).number)
        supervisor.wait_while(
            lambda: supervisor.workers.has("sampler") and lifecycle.has_sampling_left()
        )

    if plan.config.learner.eval_on_start and (first := versions.first_version(run)):
        evaluate(first.number)
    if not plan.trains:
        _refuse_if_nothing_was_trained(opened)
        evaluate(versions.stored_version(run).number)
    has_work = plan.trains or (plan.roles and lifecycle.has_sampling_left())
    if has_work and not supervise(plan, lifecycle, display, work):
        return False
    lifecycle.close_unused_groups()
    lifecycle.set_status("finished", ending or "reached learner.max_steps")
    return True


def _refuse_if_nothing_was_trained(opened: OpenedRun) -> None:
    if any(line["skip_reason"] is None for line in reports.steps(opened.run)):
        return
    left_out = {
        "tasks": reports.unusable_tasks(opened.run),
        "trajectories": reports.trajectory_counts(opened.run),
    }
    counts = [
        f"{line[kind]} {kind}: {line['reason']}"
        for kind, lines in left_out.items()
        for line in lines
        if line["split"] == "train" and line["reason"]
    ]
    if not counts and (step := opened.run.row().parent_step):
        raise RunError(
            f"The parent had used up these tasks by step {step}. Raise data.epochs, add tasks, or "
            "branch from an earlier step."
        )
    message = f"The run had nothing to train on ({'; '.join(counts)})."
    if any("advantage" in count or "flat" in count for count in counts):
        message += (
            " Where every rollout of a task gets the same reward, the tasks are too hard or too "
            "easy, or sampler.max_new_tokens is too small."
        )
    raise RunError(message)
