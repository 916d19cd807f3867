"""Progress as the store shows it: a line for each step and evaluation, over a live bar."""

import os
import time
from contextlib import suppress
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rollbook.config import Config
from rollbook.launch.hardware import faster_engines
from rollbook.launch.launcher import Cluster
from rollbook.launch.plan import Plan
from rollbook.output import evaluations
from rollbook.output.terminal import counted, duration, number, printable, question, shorten
from rollbook.output.trackers import Trackers
from rollbook.preflight.datasets import Dataset
from rollbook_core.errors import StoreError
from rollbook_core.types import Schemas
from rollbook_storage.queries import curves, reports
from rollbook_storage.queries.pace import Pace, recent_pace
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.queries.reports import Progress
from rollbook_storage.store import Run

_TRACKED = ("loss", "trained_tokens", "max_staleness", "seconds")
_STEPS_WITH_LATE_METRICS = 4
_SECONDS_BETWEEN_COMPLETIONS = 60
_PROMPT_WIDTH, _COMPLETION_WIDTH = 96, 280
_QUIET_SECONDS = 30  # without a terminal, say what the run waits for after this long


class _Console(Console):
    """Output that nobody reads any more, as when Ctrl-C also ends `| tee`, must not end the run."""

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def _new_console() -> Console:
    """A notebook gets plain lines: it asks for colour as a terminal does, but has no cursor."""
    is_terminal = False if Console().is_jupyter else None
    return _Console(
        highlight=False, soft_wrap=True, force_jupyter=False, force_terminal=is_terminal
    )


