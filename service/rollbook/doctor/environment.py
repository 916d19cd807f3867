"""Trying what a config needs of this machine, without starting a run or making a store."""

import asyncio
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from rollbook.config import Config
from rollbook.config.schema import RUN_PREFIX
from rollbook.doctor import Level, Note
from rollbook.driver.teachers import check_teachers
from rollbook.launch.hardware import faster_engines
from rollbook.launch.plan import retention_of
from rollbook.output.terminal import size
from rollbook.preflight import layout
from rollbook.preflight.inputs import Inputs, check_inputs, require_packages
from rollbook.preflight.prompts import check_call_format, load_tokenizer
from rollbook.preflight.start_adapter import with_start_adapter
from rollbook_core.errors import ConfigError, NoRunError, RollbookError, first_line
from rollbook_core.models.hub import is_local, model_folder, refuse_quantised
from rollbook_core.net.chat_api.settings import Endpoint
from rollbook_core.sandbox import SandboxSettings, open_sandbox
from rollbook_rewarder.judges.client import read_scorer_agent
from rollbook_sampler.tools.settings import PYTHON_TOOL
from rollbook_storage.blobs import open_backend
from rollbook_storage.store import Store
from rollbook_storage.weights.keeping import EARLY_STEPS, LONGEST_HISTORY

if TYPE_CHECKING:
    from rollbook_learner.parallel.memory import Estimate

_JUDGE_SECONDS = 10


class EnvironmentCheck:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._checked: Inputs | None = None

    def notes(self) -> Iterator[Note]:
        """A failed check does not stop the others, so that one call finds every problem."""
        checks = {
            "adapter": self._adapter,
            "packages": self._packages,
            "sandbox": self._sandbox,
            "tasks, rewards and tools": self._inputs,
            "model": self._model,
            "family": self._family,
            "replies": self._replies,
            "database": self._database,
            "blobs": self._blobs,
            "judges": self._judges,
            "teachers": self._teachers,
        }
        for topic, check in checks.items():
            try:
                yield from (Note(level, topic, text) for level, text in check())
            except RollbookError as error:
                yield Note("problem", topic, str(error))

    def _adapter(self) -> Iterator[tuple[Level, str]]:
        """It comes first, as an adapter may name the model that the other checks look at."""
        self._config = with_start_adapter(self._config)
        if (model := self._config.model).adapter:
            layers = model.lora_target_modules
            where = layers if isinstance(layers, str) else ", ".join(layers)
            yield "ok", f"It goes on from {model.adapter}, of rank {model.lora_r} on {where}."

    def _packages(self) -> Iterator[tuple[Level, str]]:
        require_packages(self._config)
        yield "ok", "All that it needs are installed."
        if (advice := faster_engines(self._config)) and layout.has_gpu():
            yield from (("note", each) for each in advice)

    def _sandbox(self) -> Iterator[tuple[Level, str]]:
        config = self._config
        used = [reward.sandbox for reward in config.rewards if reward.name == "unit_tests"]
        if PYTHON_TOOL in config.sampler.tools:
            used.append(config.sampler.sandbox)
        for settings in (each for n, each in enumerate(used) if each not in used[:n]):
            yield "ok", asyncio.run(_try_sandbox(settings or SandboxSettings()))

    def _inputs(self) -> Iterator[tuple[Level, str]]:
        inputs = self._checked = check_inputs(self._config)
        counts = (
            inputs.training.size if inputs.training else 0,
            sum(x.size for x in inputs.held_out),
        )
        tools = f", and {len(inputs.tools)} tools" if inputs.tools else ""
        yield "ok", f"{counts[0]} training and {counts[1]} held-out tasks can be used{tools}."

    def _model(self) -> Iterator[tuple[Level, str]]:
        import torch

        config, learner = self._config, self._config.learner
        if config.model.name.startswith(RUN_PREFIX):
            yield "note", "It is another run's result, which is checked when this run starts."
            return
        if is_local(config.model.name):
            model_folder(config.model)  # which names a file that is missing
        layout.check_learner(config, config.model)
        needed: float = sum(self._estimate.memory.values())
        if layout.has_gpu():
            free, where = torch.cuda.mem_get_info()[0], "a GPU"
        else:
            free, where = psutil.virtual_memory().available, "this machine, which has no GPU,"
            needed = (needed + self._estimate.offloaded) * learner.world_size + self._copies()
        text = f"It needs about {size(needed)}, and {where} has {size(free)} free."
        yield ("ok", text) if needed < free else ("warning", f"{text} See `rollbook plan`.")

    def _family(self) -> Iterator[tuple[Level, str]]:
        from rollbook.doctor import family

        if not (model := self._config.model).name.startswith(RUN_PREFIX):
            architecture = layout.model_config(model)
            refuse_quantised(model)
            yield "ok", family.describe(architecture)
            yield from family.describe_fast_paths(architecture, model)

    def _replies(self) -> Iterator[tuple[Level, str]]:
        from rollbook_sampler.rollouts.formats import reply_formats

        config = self._config
        if config.model.name.startswith(RUN_PREFIX):
            return
        formats = reply_formats(load_tokenizer(config.model, config.data.chat_template_kwargs))
        calls, chosen = formats.calls or "none", config.sampler.tool_call_parser
        if chosen and chosen != formats.calls:
            calls = f"{chosen}, by sampler.tool_call_parser (the model's own: {calls})"
        stops = ", ".join(f"{token_id} {text}" for token_id, text in formats.stops.items())
        reasoning = formats.reasoning or "none in its template"
        yield "ok", f"Call format: {calls}. Reasoning: {reasoning}. Stop ids: {stops or 'none'}."
        check_call_format(config, config.model, self._checked.tools if self._checked else ())

    def _copies(self) -> float:
        """On a CPU: the samplers' weights, and their packed ones."""
        each = self._estimate.sampler_weights + self._estimate.sampler_packed
        return each * self._config.sampler.replicas

    def _database(self) -> Iterator[tuple[Level, str]]:
        config = self._config
        with suppress(NoRunError), Store(config.store, config.run.folder) as store:
            status = store.run(config.run.name).row().status
            yield "ok", f"It holds run {config.run.name}, which is {status}."
            return
        yield "ok", "The run will be new in it."

    def _blobs(self) -> Iterator[tuple[Level, str]]:
        config = self._config
        url = config.store.blob_url or str(config.run.folder)
        if "://" in url and not url.startswith("file://"):
            open_backend(url).check()
            yield "ok", "The bucket's server accepts the keys."
            return
        folder = Path(url.removeprefix("file://")).expanduser().absolute()
        there = next(each for each in (folder, *folder.parents) if each.exists())
        open_backend(str(there)).check()
        free, needed, note = shutil.disk_usage(there).free, 0, ""
        with suppress(RollbookError):  # which the model's check reports
            needed, note = _kept_weights(config, self._estimate)
        text = f"Weights will take about {size(needed)}, and {there} has {size(free)} free.{note}"
        yield "ok" if needed < free else "problem", text

    def _judges(self) -> Iterator[tuple[Level, str]]:
        rewarder = self._config.rewarder
        judges = [rewarder.judge, *(reward.judge for reward in self._config.rewards)]
        if rewarder.agent_config_path:
            judges.append(read_scorer_agent(rewarder.agent_config_path)[0])
        for endpoint in (each for judge in judges if judge for each in judge.models):
            _ask(endpoint)
            yield "ok", f"{endpoint.model} at {endpoint.base_url} answers."

    def _teachers(self) -> Iterator[tuple[Level, str]]:
        if self._config.teaching:
            check_teachers(self._config)
            yield "ok", "Nothing is wrong that shows before their weights are loaded."

    @cached_property
    def _estimate(self) -> "Estimate":
        return layout.estimate(self._config, on_gpu=layout.has_gpu())


