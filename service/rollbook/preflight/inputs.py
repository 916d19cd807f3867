"""The checks that need neither a store nor a model: packages, plug-ins, tasks and tools."""

from collections.abc import Callable
from dataclasses import dataclass

from rollbook.config import Config
from rollbook.preflight import datasets
from rollbook.preflight.agent import environment_checker, find_tools
from rollbook.preflight.datasets import Dataset
from rollbook.preflight.model_options import check_against_tasks
from rollbook_core.errors import DataError
from rollbook_core.models.conversations import check_has_reply
from rollbook_core.named import require_extra
from rollbook_core.plugins.loading import is_plugin, load_function
from rollbook_core.teaching import Teaching
from rollbook_core.types import Schemas, Task
from rollbook_rewarder.scorer import task_checker


@dataclass(frozen=True)
class Inputs:
    training: Dataset | None
    held_out: list[Dataset]
    tools: Schemas
    reward_versions: dict[str, str]


def check_inputs(config: Config) -> Inputs:
    for name in (config.objective.loss, config.objective.advantage_estimator):
        if is_plugin(name):
            load_function(name)
    for tracker in config.run.report_to:
        require_extra(tracker, "run.report_to")
    can_score = task_checker(config.rewards, config.rewarder) if config.rewards else None
    rollout_checks: list[Callable[[Task], None]] = [can_score] if can_score else []
    rollout_checks.append(environment_checker(config))
    checks = rollout_checks if config.samples else [check_has_reply]
    is_hinted: set[bool] = set()
    if teaching := config.teaching:
        checks = [*checks, lambda task: is_hinted.add(_has_hint(teaching, task))]
    training = None if config.trains_on_stored else datasets.scan(config, "train", *checks)
    if teaching and teaching.hint and is_hinted == {False}:
        raise DataError(
            f"objective.teacher_hint would never be shown: in every task of {config.data.train}, "
            "a field that it names is empty."
        )
    held_out = datasets.scan_held_out(config, *rollout_checks)
    check_against_tasks(config, training, *held_out)
    return Inputs(training, held_out, find_tools(config), can_score.versions if can_score else {})


def require_packages(config: Config) -> None:
    """Refuse a config whose engine or learner strategy is not installed."""
    if package := config.sampler.backend.package:
        require_extra(package, f"sampler.engine: {config.sampler.engine}")
    if config.teacher.engine == "vllm":
        require_extra("vllm", "teacher.engine: vllm")
    if config.learner.strategy == "deepspeed":
        require_extra("deepspeed", "learner.strategy: deepspeed")


def _has_hint(teaching: Teaching, task: Task) -> bool:
    """Refuse a task that its teacher cannot be found or hinted for."""
    try:
        teaching.teacher_of(task)
        return teaching.hint_for(task) is not None
    except DataError as error:
        raise DataError(f"{task.where}: {error}") from None
