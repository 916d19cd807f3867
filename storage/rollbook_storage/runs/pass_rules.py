"""What counts as a pass, for pass@k.

The weighted sum will not do, as a right answer in the wrong format and a wrong one in the right
format may get the same. So the rewards are put in order, and a rollout is judged by the first that
applies to its task. The run stores that order, and the `eval_metrics` view reads it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from rollbook_storage.db.columns import JsonObject
from rollbook_storage.db.schema import pass_rules
from rollbook_storage.store import Run

_CORRECTNESS = re.compile("correct|accura", re.IGNORECASE)
_FORM = re.compile("format|length|style|penalty|diversity", re.IGNORECASE)


@dataclass(frozen=True)
class PassRule:
    function: str
    threshold: float
    place: int  # a rollout must meet all the rules of the first place that has one for its task


def choose_rules(rewards: Sequence[JsonObject], thresholds: Mapping[str, float]) -> list[PassRule]:
    """Put the user's thresholds first. `rewards` are the config's entries."""
    rules = [PassRule(label, threshold, 0) for label, threshold in thresholds.items()]
    for place, reward in enumerate(sorted(rewards, key=_order), 1):
        label = reward.get("label") or reward["name"]
        if reward["weight"] > 0 and label not in thresholds:
            rules.append(PassRule(label, 1.0, place))
    return rules


def record_rules(run: Run, rules: Sequence[PassRule]) -> None:
    """They hold for all the run's evaluations, as its rewards do."""
    with run.write() as db:
        db.execute(pass_rules.delete().filter_by(run_id=run.id))
        if rules:
            db.execute(pass_rules.insert().values(run_id=run.id), list(map(asdict, rules)))


def rules_of(run: Run) -> list[PassRule]:
    columns = pass_rules.c["function", "threshold", "place"]
    query = sa.select(*columns).filter_by(run_id=run.id).order_by("place", "function")
    with run.read() as db:
        return [PassRule(*row) for row in db.execute(query)]


def _order(reward: JsonObject) -> tuple[bool, bool, float]:
    """Correctness comes first and form last, by their names. Otherwise the heavier is first."""
    names = f"{reward['name'].rpartition(':')[2]} {reward.get('label') or ''}"
    return bool(_FORM.search(names)), not _CORRECTNESS.search(names), -reward["weight"]