def _kept_weights(config: Config, estimate: "Estimate") -> tuple[int, str]:
    """Return the most bytes that a run keeps, and a sentence if that leaves it no history."""
    learner, each = config.learner, estimate.checkpoint + estimate.published
    retention = retention_of(config)
    saves = -(-learner.max_steps // learner.save_steps)
    if "save_steps" not in learner.model_fields_set and retention.is_small(estimate.published):
        saves += sum(s < learner.max_steps and s % learner.save_steps > 0 for s in EARLY_STEPS)
    older, room = max(0, saves - retention.newest), retention.history_bytes // each
    needed = each * (retention.newest + 1 + min(older, room, LONGEST_HISTORY))
    if learner.save_best and config.evaluates:
        needed += estimate.published
    if older and retention.history_bytes and not room:
        return needed, (
            f" A checkpoint takes {size(each)}, so learner.save_history_gib keeps no older step "
            "to branch from."
        )
    return needed, ""


async def _try_sandbox(settings: SandboxSettings) -> str:
    async with open_sandbox(settings) as sandbox:
        return await sandbox.check()


def _ask(endpoint: Endpoint) -> None:
    from rollbook_core.net.chat_api.client import ChatClient, NoReplyError
    from rollbook_core.net.chat_api.settings import ChatSettings

    async def greet() -> None:
        client = ChatClient(ChatSettings(models=[endpoint], max_retries=1))
        client.connect()
        try:
            await client.ask("Reply with the word ok.", str, _JUDGE_SECONDS)
        finally:
            await client.close()

    try:
        asyncio.run(greet())
    except NoReplyError as error:
        raise ConfigError(f"The judge at {endpoint.base_url} failed: {first_line(error)}") from None
