"""What a Python caller gets back: how the run ended, and a way to its tables and its weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rollbook.config import Config
from rollbook.export.best import best_step
from rollbook_core.errors import ConfigError, did_you_mean
from rollbook_storage.db.read_role import our_views
from rollbook_storage.queries.user_sql import read_only_query
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Run, Store

if TYPE_CHECKING:
    from pandas import DataFrame

_ORDER = ("trajectory_id", "step", "eval_id", "group_id", "task_id", "name", "function")


@dataclass(frozen=True)
class Result:
    """What `rollbook.train` and `rollbook.evaluate` return. Its methods read the store anew."""

    run: str
    finished: bool  # False if a callback or the REST API stopped it
    step: int
    reward: float | None  # the mean held-out reward at that step, if it was evaluated
    _store: tuple[StoreSettings, Path] | None = field(default=None, repr=False, compare=False)

    def stored_by(self, config: Config) -> Self:
        return replace(self, _store=(config.store, config.run.folder))

    def table(self, view: str) -> "DataFrame":
        """Return this run's rows of an SQL view, such as `steps` or `eval_metrics`."""
        with self._opened() as run, run.read() as db:
            views = our_views(db)
        if view not in views:
            raise ConfigError(
                f"There is no view {view!r}.{did_you_mean(view, views)} "
                f"The views are {', '.join(views)}."
            )
        frame = self.sql(f"SELECT * FROM {view} WHERE run = '{self.run}'")  # a name has no quote
        return frame.sort_values([key for key in _ORDER if key in frame], ignore_index=True)

    def sql(self, query: str) -> "DataFrame":
        """Run a read-only query on the whole store, which may hold other runs too."""
        import pandas

        with self._opened() as run, read_only_query(run.store.database, query) as (columns, rows):
            return pandas.DataFrame.from_records(list(rows), columns=columns, coerce_float=True)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        step: int | None = None,
        best: bool = False,
        merge: bool = False,
    ) -> Path:
        """Write the model or adapter of this result's step, or another, to a new folder."""
        from rollbook.export.model import export_model

        out = Path(folder).expanduser()
        with self._opened() as run:
            export_model(run, out, step=self._chosen_step(run, step, best), merge=merge)
        return out

    def push_to_hub(
        self,
        repo_id: str,
        *,
        step: int | None = None,
        best: bool = False,
        merge: bool = False,
        private: bool = True,
        token: str | None = None,
    ) -> str:
        """Upload what `export` writes to the Hugging Face Hub, and return the repository's URL."""
        from rollbook.export.hub import push_to_hub

        with self._opened() as run:
            step = self._chosen_step(run, step, best)
            _, url = push_to_hub(run, repo_id, step=step, merge=merge, private=private, token=token)
        return url

    def _chosen_step(self, run: Run, step: int | None, best: bool) -> int:
        if not best:
            return self.step if step is None else step
        if step is not None:
            raise ConfigError("step and best both choose the weights. Give one of them.")
        return best_step(run)

    @contextmanager
    def _opened(self) -> Iterator[Run]:
        assert self._store is not None
        with Store(*self._store) as store:
            yield store.run(self.run)
