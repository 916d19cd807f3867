"""Loading a version, and checking that the engine now computes what the learner does.

The learner publishes a probe with a version: some tokens, and its own log-probs of them. The engine
scores the same tokens after loading. If the two differ by more than rounding explains, the run
stops, as training on such rollouts would be off-policy in a way that nothing else would show.
"""

import numpy as np

from rollbook_core.errors import AgreementError
from rollbook_core.models.causal_lm import compute_dtype, pick_device
from rollbook_core.models.distribution import ADVICE, TOLERANCE, mean_gap
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Floats, Ids, MediaItem, Weights
from rollbook_sampler.engines import Engine
from rollbook_storage.weights.versions import Version


class CheckedLoader:
    def __init__(self, engine: Engine, model: ModelSettings, max_gap: float | None) -> None:
        self._engine, self._max_gap = engine, max_gap
        self._own_tolerance = TOLERANCE[compute_dtype(model, pick_device())]
        self._last_scored: tuple[Ids, tuple[MediaItem, ...], Floats] | None = None

    async def load(self, version: Version, weights: Weights | None) -> float | None:
        """Update the engine, and return its gap to the learner if the version has a probe."""
        if version.probe is None:
            await self._engine.update(version.number, weights)
            self._last_scored = None
            return None
        inputs = np.array(version.probe.tokens), version.probe.pictures
        before = self._last_scored or (*inputs, await self._engine.score(*inputs))
        await self._engine.update(version.number, weights)
        self._last_scored = *inputs, await self._engine.score(*inputs)
        gap = mean_gap(self._last_scored[-1], np.array(version.probe.logprobs))
        # A resumed run may compute in another precision than the one that made the probe.
        tolerance = self._max_gap or max(version.probe.tolerance, self._own_tolerance)
        if not gap <= tolerance:
            raise AgreementError(
                f"Sampler and learner disagree on policy version {version.number}: their "
                f"log-probs differ by {gap:.2g} a token, and {tolerance:.2g} is allowed. "
                f"Likely cause: {await self._likely_cause(*before)}. {ADVICE}"
            )
        return gap

    async def _likely_cause(
        self, tokens: Ids, pictures: tuple[MediaItem, ...], before: Floats
    ) -> str:
        if mean_gap(await self._engine.score(tokens, pictures), before) < 1e-6:
            return "the engine's outputs did not change, so its weight loader did nothing"
        return (
            "the engine loaded only part of the update (a tied output layer, a cached adapter), "
            "or computes this model differently or in lower precision"
        )
