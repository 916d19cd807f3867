"""Checking a config's task files from end to end, and then storing them."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from rollbook.config import Config
from rollbook.preflight.prompts import check_prompts, needs_the_template
from rollbook_core.data import DataSettings, has_media, read_tasks, source_of
from rollbook_core.data.media import fingerprint
from rollbook_core.data.names import IMAGES, LENGTH_LIMITS, TIME_R1_FRAMES, VIDEOS
from rollbook_core.data.rows import BadRowError
from rollbook_core.data.settings import EVAL_SET
from rollbook_core.errors import DataError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.coordinates import has_coordinates
from rollbook_core.models.vision.media_tags import SHOWN
from rollbook_core.models.vision.sources import sources_of
from rollbook_core.types import Split, Task
from rollbook_rewarder.unit_tests.suites import UnusableTestsError
from rollbook_storage.queues.tasks import TaskOrder, add_dataset, find_dataset
from rollbook_storage.store import Run

Say = Callable[[str], None]


@dataclass(frozen=True)
class Dataset:
    split: Split
    settings: DataSettings
    source: str
    digest: str  # of the tasks, so that saving the file differently changes nothing
    size: int
    skipped: Counter[str] = field(default_factory=Counter)
    features: frozenset[str] = frozenset()  # what has to be fitted to the model
    needs_the_template: bool = False
    name: str = EVAL_SET  # of a held-out set
    left_out: frozenset[tuple[str, str]] = frozenset()  # by a check: each task's key and place


def scan(config: Config, split: Split, *checks: Callable[[Task], None]) -> Dataset:
    """Read a split once, run the checks on each task, and describe what was found."""
    return _scan(config, config.data_for(split), split, checks)


def scan_held_out(config: Config, *checks: Callable[[Task], None]) -> list[Dataset]:
    by_digest: dict[str, Dataset] = {}
    for name, data in config.data.held_out_sets().items():
        dataset = replace(_scan(config, data, "eval", checks), name=name)
        if twin := by_digest.get(dataset.digest):
            raise DataError(f"data.eval: {twin.name} and {name} have the same tasks. Remove one.")
        by_digest[dataset.digest] = dataset
    return list(by_digest.values())


def _scan(
    config: Config, data: DataSettings, split: Split, checks: Sequence[Callable[[Task], None]]
) -> Dataset:
    source = source_of(data, split)
    assert source is not None
    if not source:  # all are yet to be posted
        return Dataset(split, data, "api", "none", 0)
    digest, size, needs_template = hashlib.sha256(), 0, False
    skipped: Counter[str] = Counter()
    features: set[str] = set()
    left_out: set[tuple[str, str]] = set()
    first_problem = ""
    for task in read_tasks(data, split, config.run.seed, skipped=skipped):
        try:
            for check in checks:
                check(task)
        except DataError as error:
            # Any other refusal is as likely to be the config's fault as the row's.
            if not (data.skip_bad_rows and isinstance(error.__cause__, UnusableTestsError)):
                raise
            skipped["no tests that unit_tests can run"] += 1
            left_out.add((task.key, task.where))
            first_problem = first_problem or f" Every row was skipped, first {error}"
            continue
        columns = task.columns and _scan_columns(task, features)
        content = json.dumps([task.prompt, task.answer, columns], sort_keys=True)
        if "<image>" in content:
            features.add("marker")
        digest.update(content.encode())
        size += 1
        needs_template = needs_template or needs_the_template(task)
    if size == 0:
        raise DataError(f"data.{split}: {source} holds no tasks.{first_problem}")
    dataset = Dataset(
        split, data, source, digest.hexdigest(), size, skipped, frozenset(features), needs_template
    )
    return replace(dataset, left_out=frozenset(left_out))


def tasks_of(
    run: Run, config: Config, model: ModelSettings, dataset: Dataset, say: Say
) -> Iterator[Task]:
    """Return the tasks as they are stored. Their pictures are stored before this returns."""
    data = dataset.settings

    def read() -> Iterator[Task]:
        tasks = read_tasks(data, dataset.split, config.run.seed)
        return (task for task in tasks if (task.key, task.where) not in dataset.left_out)

    if dataset.needs_the_template or config.data.chat_template_kwargs:
        are_sampled = config.samples or dataset.split == "eval"
        tried = read() if dataset.needs_the_template else ()
        check_prompts(config, model, tried, say, are_sampled=are_sampled)
    if not dataset.size:
        return iter(())
    if not dataset.features:
        return read()
    from rollbook.preflight.media import TaskFitter

    fitter = TaskFitter(run, model, data)
    fitter.prepare(read(), say)
    return fitter.fitted(read())


def store(run: Run, config: Config, model: ModelSettings, dataset: Dataset, say: Say) -> int:
    split, digest = dataset.split, dataset.digest
    if known := find_dataset(run, split, digest):
        return known
    content = tasks_of(run, config, model, dataset, say)
    return add_dataset(run, split, dataset.source, digest, content, task_order(config))


def store_held_out(
    run: Run, config: Config, model: ModelSettings, sets: Sequence[Dataset], say: Say
) -> dict[str, int]:
    return {each.name: store(run, config, model, each, say) for each in sets}


def task_order(config: Config) -> TaskOrder:
    seed = config.run.seed if config.data.shuffle else None
    waits_for_tasks = config.samples and config.data.wait_for_tasks
    skip_flat_after = config.data.skip_flat_after if config.samples else None
    return TaskOrder(seed, config.data.epochs, waits_for_tasks, skip_flat_after)


def _scan_columns(task: Task, features: set[str]) -> dict[str, object]:
    """Note the task's features, and return its columns with media by content, not by path."""
    features.update(task.columns.keys() & LENGTH_LIMITS)
    if SHOWN in task.columns:
        raise DataError(f"{task.where}: the column `{SHOWN}` is Rollbook's own. Rename it.")
    if not has_media(task):
        return task.columns
    try:
        sources = sources_of(task)
    except BadRowError as error:
        raise error.at(task.where) from None
    features.update(source.kind for source in sources)
    if has_coordinates(task.answer):
        features.add("coordinates")
    files = [source.reference for source in sources]
    files += [os.path.join(source.cached, TIME_R1_FRAMES) for source in sources if source.cached]
    return task.columns | {IMAGES: list(map(fingerprint, files)), VIDEOS: 0, "video_cache": 0}
