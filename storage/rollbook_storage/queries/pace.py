"""How fast a run has been going of late, from which the terminal and the viewer tell the time left.

It is a mean, since steps may come in bursts, and the slow ones count too. Left out are the time for
which the run was paused, and a delay that is not going to recur, such as a warm-up or a restart.
"""

from dataclasses import dataclass

import sqlalchemy as sa

from rollbook_storage.db.schema import is_own_step, metrics, steps, versions
from rollbook_storage.store import Run

_RECENT_STEPS = 20
_ONE_OFF = 3  # the slowest step is one if it took this many times as long as any other


@dataclass(frozen=True)
class Pace:
    step_seconds: float
    tokens_per_second: float

    def seconds_left(self, step: int, max_steps: int) -> float:
        return max(0, max_steps - step) * self.step_seconds


def recent_pace(run: Run) -> Pace | None:
    """Return None before the first step."""
    published = sa.and_(versions.c.run_id == run.id, versions.c.version == steps.c.version)
    paused = sa.and_(metrics.c.step_id == steps.c.id, metrics.c.name == "seconds/paused")
    query = (
        sa.select(steps.c.seconds - sa.func.coalesce(metrics.c.value, 0), steps.c.trained_tokens)
        .select_from(steps.join(versions, published).outerjoin(metrics, paused))
        .where(is_own_step(run.id), ~versions.c.abandoned)
        .order_by(steps.c.version.desc())
        .limit(_RECENT_STEPS)
    )
    with run.read() as db:
        recent = sorted((seconds, tokens) for seconds, tokens in db.execute(query))
    if len(recent) > 1 and recent[-1][0] > _ONE_OFF * recent[-2][0]:
        recent.pop()
    if not (seconds := sum(each for each, _ in recent)):
        return None
    return Pace(seconds / len(recent), sum(tokens for _, tokens in recent) / seconds)
