"""What a run that already has rollouts may go on with, and what to do when it may not.

It takes more tasks, and rewards that were mended, added, dropped or weighted anew. It refuses what
would change the meaning of its rows, and changes that no step would be trained with.
"""

from dataclasses import replace
from itertools import chain

from rollbook.config import Config
from rollbook.config.effects import flatten
from rollbook.output.terminal import counted, shorten
from rollbook.preflight import datasets
from rollbook.preflight.identity import (
    START_MODEL,
    TRAINED_PART,
    clashes,
    differing,
    fixed_keys,
    training_changes,
    with_other_versions,
)
from rollbook.preflight.inputs import Inputs
from rollbook.preflight.refusals import (
    RefusedResumeError,
    Way,
    afresh,
    as_a_branch,
    from_its_weights,
)
from rollbook_core.data.sources import split_list
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import as_messages
from rollbook_storage.db.columns import JsonObject
from rollbook_storage.queues.more_tasks import MissingTasksError, extend_training_set
from rollbook_storage.runs.lifecycle import PreviousState
from rollbook_storage.store import Run
from rollbook_storage.weights.versions import kept_steps

OTHER_TASKS = "data.train has other tasks"


def refuse_contradictions(
    config: Config, run: Run, identity: JsonObject, past: PreviousState
) -> None:
    if not (keys := differing(fixed_keys(config, identity, past), identity, past)):
        return
    ways, step = [], kept_steps(run)[-1]
    if keys == ["rewards"] and config.rewards and not config.rewards_from_python:
        ways.append(Way("replace its rewards first, and score its rollouts again", {}, "rescore"))
    if step and not is_warm_start(config) and set(keys).isdisjoint(START_MODEL):
        go_on = as_a_branch if set(keys).isdisjoint(TRAINED_PART) else from_its_weights
        ways.append(go_on(config, run, step))
    raise RefusedResumeError(
        f"This config contradicts the stored run {run.name}: "
        f"{'; '.join(clashes(keys, identity, past))}. Restore that to resume the run as it was.",
        [*ways, afresh(config, run)],
    )


def is_warm_start(config: Config) -> bool:
    return config.warm_start is not None and not config.samples


def has_other_tasks(identity: JsonObject, past: PreviousState) -> bool:
    return past.has_trajectories and bool(differing(["data.train"], identity, past))


def take_more_tasks(
    config: Config,
    run: Run,
    model: ModelSettings,
    past: PreviousState,
    inputs: Inputs,
    say: datasets.Say,
) -> None:
    training = inputs.training
    assert training is not None
    content = datasets.tasks_of(run, config, model, training, say)
    # A share is held out by rank, so more tasks may move a few of the old ones into it.
    splits = inputs.held_out if config.data.val_split_ratio else []
    held_out = chain(*(datasets.tasks_of(run, config, model, _whole(s), say) for s in splits))
    order = datasets.task_order(config)
    try:
        added = extend_training_set(run, training.source, training.digest, content, order, held_out)
    except MissingTasksError as error:
        raise _lacks_tasks(config, run, past, error) from None
    say(f"Added {counted(added, 'training task')} to those that the run had.")


def _whole(dataset: datasets.Dataset) -> datasets.Dataset:
    return replace(dataset, settings=dataset.settings.model_copy(update={"max_eval_tasks": None}))


def _lacks_tasks(
    config: Config, run: Run, past: PreviousState, error: MissingTasksError
) -> RefusedResumeError:
    ways, before = [], flatten(past.config)["data.train"]
    old, new = split_list(before), split_list(config.for_the_record()["data"]["train"])
    if set(old).isdisjoint(new):
        ways.append(Way("add these tasks to those that it has", {"data.train": [*old, *new]}))
    if step := kept_steps(run)[-1]:
        ways.append(as_a_branch(config, run, step))
    prompt = shorten(str(as_messages(error.first.prompt, None)[-1]["content"]), 60)
    return RefusedResumeError(
        f"This config contradicts the stored run {run.name}: {OTHER_TASKS}. A run takes more, but "
        f"{counted(error.count, 'task')} from {before} would be gone or changed, "
        f'first task {error.first.key}: "{prompt}".',
        [*ways, afresh(config, run)],
    )


def changes_that_need_a_step(
    config: Config, identity: JsonObject, past: PreviousState
) -> list[str]:
    """Return the settings that a result would be taken to have been trained with."""
    if not past.step or is_warm_start(config):
        return []  # a warm start that is over is passed by on the way to the run proper
    changes = training_changes(config, past)
    for key in with_other_versions(past.identity.get("versions", {}), identity["versions"]):
        changes.append(f"{key} has other content")
    if has_other_tasks(identity, past):
        changes.append(OTHER_TASKS)
    if past.status != "finished":  # it may be ended where it stopped
        return [change for change in changes if not change.startswith("learner.max_steps ")]
    # Or else a sweep over a closure's variable would return its first result every time.
    then, now = past.identity.get("reward_versions", {}), identity["reward_versions"]
    for label in with_other_versions(then, now):
        if label in config.rewards_from_python:
            changes.append(f"the reward {label} has another version")
    return changes


def nothing_to_train(
    config: Config, run: Run, reason: str, changes: list[str]
) -> RefusedResumeError:
    *earlier, step = kept_steps(run)
    further: dict[str, object] = {}
    if step >= config.learner.max_steps:
        further["learner.max_steps"] = 2 * step
    elif config.data.epochs:
        further["data.epochs"] = config.data.epochs + 1
    ways = [Way(f"train on from step {step} with them", further)] if further else []
    if fitting := [each for each in earlier if 0 < each < config.learner.max_steps]:
        ways.append(as_a_branch(config, run, fitting[-1]))
    return RefusedResumeError(
        f"Run {run.name} has no step left to train ({reason}), so these changes would train "
        f"nothing: {'; '.join(changes)}.",
        [*ways, afresh(config, run)],
    )
