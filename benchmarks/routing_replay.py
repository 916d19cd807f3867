"""How far routing replay narrows the gap between sampler and learner, and what its record takes.

A small random mixture samples in bfloat16. The learner then scores the same tokens with and without
replay: first with the very weights that sampled them, and then after one update.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Sampling, Trajectory
from rollbook_learner.objectives.algorithm import Loss, LossInputs, Update
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from rollbook_sampler.engines.transformers import batch, policy, requests
from rollbook_storage import trajectory_format
from rollbook_storage.queues.groups import Group
from tests.support.engines import make_prompt
from tests.support.mixtures import make_mixture
from tests.support.records import group

GROUPS, GROUP_SIZE, PROMPT, REPLY = 4, 8, 64, 64


class Watched(Trainer):
    gaps: list[torch.Tensor]

    def _compute_loss(self, inputs: LossInputs, update: Update) -> Loss:
        self.gaps.append((inputs.logprobs - inputs.behaviour_logprobs).detach().abs())
        return super()._compute_loss(inputs, update)


@torch.inference_mode()
def sample(model: ModelSettings) -> list[Group]:
    engine, sampling = batch.Batch(policy.Policy(Path(model.name), model)), Sampling(REPLY)
    asked = [
        requests.Request(make_prompt(PROMPT, n), range(n * 100, n * 100 + GROUP_SIZE), sampling)
        for n in range(GROUPS)
    ]
    engine.step(asked)
    while engine.requests:
        engine.step([])
    groups, random = [], np.random.default_rng(0)
    for number, request in enumerate(asked):
        made = [Trajectory((g.row,), "", g.ending, sampling, 0) for g in request.generations()]
        scored = group(random.random(GROUP_SIZE).tolist(), made, number=number)
        groups.append(assign_advantages(scored, ObjectiveSettings(), 0, None))
    return groups


def stored_bytes(groups: list[Group]) -> float:
    """Return what the record adds for each token of each row."""
    added = 0
    for each in groups:
        made = [record.trajectory for record in each.records]
        for trajectory, previous in zip(made, [None, *made], strict=False):
            bare = replace(trajectory, rows=(replace(trajectory.rows[0], experts=None),))
            added += len(trajectory_format.encode(trajectory, previous))
            added -= len(trajectory_format.encode(bare))
    return added / (GROUPS * GROUP_SIZE * (PROMPT + REPLY))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--experts", type=int, default=64)
    parser.add_argument("--active", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    options = parser.parse_args()
    shape = {"num_hidden_layers": options.layers, "num_experts": options.experts}
    shape |= {"num_experts_per_tok": options.active, "norm_topk_prob": True}
    with TemporaryDirectory() as folder:
        make_mixture(Path(folder), dtype=torch.bfloat16, **shape)
        model = ModelSettings(name=folder, torch_dtype="bfloat16")
        groups, learner = sample(model), LearnerSettings(learning_rate=options.learning_rate)
        choices = options.layers * options.active
        print(f"The record adds {stored_bytes(groups):.1f} bytes a token, for {choices} choices.")
        print("replay  updates  mean gap  99th percentile  largest  disagreement")
        for replays in (False, True):
            settings = model.model_copy(update={"routing_replay": replays})
            trainer = Watched(Policy(settings, learner, 0), ObjectiveSettings(), learner)
            for step in (0, 1):
                trainer.gaps = []
                metrics = trainer.train_step(groups, step, {0: step}).metrics
                gaps, share = torch.cat(trainer.gaps), metrics.get("router/disagreement", np.nan)
                print(
                    f"{replays!s:7} {step:7} {gaps.mean():9.4f} {gaps.quantile(0.99):16.4f} "
                    f"{gaps.max():8.4f} {share:13.2%}"
                )


if __name__ == "__main__":
    main()
