"""Extensions: methods that change the model itself, and so its engine and its trainer together.

An extension is a package of its own, which a key of `model` turns on. This file is the only one
that names any. To register one, add it to `EXTENSIONS`, and its keys to the two sections.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Task
from rollbook_glimpse.extension import Glimpse
from rollbook_glimpse.settings import GlimpseModelSettings, GlimpseObjectiveSettings
from rollbook_sampler.engines import Backend

if TYPE_CHECKING:
    from rollbook.config.schema import Config
    from rollbook_learner.trainer import Trainer


class Extension(Protocol):
    key: str  # in `model`
    weights: str  # what the weights that it adds are called
    card_opening: str  # of the model card, where only those were trained
    card_usage: str
    backend: Backend

    def check_config(self, config: "Config", /) -> None:
        """Unlike the rest, this is called even if it is off, to refuse its idle keys."""

    def check_against_model(self, config: "Config", model: ModelSettings, /) -> None: ...

    def check_against_tasks(
        self, config: "Config", train: Iterable[Task], features: Collection[str] | None, /
    ) -> None:
        """`features` is None if more tasks may be posted, which may have what these lack."""

    def check_posted_task(self, record: Mapping[str, Any], task: Task) -> None:
        """`record` is the run's config, as it is stored."""

    def fingerprint(self, model: ModelSettings, /) -> str:
        """Equal for runs that begin with the same added weights."""

    def trainer_class(self) -> "type[Trainer]": ...


EXTENSIONS: list[Extension] = [Glimpse()]


class RunModelSettings(GlimpseModelSettings):
    pass


class RunObjectiveSettings(GlimpseObjectiveSettings):
    pass


def extension_of(model: Mapping[str, object]) -> Extension | None:
    """Return the extension that a `model` section turns on."""
    return next((each for each in EXTENSIONS if model.get(each.key) is not None), None)
