"""Noticing that rewards keep failing, so that a run stops instead of learning nothing."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from statistics import fmean

from rollbook_core.errors import RunError
from rollbook_core.types import Verdict
from rollbook_rewarder.episodes import ENDING
from rollbook_rewarder.scorer import Scorer

# Less than this is too little to tell a broken reward from a bad task.
_FEWEST_GROUPS, _FEWEST_TRAJECTORIES = 4, 16
_NOTHING_APPLIED = "every reward with a weight said that it does not apply (returned None)"

logger = logging.getLogger(__name__)


class FailureWatch:
    """Each group has one vote, so that one bad task with many rollouts stops nothing."""

    def __init__(self, scorer: Scorer) -> None:
        self._most = scorer.settings.max_failure_rate
        self._window = scorer.settings.failure_window
        self._weighted = {reward.label for reward in scorer.rewards if reward.settings.weight}
        self._weighted.add(ENDING)
        self._compares = any(reward.settings.name == "pairwise" for reward in scorer.rewards)
        self._recent: deque[tuple[float, list[str]]] = deque(maxlen=self._window)
        self._seen = 0
        self._warned: set[str] = set()

    def add(self, verdicts: Sequence[Verdict]) -> None:
        """Count a group, and raise RunError if too many of the recent ones have failed."""
        for score in (score for verdict in verdicts for score in verdict.scores if score.error):
            if score.function not in self._warned:
                self._warned.add(score.function)
                what = "An episode" if score.function == ENDING else f"The reward {score.function}"
                logger.warning("%s failed: %s", what, score.error)
        causes = [self._cause(verdict) for verdict in verdicts if verdict.reward is None]
        has_no_rival = self._compares and len(verdicts) == 1 and causes == [_NOTHING_APPLIED]
        if not verdicts or has_no_rival:
            return
        self._recent.append((len(causes) / len(verdicts), causes))
        self._seen += len(verdicts)
        groups = len(self._recent)
        enough = groups >= _FEWEST_GROUPS and self._seen >= _FEWEST_TRAJECTORIES
        if causes and (enough or groups == self._window):
            self.check()

    def check(self) -> None:
        """Raise RunError if too many have failed, however few there were."""
        if self._recent and (rate := fmean(share for share, _ in self._recent)) > self._most:
            causes = Counter(cause for _, each in self._recent for cause in each)
            raise RunError(
                f"{rate:.0%} of the rewards in the last {len(self._recent)} groups could not be "
                f"computed (rewarder.max_failure_rate is {self._most:g}). The commonest cause: "
                f"{causes.most_common(1)[0][0]}"
            )

    def _cause(self, verdict: Verdict) -> str:
        failed = (s for s in verdict.scores if s.error and s.function in self._weighted)
        return next((f"{score.function}: {score.error}" for score in failed), _NOTHING_APPLIED)