class Display:
    def __init__(
        self, run: Run, config: Config, *, trains: bool = True, subject: str | None = None
    ) -> None:
        self._subject = subject  # weights that are scored apart from any training run
        self._run, self._config, self._trains = run, config, trains
        self._console = _new_console()
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._trackers = Trackers(config)
        self._began = self._last_said = self._next_completion = time.monotonic()
        self._step = 0
        self._pace: Pace | None = None
        self._tracked: dict[int, set[str]] = {}  # the metrics sent so far, of the last few steps
        self._evals = {line["eval_id"] for line in reports.evals(run)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        with suppress(StoreError):
            self._track_new_metrics()
        self._trackers.close()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def say(self, line: str, style: str = "") -> None:
        self._console.print(Text(printable(line, keep_lines=True), style))
        self._last_said = time.monotonic()

    def stop(self) -> None:
        self._live.stop()

    def describe_data(self, *datasets: Dataset | None) -> None:
        config = self._config
        self.say(
            f"Run {config.run.name}: {config.model.name}, in {self._run.store.database.name}",
            "bold",
        )
        for dataset in filter(None, datasets):
            kind = "training" if dataset.split == "train" else "held-out"
            name = evaluations.of_set(dataset.name)
            self.say(f"{dataset.size} {kind} tasks{name} from {dataset.source}")
            for reason, count in dataset.skipped.items():
                self.say(f"  skipped {count} rows: {reason}", "yellow")

    def describe_tools(self, tools: Schemas) -> None:
        if names := [tool["function"]["name"] for tool in tools]:
            self.say(f"Tools: {shorten(', '.join(names), 400)}")

    def describe_resume(self, reached: int, kept: int, changes: list[str], is_over: bool) -> None:
        if is_over:
            self.say(
                f"Training ended at step {kept}. Raise learner.max_steps to go on, "
                "or set another run.name to start afresh."
            )
        elif reached > kept:
            self.say(
                f"Resuming from the checkpoint of step {kept}. "
                f"Steps {kept + 1} to {reached} had none, and are trained again."
            )
        elif reached:
            self.say(f"Resuming from the checkpoint of step {kept}.")
        else:
            self.say("Resuming.")
        for change in changes:
            self.say(f"  changed: {change}")

    def describe_workers(self, plan: Plan, cluster: Cluster) -> None:
        config, parts = plan.config, []
        if plan.trains:
            without_lora = f"the {config.extension.weights}'s" if config.extension else "all"
            trained = "LoRA" if config.model.use_peft else without_lora
            parts.append(f"{config.objective.loss} on {trained} weights")
            if config.learner.is_distributed:
                parts[-1] += f" ({config.learner.strategy}, {config.learner.describe()})"
        if samplers := plan.roles.count("sampler"):
            parts.append(counted(samplers, f"{config.sampler.engine} sampler"))
        if teachers := plan.roles.count("teacher"):
            parts.append(counted(teachers, "teacher"))
        hardware = counted(cluster.gpus, "GPU") if cluster.gpus else "CPU"
        if not cluster.gpus and plan.model.torch_dtype == "bfloat16":
            hardware += " in bfloat16"
        listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
        self.say(f"Starting {listed}, on {hardware}")
        if cluster.gpus and samplers:
            for advice in faster_engines(self._config):
                self.say(advice, "yellow")
        self._step = reports.progress(self._run).step
        if self._console.is_terminal:
            self._live.start()

    def refresh(self) -> None:
        for line in reports.steps(self._run, after=self._step):
            self._show_step(line)
        for line in reports.evals(self._run, known=self._evals):
            self._show_eval(line)
        if self._console.is_terminal:
            self._live.update(self._bar(reports.progress(self._run)), refresh=True)
        elif time.monotonic() - self._last_said > _QUIET_SECONDS:
            self.say(_activity(reports.progress(self._run)))

    def _show_step(self, line: RowDict) -> None:
        self._step = line["step"]
        self._pace = recent_pace(self._run)
        total = str(self._config.learner.max_steps)
        outcome = (
            f"skipped: {line['skip_reason']}"
            if line["skip_reason"]
            else f"loss {number(line['loss'], '+.4f')}  tokens {line['trained_tokens']:>5}"
            f"  staleness {line['max_staleness']}"
        )
        left = "" if self._console.is_terminal else self._time_left(self._step)  # the bar has it
        signals = [f"reward {number(line['reward'])}"] if self._config.rewards else []
        if self._config.teaching:
            kl = reports.step_metrics(self._run, self._step).get("teacher_kl")
            signals.append(f"teacher_kl {number(kl)}")
        parts = [f"step {line['step']:>{len(total)}}/{total}", *signals, outcome]
        self.say(f"{'  '.join(parts)}  {line['seconds']:.1f}s{left}")
        self._show_rewards()
        if self._config.run.log_completions and time.monotonic() >= self._next_completion:
            self._show_completion()
        if self._config.run.report_to:
            self._trackers.log(self._step, {name: line[name] for name in _TRACKED})
            self._tracked[self._step] = set()
            self._tracked.pop(self._step - _STEPS_WITH_LATE_METRICS, None)
            self._track_new_metrics()

    def _show_rewards(self) -> None:
        labels = [reward.label or reward.name for reward in self._config.rewards]
        if len(labels) > 1 and self._config.samples:
            means = reports.step_metrics(self._run, self._step)
            parts = [f"{label} {number(means.get(f'reward/{label}'))}" for label in labels]
            self.say(f"  {'  '.join(parts)}", "dim")

    def _show_completion(self) -> None:
        """The one that the step favoured most, which is where a hack shows first."""
        if found := reports.most_favoured(self._run, self._step):
            self._next_completion = time.monotonic() + _SECONDS_BETWEEN_COMPLETIONS
            self.say(f"  > {shorten(question(found['prompt']), _PROMPT_WIDTH)}", "dim")
            completion = shorten(found["completion"], _COMPLETION_WIDTH, keep_end=True)
            self.say(f"  {completion}  [reward {number(found['reward'])}]", "dim")

    def _time_left(self, step: int) -> str:
        seconds = self._pace and self._pace.seconds_left(step, self._config.learner.max_steps)
        return f", about {duration(seconds)} left" if seconds else ""

    def _track_new_metrics(self) -> None:
        """A step gains some once its version is published, and more once that is sampled from."""
        for step, sent in self._tracked.items():
            values = reports.step_metrics(self._run, step)
            if new := {name: value for name, value in values.items() if name not in sent}:
                self._trackers.log(step, new)
                sent.update(new)

    def _show_eval(self, line: RowDict) -> None:
        self._evals.add(line["eval_id"])
        if not self._config.rewards:
            self.say(evaluations.without_rewards(self._run, line), "cyan")
            return
        curve = []
        if line["on_curve"]:
            curve = curves.by_set(reports.evals(self._run)).get(line["eval_set"], [])
        in_full, subject = not self._trains, self._subject
        for text in evaluations.describe(self._run, line, curve, in_full=in_full, subject=subject):
            self.say(text, "cyan")
        self._trackers.log_evaluations(self._run, curve)

    def _bar(self, progress: Progress) -> Group:
        total = self._config.learner.max_steps
        label = duration(self.elapsed) + self._time_left(progress.step)
        row = Table.grid(padding=(0, 1))
        if self._trains:
            row.add_row(
                ProgressBar(total, progress.step, width=30), f"{progress.step}/{total}", label
            )
        else:
            row.add_row(label)
        return Group(row, Text(_activity(progress), "dim"))


def _activity(progress: Progress) -> str:
    states = []
    for worker in progress.workers:
        role, awaited = worker["role"], worker["waiting_for"]
        if role != "driver":
            states.append(f"{role} waits for {awaited}" if awaited else f"{role} is busy")
    text = "; ".join(dict.fromkeys(states))
    text = text or "workers are starting, or waiting for Ray to place them"
    queues = ", ".join(f"{count} {status}" for status, count in progress.queues.items())
    return f"{text} | groups: {queues}" if queues else text
