"""A loss and an advantage estimator of your own.

    rollbook train quickstart run.name=mine \
        objective.loss=examples/objectives.py:truncated_reinforce \
        objective.advantage_estimator=examples/objectives.py:above_median
"""

import numpy as np
from torch import Tensor


def truncated_reinforce(logprobs: Tensor, behaviour_logprobs: Tensor, advantages: Tensor) -> Tensor:
    weights = (logprobs - behaviour_logprobs).exp().clamp(max=2).detach()
    return -weights * advantages * logprobs


def above_median(rewards: np.ndarray) -> np.ndarray:
    return rewards - np.median(rewards)
