"""What a driver does before its workers start, so that the run's figures can be compared."""

from rollbook.config import Config
from rollbook.config.effects import evaluation_settings
from rollbook.driver.opening import OpenedRun
from rollbook.preflight.datasets import Say
from rollbook.preflight.start_model import trained_start_model
from rollbook_core.errors import DataError
from rollbook_core.plugins.data_files import source_fingerprint
from rollbook_core.types import ENDING, Schemas
from rollbook_rewarder.rescore import record_pass_rules, rescore_as_driver
from rollbook_rewarder.reward import version_of
from rollbook_sampler.environments.names import code_of, is_named, without_location
from rollbook_storage.queues import evals, held_out
from rollbook_storage.runs import rescoring


def rescore_if_changed(config: Config, opened: OpenedRun, say: Say) -> None:
    """Give every stored rollout the scores of the rewards as they are now."""
    if not config.rewards:
        return
    run, versions = opened.run, opened.identity["reward_versions"]
    weights = [[reward.name, reward.weight] for reward in config.rewards]
    is_another_sum = opened.identity["rewards"] != weights
    changed = ", ".join(sorted(rescoring.outdated_functions(run, versions) - {ENDING}))
    if is_another_sum or changed:
        cause = "other rewards or weights" if is_another_sum else f"another version of {changed}"
        say(f"The run has scores of {cause}. Rescoring.")
        report = rescore_as_driver(
            opened.lifecycle.session, config.rewards, config.rewarder, config.data.system_prompt
        )
        say(f"Scored {report.trajectories:,} rollouts again. The old scores are kept, uncounted.")
    rescoring.take_outdated_off_curve(run, versions)
    record_pass_rules(run, config.rewards, config.rewarder)


def hold_out(config: Config, opened: OpenedRun, sets: evals.Sets, say: Say) -> dict[str, int]:
    """Keep training and held-out tasks apart. Return the sets with any left to evaluate on."""
    start = trained_before(config, opened)
    overlap = held_out.hold_out(opened.run, config.for_the_record(), list(sets.values()), start)
    if overlap.left_out and not overlap.trainable and not config.data.wait_for_tasks:
        raise DataError(
            f"All {overlap.left_out} training tasks are also held out, so none can be trained on. "
            "Give data.eval other prompts, or hold out a share with data.val_split_ratio."
        )
    if overlap.left_out:
        say(f"Tasks left out of training, as they are also held out: {overlap.left_out}")
    if overlap.trained_on:
        say(f"Tasks left out of evaluation, as the run has trained on them: {overlap.trained_on}")
    return {name: i for name, i in sets.items() if held_out.count_to_evaluate(opened.run, i)}


def trained_before(config: Config, opened: OpenedRun) -> held_out.TrainedTasks | None:
    """Return the tasks of the run whose result this one starts from, unless that is gone."""
    return trained_start_model(config.model.name, opened.run.store) if config.evaluates else None


def settings_of_evaluations(config: Config, tools: Schemas) -> evals.Settings:
    """An episode also depends on its tools and its environment, which no rescoring can replay."""
    settings = evaluation_settings(config.for_the_record())
    if tools:
        settings["tools"] = version_of(tools, list(map(source_fingerprint, config.sampler.tools)))
    if environment := config.sampler.environment:
        named = [without_location(environment)] if is_named(environment) else []
        settings["environment"] = version_of(source_fingerprint(code_of(environment)), *named)
    return settings
