"""Proving that the engine holds a version exactly, and that it computes what the learner does.

Checksums show that every number arrived, in any precision. They cannot see a number in the wrong
place, a stale cache, or an engine that computes the model differently. For those the learner
publishes a probe: some tokens, and its own log-probs of them, which the engine scores too. A run
that fails either stops, as its rollouts would be off-policy in a way that nothing else would show.
"""

import logging

import numpy as np
import torch

from rollbook_core.errors import AgreementError
from rollbook_core.models.causal_lm import compute_dtype, pick_device
from rollbook_core.models.distribution import ADVICE, TOLERANCE, mean_gap
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Probe, Weights
from rollbook_sampler.engines import Engine

# So far out in the tail, two right computations in bfloat16 differ by as much as a fault.
_LEAST_LOGPROB = -14.0
# One token of 24: where a row was cut, rounding can move a log-prob by several nats.
_SPARED_IN_BFLOAT16 = 0.04


async def check_weights(engine: Engine, version: int, weights: Weights | None) -> None:
    if wrong := await engine.differing(weights):
        others = f" and {len(wrong) - 1} more" if wrong[1:] else ""
        raise AgreementError(
            f"Sampler and learner disagree on policy version {version}: the engine does not hold "
            f"the learner's numbers in {wrong[0]}{others}. Its weight loader did nothing there, "
            "or loaded something else. Try another sampler.engine, or another version of it."
        )


class ProbeCheck:
    def __init__(self, engine: Engine, model: ModelSettings, max_gap: float | None) -> None:
        self._engine, self._max_gap = engine, max_gap
        self._own_tolerance = TOLERANCE[compute_dtype(model, pick_device())]
        self._last_passed = False

    async def gap(self, version: int, probe: Probe) -> float | None:
        """Return the engine's gap to the learner, or None if the next probe is to decide.

        Rounding can tip a near tie between experts, which spoils one probe. A fault spoils all.
        """
        ours = await self._engine.score(np.array(probe.tokens), probe.pictures)
        theirs = np.array(probe.logprobs)
        compared = theirs >= min(_LEAST_LOGPROB, np.median(theirs[-8:]))
        # A resumed run may compute in another precision than the one that made the probe.
        usual = max(probe.tolerance, self._own_tolerance)
        is_rounded = usual > TOLERANCE[torch.float32] and np.isfinite(ours[compared]).all()
        spared = _SPARED_IN_BFLOAT16 if is_rounded else 0
        gap = mean_gap(ours[compared], theirs[compared], spared) if compared.any() else np.nan
        tolerance = self._max_gap or usual
        if gap <= tolerance:
            self._last_passed = True
            return gap
        found = (
            f"Sampler and learner disagree on policy version {version}: their log-probs differ by "
            f"{gap:.2g} a token, and {tolerance:.2g} is allowed."
        )
        if not self._last_passed or not np.isfinite(gap):
            raise AgreementError(
                f"{found} Likely cause: the engine computes with a stale copy of a weight or of a "
                f"cache, or computes this model differently or in lower precision. {ADVICE}"
            )
        self._last_passed = False
        logging.getLogger(__name__).warning("%s The run stops if the next one does too.", found)
        return None
