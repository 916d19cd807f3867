"""Batches for the trainer, and its gradient."""

from dataclasses import replace

import numpy as np
import torch

from rollbook_core.models.settings import ModelSettings
from rollbook_core.teaching import TeacherScore, TokenScores
from rollbook_core.types import PLAIN, Sampling
from rollbook_learner.objectives.algorithm import REFERENCE
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from tests.support.models import reference_chosen, reference_logprobs
from tests.support.records import group, trajectory

STALE = {0: 1}  # ages by version: what version 0 sampled is one step old


def make_policy(
    folder, *, lora=False, reference=None, frozen=None, checkpoint=None, dtype="auto", **learner
):
    model = ModelSettings(name=str(folder), use_peft=lora, torch_dtype=dtype)
    folders = {REFERENCE: reference} if reference else frozen or {}
    frozen = {key: ModelSettings(name=str(each)) for key, each in folders.items()}
    return Policy(model, LearnerSettings(**learner), 0, frozen_models=frozen, checkpoint=checkpoint)


def make_groups(model, lengths, *, seed=0, noise=0.3, sampling=Sampling(256), pairs=False):  # noqa: B008
    """Groups with replies of these lengths, whose stored log-probs are near the model's."""
    random, groups = np.random.default_rng(seed), []
    for number, sizes in enumerate(lengths):
        # A common opening, and a small alphabet at first, so that prefixes are shared everywhere.
        prompt = [10, 11, 12, *random.integers(3, 300, random.integers(1, 9))]
        members = []
        for place, size in enumerate(sizes):
            reply = [*random.integers(20, 22, 2), *random.integers(3, 300, size)][:size]
            with torch.no_grad():
                exact = reference_chosen(model, prompt + reply, len(prompt), sampling).numpy()
            stored = exact + random.normal(0, noise, size)
            origin = "reference" if pairs and place else "policy"
            members.append(
                trajectory(prompt, reply, logprobs=stored, sampling=sampling, origin=origin)
            )
        groups.append(group(random.random(len(sizes)).tolist(), members, number=number))
    return groups


def plain_logprobs(model, row):
    """[sampled tokens, vocabulary], from one pass over the row."""
    return reference_logprobs(model, row.tokens, 1, PLAIN)[row.sampled_positions - 1]


@torch.no_grad()
def taught(groups, teacher, top_k=0):
    """Give each record what this model says of its tokens."""

    def scored(record):
        rows = [row.as_taught() for row in record.trajectory.rows]
        lines = torch.cat([plain_logprobs(teacher, row) for row in rows]).float()
        tokens = np.concatenate([row.tokens[row.sampled_positions] for row in rows])
        chosen, top = lines[range(len(tokens)), tokens], lines.topk(top_k)
        scores = TokenScores(chosen.numpy(), top.indices.int().numpy(), top.values.numpy())
        return replace(record, teacher=TeacherScore("default", "1", scores))

    return [replace(each, records=list(map(scored, each.records))) for each in groups]


def train(policy, groups, objective=None, *, ages=STALE, done=0, **learner):
    settings = ObjectiveSettings(**objective or {})
    batch = [assign_advantages(each, settings, 0, None) for each in groups]
    trainer = Trainer(policy, settings, LearnerSettings(**{"max_grad_norm": None} | learner))
    return trainer.train_step(batch, done, ages)


def gradient(policy, groups, objective=None, **options):
    """Return a step's outcome and flat gradient, leaving the weights as they were."""
    policy.engine.optimizer.step = lambda: None
    outcome = train(policy, groups, objective, **options)
    del policy.engine.optimizer.step
    return outcome, flat_gradient(policy.parameters.values())


def flat_gradient(parameters):
    return torch.cat([(p * 0 if p.grad is None else p.grad).detach().flatten() for p in parameters])


def assert_same(left, right, tolerance=2e-5):
    assert right.norm() > 0
    assert (left - right).norm() <= tolerance * right.norm()
