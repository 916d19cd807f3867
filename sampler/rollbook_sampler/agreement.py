"""Loading a version, and proving on the learner's probe that it was loaded."""

import numpy as np

from rollbook_core.agreement import ADVICE, mean_gap
from rollbook_core.errors import AgreementError
from rollbook_core.records import Floats, Ids, Weights
from rollbook_sampler.engines import Engine
from rollbook_storage.versions import Version


class CheckedLoader:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._last_answer: tuple[Ids, Floats] | None = None

    async def load(self, version: Version, weights: Weights | None) -> float | None:
        """Update the engine, and return its gap to the learner if the version has a probe."""
        if version.probe is None:
            await self._engine.update(version.number, weights)
            self._last_answer = None
            return None
        tokens = np.array(version.probe.tokens, np.int32)
        self._before = self._last_answer or (tokens, await self._engine.score(tokens))
        await self._engine.update(version.number, weights)
        self._last_answer = tokens, await self._engine.score(tokens)
        return mean_gap(self._last_answer[1], np.array(version.probe.logprobs))

    async def explain(self, version: Version, gap: float) -> AgreementError:
        assert version.probe is not None
        tokens, answer = self._before
        if mean_gap(await self._engine.score(tokens), answer) < 1e-6:
            cause = "the engine's outputs did not change, so its weight loader did nothing"
        else:
            cause = (
                "the engine loaded only part of the update (a tied output layer, a cached "
                "adapter), or computes this model differently or in lower precision"
            )
        return AgreementError(
            f"Sampler and learner disagree on policy version {version.number}: their log-probs "
            f"differ by {gap:.2g} a token, and {version.probe.tolerance:.2g} is allowed. "
            f"Likely cause: {cause}. {ADVICE}"
        )
