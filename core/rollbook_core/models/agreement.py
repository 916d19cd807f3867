"""How far apart sampler and learner may be on the same tokens under the same weights."""

import numpy as np
import torch
from numpy.typing import NDArray

# Mean absolute log-prob difference. Each is well above what rounding alone gives.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.25}
ADVICE = "If the gap is expected, raise learner.max_logprob_gap."


def mean_gap(
    left: NDArray[np.floating], right: NDArray[np.floating], ignored_share: float = 0
) -> float:
    """Return the mean absolute difference, leaving out that share of the largest."""
    gaps = np.sort(np.abs(left - right))
    return float(gaps[: max(1, int(len(gaps) * (1 - ignored_share)))].mean())
