"""What a run trains on when sampling is off: a chat file, or trajectories from a store."""

import json
from collections.abc import Iterable, Iterator
from functools import cache

from rollbook.config import Config
from rollbook.config.schema import RUN_PREFIX
from rollbook.preflight.datasets import Dataset, Say, tasks_of
from rollbook.preflight.parent import open_parent
from rollbook.preflight.prompts import load_tokenizer
from rollbook.preflight.start_model import vocabulary_fingerprint
from rollbook.runs import open_other_run
from rollbook_core.errors import ConfigError, DataError
from rollbook_core.models.hub import model_folder
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_name
from rollbook_core.types import Schemas, Task, derive_seed
from rollbook_storage.queues import offline
from rollbook_storage.runs.retention import refuse_if_pruned
from rollbook_storage.store import Run


def store_chat_file(
    run: Run,
    config: Config,
    model: ModelSettings,
    dataset: Dataset,
    tools: Schemas,
    say: Say,
) -> int:
    # The same file gives other ids once the tools, or the way to call them, have changed.
    key = f"{dataset.digest} {derive_seed(tools, config.sampler.tool_call_parser)}"
    if known := offline.find_offline(run, key):
        return known
    tasks = tasks_of(run, config, model, dataset, say)
    return offline.add_offline(
        run, dataset.source, key, _demonstrations(config, model, tasks, tools)
    )


def copy_stored(run: Run, config: Config, model: ModelSettings) -> int:
    """Copy the chosen trajectories into the run, once: a resume trains on the same ones."""
    data = config.data
    recorded = config.for_the_record()["data"]
    key = json.dumps([recorded["train"], recorded["where"], config.objective.loss])
    if known := offline.find_offline(run, key):
        return known
    if config.run.parent and run.row().parent is None:
        # A branch takes its parent's copy, as their source may have grown or gone.
        with open_parent(config) as (parent, _):
            if theirs := offline.find_offline(parent, key):
                return _copy(
                    parent, run, offline.choose_offline(parent, theirs), key, config, model
                )
    with open_other_run("data.train", data.train.removeprefix(RUN_PREFIX), run.store) as source:
        refuse_if_pruned(source, "tokens", "pictures", consequence="it cannot be trained on")
        try:
            chosen = offline.choose_stored(source, data.where)
        except ConfigError as error:
            raise ConfigError(f"data.where: {error}") from None
        if not chosen:
            which = f" with {data.where}" if data.where else ""
            raise DataError(
                f"data.train: run {source.name} has no scored training rollouts{which}."
            )
        if source.row().identity["vocabulary"] != vocabulary_fingerprint(model_folder(model)):
            raise ConfigError(
                f"data.train: run {source.name} used another tokenizer than {config.model.name}, "
                "so its token ids would mean something else."
            )
        return _copy(source, run, chosen, key, config, model)


def _copy(
    source: Run,
    run: Run,
    chosen: list[tuple[int, int]],
    key: str,
    config: Config,
    model: ModelSettings,
) -> int:
    _copy_pictures(source, run, offline.read_stored(source, chosen), model)
    return offline.add_offline(run, config.data.train, key, offline.read_stored(source, chosen))


def _copy_pictures(
    source: Run, run: Run, stored: Iterable[offline.OfflineGroup], model: ModelSettings
) -> None:
    theirs = source.row().identity["family"]
    if theirs is None:
        return
    trajectories = (trajectory for _, group in stored for trajectory, _ in group)
    shown = {picture.digest for each in trajectories for picture in each.pictures}
    if shown and family_name(model_folder(model)) != theirs:
        raise ConfigError(
            f"data.train: run {source.name} showed its images to a model of another family."
        )
    for digest in shown:
        run.media.put(source.media.get(digest))


def _demonstrations(
    config: Config, model: ModelSettings, tasks: Iterable[Task], tools: Schemas
) -> Iterator[offline.OfflineGroup]:
    from rollbook_core.models.demonstrations import demonstration
    from rollbook_sampler.rollouts.agent.chat import Chat
    from rollbook_sampler.rollouts.agent.demonstrations import episode_demonstration, uses_tools

    tokenizer = load_tokenizer(model, config.data.chat_template_kwargs)
    chat = cache(lambda: Chat(tokenizer, config.sampler.tool_call_parser))
    system_prompt = config.data.system_prompt
    for task in tasks:
        # Only the loop has to read calls, so without one a template's own format is taught.
        if config.sampler.is_multi_turn or (uses_tools(task) and not chat().has_unread_format):
            yield task, [(episode_demonstration(task, chat(), tools, system_prompt), None)]
        else:
            yield task, [(demonstration(task, tokenizer, system_prompt), None)]
