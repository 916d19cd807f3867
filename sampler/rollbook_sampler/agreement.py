"""Loading a version, and proving on the learner's probe that it was loaded."""

import numpy as np

from rollbook_core.errors import AgreementError
from rollbook_core.models.agreement import ADVICE, TOLERANCE, mean_gap
from rollbook_core.models.causal_lm import compute_dtype, pick_device
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Floats, Ids, MediaItem, Weights
from rollbook_sampler.engines import Engine
from rollbook_storage.weights.versions import Version


class CheckedLoader:
    def __init__(self, engine: Engine, model: ModelSettings, max_gap: float | None) -> None:
        self._engine, self._max_gap = engine, max_gap
        self._own_tolerance = TOLERANCE[compute_dtype(model, pick_device())]
        self._last_answer: tuple[Ids, tuple[MediaItem, ...], Floats] | None = None

    async def load(self, version: Version, weights: Weights | None) -> float | None:
        """Update the engine, and return its gap to the learner if the version has a probe."""
        if version.probe is None:
            await self._engine.update(version.number, weights)
            self._last_answer = None
            return None
        question = np.array(version.probe.tokens), version.probe.pictures
        before = self._last_answer or (*question, await self._engine.score(*question))
        await self._engine.update(version.number, weights)
        self._last_answer = *question, await self._engine.score(*question)
        gap = mean_gap(self._last_answer[-1], np.array(version.probe.logprobs))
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
