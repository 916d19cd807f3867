"""Copying metrics from the store to TensorBoard or Weights & Biases."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING

from rollbook.config import Config
from rollbook_core.data.settings import EVAL_SET
from rollbook_core.errors import ConfigError, first_line
from rollbook_storage.queries import curves
from rollbook_storage.queries.curves import Curve, Metrics
from rollbook_storage.queries.pages import RowDict
from rollbook_storage.store import Run

if TYPE_CHECKING:
    from tensorboard.summary import Writer
    from wandb import Run as WandbRun


class Trackers:
    def __init__(self, config: Config) -> None:
        self._config = config
        # At once, so that a missing login is reported before any training.
        self._wandb = _start_wandb(config) if "wandb" in config.run.report_to else None

    def log(self, step: int, values: Mapping[str, float | None]) -> None:
        present = {name: value for name, value in values.items() if value is not None}
        if "tensorboard" in self._config.run.report_to:
            for name, value in present.items():
                self._tensorboard.add_scalar(name, value, step)
        if self._wandb is not None:
            self._wandb.log(present | {"step": step})

    def log_evaluations(self, run: Run, lines: list[RowDict]) -> None:
        """Send what is new of one set's curve."""
        if not (self._config.run.report_to and lines):
            return
        conditions = curves.conditions(run, lines[-1]["eval_id"])
        if thresholds := self._config.rewarder.pass_thresholds:
            conditions += (thresholds,)
        curve, name = curves.compare(run, lines), lines[-1]["eval_set"]
        self.log_curve(curve, conditions, partial(curves.metrics_of, run), name)

    def log_curve(
        self, curve: Curve, conditions: object, metrics_of: Callable[[int], Metrics], name: str
    ) -> None:
        """Send the points of a set's curve that are new, with their evaluations' metrics.

        A tracker cannot take a point back. So when the tasks that the points share, the settings,
        the rewards or a point's value change, the whole curve is sent under the next names.
        """
        if not curve.points:
            return
        prefix, stem = "eval", self._config.run.name
        if name != EVAL_SET:
            prefix, stem = f"eval/{name}", f"{stem}/{name}"
        file = self._config.run.folder / "trackers" / f"{stem}.json"
        sent = json.loads(file.read_bytes()) if file.exists() else []
        content = json.dumps([conditions, curve.positions], sort_keys=True)
        key = hashlib.sha256(content.encode()).hexdigest()[:16]
        now = {str(point.eval_id): f"{point.reward:.9g}" for point in curve.points}
        place = len(sent)
        for index, (sent_key, points) in enumerate(sent):
            if sent_key == key and all(now[each] == points[each] for each in now.keys() & points):
                place = index
                break
        else:
            sent.append([key, {}])
        suffix = f"_{place + 1}" if place else ""
        for point in curve.points:
            if str(point.eval_id) not in sent[place][1]:
                values: dict[str, float | None] = {}
                for metric_name, metric in metrics_of(point.eval_id).items():
                    values[f"{prefix}/{metric_name}{suffix}"] = metric.value
                    values[f"{prefix}/{metric_name}{suffix}/stderr"] = metric.stderr
                self.log(point.step, values | {f"{prefix}/reward{suffix}": point.reward})
        sent[place][1] |= now
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(".new")
        draft.write_text(json.dumps(sent))
        draft.replace(file)

    def close(self) -> None:
        if "_tensorboard" in vars(self):
            self._tensorboard.close()
        if self._wandb is not None:
            self._wandb.finish()

    @cached_property
    def _tensorboard(self) -> "Writer":
        from tensorboard.summary import Writer

        run = self._config.run
        # TensorBoard takes all the logs in a folder for one run's.
        own = "" if run.folder.name == run.name else run.name
        return Writer(str(run.folder / "tensorboard" / own))


def _start_wandb(config: Config) -> "WandbRun":
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "rollbook"),
            name=config.run.name,
            id=hashlib.sha256(f"{config.run.folder}/{config.run.name}".encode()).hexdigest()[:16],
            resume="allow",
            dir=str(config.run.folder),
            config=config.for_the_record(),
            # The command line may hold a database password.
            settings=wandb.Settings(
                silent=True, console="off", x_disable_meta=True, x_disable_stats=True
            ),
        )
    except wandb.errors.Error as error:
        raise ConfigError(f"run.report_to: wandb did not start: {first_line(error)}") from error
    # Evaluations arrive after later steps, and W&B's own counter cannot go back.
    run.define_metric("*", step_metric="step")
    return run
