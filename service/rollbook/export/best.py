"""Choosing a run's best step, for `--best`."""

from rollbook.output.evaluations import caveat
from rollbook.output.terminal import number
from rollbook_core.errors import ConfigError
from rollbook_storage.store import Run
from rollbook_storage.weights.best import best_version


def best_step(run: Run) -> int:
    """Return the kept step with the best held-out reward, and say which it is."""
    if (best := best_version(run)) is None:
        raise ConfigError(
            f"Run {run.name} has no best step, as none of its kept steps has a held-out reward. "
            "Set data.eval, and score them with `rollbook eval CONFIG --step N`."
        )
    said = f"The best kept step is {best.step}, with a held-out reward of {number(best.reward)}."
    print(f"{said} {caveat(run, best)}".rstrip())
    return best.step
