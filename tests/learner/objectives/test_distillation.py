"""On-policy distillation against its formulas, written out for one sequence at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from rollbook_core.teaching import TeacherScore
from rollbook_core.types import Opening, Row, Sampling, Span
from rollbook_learner.objectives.algorithm import LossInputs, TeacherInputs, Update
from rollbook_learner.objectives.distillation import top_k_kl
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from tests.support.learning import (
    assert_same,
    flat_gradient,
    gradient,
    make_groups,
    make_policy,
    plain_logprobs,
    taught,
)
from tests.support.models import load, make_model
from tests.support.records import group, trajectory

OPD = {"loss": "OPD", "teacher_model": "another", "reward_weight": 0}
LENGTHS = [[1, 3, 20], [7, 2]]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    model = load(make_model(tmp_path_factory.mktemp("teacher"), seed=1))
    model.get_output_embeddings().weight.data *= 3  # so that its top k hold much of the mass
    return model


@pytest.fixture(scope="module")
def student(tiny_model):
    return load(tiny_model)


@pytest.fixture(scope="module")
def policy(tiny_model):
    return make_policy(tiny_model)


def with_the_rest(shares):
    return Categorical(torch.cat([shares, 1 - shares.sum(-1, keepdim=True)], -1))


def by_the_formula(student, teacher, groups, top_k=0, reward_weight=0):
    """Return the loss, the mean KL and the gradient."""
    losses, kls = [], []
    for each in groups:
        rewards = torch.tensor([record.reward for record in each.records])
        advantages = reward_weight * (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for record, advantage in zip(each.records, advantages, strict=True):
            for row in record.trajectory.rows:
                own = plain_logprobs(student, row)
                theirs = plain_logprobs(teacher, row.as_taught()).detach()
                sampled = range(len(own)), row.tokens[row.sampled_positions]
                stored = torch.tensor(np.concatenate([span.logprobs for span in row.spans]))
                ratio = (own[sampled] - stored).exp()
                capped = ratio * (4 / ratio.detach()).clamp(max=1)
                if top_k:
                    best = theirs.topk(top_k).indices
                    kl = kl_divergence(
                        *(with_the_rest(p.gather(1, best).exp()) for p in (own, theirs))
                    )
                    losses.append(kl - capped * advantage)
                else:
                    kl = (own[sampled] - theirs[sampled]).detach()
                    losses.append(capped * (kl - advantage))
                    kl = capped * kl
                kls.append(kl.detach())
    student.zero_grad()
    (loss := torch.cat(losses).mean()).backward()
    return loss.item(), torch.cat(kls).mean().item(), flat_gradient(student.parameters())


@pytest.mark.parametrize("tokens", [1, 10_000])
@pytest.mark.parametrize("reward_weight", [0, 0.5])
@pytest.mark.parametrize("top_k", [0, 1, 7])
def test_loss_kl_and_gradient(policy, student, teacher, top_k, reward_weight, tokens):
    groups = taught(make_groups(student, LENGTHS, noise=1.5), teacher, top_k)
    objective = OPD | {"teacher_top_k": top_k, "reward_weight": reward_weight}
    outcome, ours = gradient(
        policy, groups, objective, micro_batch_tokens=tokens, loss_seq_chunk_size=8
    )

    loss, kl, expected = by_the_formula(student, teacher, groups, top_k, reward_weight)
    assert_same(ours, expected, 1e-4)
    assert (outcome.loss, outcome.metrics["teacher_kl"]) == pytest.approx((loss, kl), rel=1e-4)
    assert outcome.metrics["capped_ratio"] > 0


@pytest.mark.parametrize("top_k", [0, 5])
def test_an_episodes_scores_find_their_tokens_past_hints_and_untrained_turns(
    policy, student, teacher, top_k
):
    def row(first, *states):
        spans = [Span(4 * n, 0, np.full(2, -6, np.float32), s, n) for n, s in enumerate(states, 1)]
        hinted = Opening(3, np.arange(50, 59, dtype=np.int32))
        return Row(np.arange(first, first + spans[-1].stop), tuple(spans), hinted=hinted)

    def without_cut_replies(whole):
        return replace(whole, spans=tuple(s for s in whole.spans if s.state == "completed"))

    rows = row(20, "completed", "failed", "completed"), row(90, "failed", "completed")
    played, kept = (
        [group([0.0, 1.0], [trajectory(rows=tuple(each))] * 2)]
        for each in (rows, map(without_cut_replies, rows))
    )
    _, ours = gradient(policy, taught(played, teacher, top_k), OPD | {"teacher_top_k": top_k})
    assert_same(ours, by_the_formula(student, teacher, kept, top_k)[2], 1e-4)


@pytest.mark.parametrize("top_k", [0, 5])
def test_a_student_that_equals_its_teacher_stays_under_any_sampling(policy, student, top_k):
    sampling = Sampling(99, temperature=0.5, presence_penalty=1)
    groups = taught(make_groups(student, LENGTHS, noise=0, sampling=sampling), student, top_k)
    outcome, ours = gradient(policy, groups, OPD | {"teacher_top_k": top_k})
    assert abs(outcome.metrics["teacher_kl"]) < 1e-5
    assert ours.norm() < 1e-3
    assert "sampler_kl" not in outcome.metrics  # the settings' effect is no drift


def test_over_all_tokens_the_estimate_has_the_gradient_of_the_exact_kl():
    """Each token is weighted by how often another policy, the sampler, would draw it."""
    torch.manual_seed(0)
    logits = torch.randn(9, dtype=torch.float64, requires_grad=True)
    own, theirs = logits.log_softmax(0), torch.randn_like(logits).log_softmax(0)
    sampler = (logits.detach() + 0.3 * torch.randn_like(logits)).log_softmax(0)
    zeros, none = torch.zeros(9), torch.zeros(9, 0)
    inputs = LossInputs(own, sampler, sampler, zeros, zeros, torch.arange(9))
    inputs = replace(inputs, teacher=TeacherInputs(theirs, none, none))

    losses, _ = ObjectiveSettings(**OPD).algorithm.token_losses(inputs, Update(9, 9, 0, 1))

    estimate = (sampler.exp() * losses).sum()
    exact = kl_divergence(Categorical(logits=logits), Categorical(logits=theirs))
    torch.testing.assert_close(estimate, exact)
    found, expected = (torch.autograd.grad(each, logits)[0] for each in (estimate, exact))
    torch.testing.assert_close(found, expected)


def test_the_top_k_kl_grows_with_k_to_the_exact_one_and_ignores_gaps():
    torch.manual_seed(0)
    own, theirs = torch.randn(2, 50, 9, dtype=torch.float64).mul(2).log_softmax(-1)
    tops = [theirs.topk(k) for k in range(1, 10)]
    kls = torch.stack(
        [top_k_kl(TeacherInputs(None, top.values, own.gather(1, top.indices))) for top in tops]
    )
    assert kls.min() >= 0
    assert kls.diff(dim=0).min() > -1e-4
    torch.testing.assert_close(kls[-1], (own.exp() * (own - theirs)).sum(-1))

    values, ids = tops[3]
    values[:, 3] = -torch.inf
    torch.testing.assert_close(top_k_kl(TeacherInputs(None, values, own.gather(1, ids))), kls[2])


@pytest.mark.parametrize("reward_weight", [0, 1])
def test_only_a_rollout_that_its_teacher_failed_on_is_left_out(teacher, reward_weight):
    settings = ObjectiveSettings(**OPD | {"reward_weight": reward_weight})
    flat, alone = taught([group([1.0, 1.0]), group([1.0])], teacher)
    flat.records[0] = replace(flat.records[0], teacher=TeacherScore("a", "1", None, "it broke"))
    found = [assign_advantages(each, settings, 0, None).records for each in (flat, alone)]
    assert [[r.left_out for r in each] for each in found] == [["no_teacher_score", None], [None]]
