"""Routing replay, against each row run alone on planted experts by its family's own formula."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rollbook_core.errors import ModelError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Opening, Span
from rollbook_learner.engines.logprobs import PackedBatch
from rollbook_learner.examples import examples_of
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.policy import Policy
from rollbook_learner.settings import LearnerSettings
from rollbook_learner.trainer import Trainer
from tests.support.learning import assert_same, flat_gradient, gradient, make_groups, make_policy
from tests.support.mixtures import GATES, K, make_mixture, run_row, with_planted_experts
from tests.support.models import load

LENGTHS, IMITATE = [[3, 6, 4, 2], [1, 5]], {"loss": "CrossEntropy"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_mixture(tmp_path_factory.mktemp("mixture"))


@pytest.fixture(scope="module")
def groups(folder):
    return with_planted_experts(make_groups(load(folder), LENGTHS))


def rows_of(groups):
    return [record.trajectory.rows[0] for group in groups for record in group.records]


def changed(groups, change):
    """Replace each trajectory by `change(trajectory, its row)`."""

    def record(old):
        return replace(old, trajectory=change(old.trajectory, old.trajectory.rows[0]))

    return [replace(group, records=list(map(record, group.records))) for group in groups]


def with_rows(groups, change):
    return changed(groups, lambda each, row: replace(each, rows=(change(row),)))


def reply_logprobs(model, row, experts):
    return run_row(model, row.tokens, experts)[0][row.spans[0].start - 1 :]


def sampled_by(model, groups):
    """Store the log-probs that the rows' own experts give."""

    @torch.no_grad()
    def exact(row):
        logprobs = reply_logprobs(model, row, row.experts).numpy()
        return replace(row, spans=(replace(row.spans[0], logprobs=logprobs),))

    return with_rows(groups, exact)


@pytest.mark.parametrize("family", GATES)
def test_the_step_is_that_of_each_row_on_its_own_experts(family, groups, tmp_path):
    model = load(make_mixture(tmp_path, family))
    groups = sampled_by(model, groups)
    logprobs, differing, replayed, every = [], 0, 0, 0
    for row in rows_of(groups):
        scores, own = run_row(model, row.tokens, row.experts)
        logprobs.append(scores[row.spans[0].start - 1 :])
        for number, chosen in own.items():
            every += chosen.size
            if row.experts is not None:
                replayed += chosen.size
                differing += sum(map(len, map(np.setdiff1d, row.experts[:, number], chosen)))
    loss = -torch.cat(logprobs).mean()
    loss.backward()

    policy = make_policy(tmp_path, gradient_checkpointing=True)
    outcome, ours = gradient(policy, groups, IMITATE, ages={0: 0})
    assert outcome.metrics["on_policy_gap"] < 1e-5
    assert outcome.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_same(ours, flat_gradient(model.parameters()))
    routers = [n for n in policy.parameters if n.endswith(("mlp.gate.weight", "router.weight"))]
    assert routers
    for name in routers:
        assert_same(policy.parameters[name].grad, model.get_parameter(name).grad, 1e-4)
    assert outcome.metrics["router/replayed"] == pytest.approx(replayed / every)
    assert outcome.metrics["router/disagreement"] == pytest.approx(differing / replayed)
    assert differing > replayed / 2


@pytest.mark.parametrize("objective", [{}, {"loss": "DPO"}], ids=["GRPO", "DPO"])
def test_neither_packing_nor_recomputation_changes_an_adapters_gradient(objective, folder):
    """At the smallest budget a pair has two trees, which share one backward pass."""
    groups = with_planted_experts(
        make_groups(load(folder), [[3, 3], [4, 2]], pairs=bool(objective))
    )
    found = []
    for recomputes, budget in ((False, 512), (True, 1)):
        policy = make_policy(folder, lora=True, gradient_checkpointing=recomputes)
        options = {"micro_batch_tokens": budget, "output_router_logits": True}
        found.append(gradient(policy, groups, objective, **options))
    assert_same(found[0][1], found[1][1])
    assert found[0][0].metrics == pytest.approx(found[1][0].metrics, abs=1e-5)
    assert found[0][0].metrics["router/disagreement"] > 0.5


def test_rows_share_a_prefix_as_far_as_their_experts_agree(groups):
    examples = examples_of(groups[0], ObjectiveSettings(**IMITATE), {0: 0}, replays=True)
    first, *others = PackedBatch.of(examples).tree.paths
    prompt = groups[0].records[0].trajectory.prompt_tokens
    assert [len(np.intersect1d(first, path)) for path in others] == [prompt, prompt // 2, 0]


def test_only_the_policys_own_passes_are_replayed(folder, groups):
    """The proximal pass is one of them. A frozen model and the probe route by themselves."""
    model, seen = load(folder), []
    policy = make_policy(folder, lora=True)
    objective = ObjectiveSettings(proximal="recompute", kl_coef=0.1)
    trainer = Trainer(policy, objective, LearnerSettings(mini_batches=2, learning_rate=1e-12))
    compute = trainer._compute_loss
    trainer._compute_loss = lambda inputs, update: seen.append(inputs) or compute(inputs, update)
    scored = [replace(g, records=[replace(r, advantage=1.0) for r in g.records]) for g in groups]
    trainer.train_step(scored, 0, {0: 1})
    assert len(seen) == 2
    for inputs in seen:
        rows = [example.record.trajectory.rows[0] for example in inputs.examples]
        replayed = torch.cat([reply_logprobs(model, row, row.experts) for row in rows])
        free = torch.cat([reply_logprobs(model, row, None) for row in rows])
        torch.testing.assert_close(inputs.proximal_logprobs, replayed, atol=1e-4, rtol=0)
        torch.testing.assert_close(*inputs.frozen_logprobs.values(), free, atol=1e-4, rtol=0)
    tokens = rows[0].tokens
    expected = run_row(model, tokens)[0].detach()
    np.testing.assert_allclose(trainer.probe(tokens).logprobs, expected, atol=1e-4)


UNUSABLE = {
    "a hint": lambda each, row: replace(
        each, rows=(replace(row, unhinted=Opening(2, row.tokens[:2])),)
    ),
    "another model's": lambda each, _: replace(each, origin="given"),
    "incomplete": lambda each, row: replace(
        each, rows=(replace(row, experts=None if row.experts is None else row.experts[1:]),)
    ),
    "zeros": lambda each, row: replace(
        each, rows=(replace(row, experts=None if row.experts is None else 0 * row.experts),)
    ),
}


def test_rows_route_by_themselves_without_a_usable_record_or_with_replay_off(folder, groups):
    policy, bare = make_policy(folder), with_rows(groups, lambda row: replace(row, experts=None))
    _, expected = gradient(policy, bare, IMITATE)
    off = Policy(ModelSettings(name=str(folder), routing_replay=False), LearnerSettings(), 0)
    cases = [(off, groups)] + [(policy, changed(groups, each)) for each in UNUSABLE.values()]
    for learner, batch in cases:
        outcome, found = gradient(learner, batch, IMITATE)
        assert_same(found, expected)
        assert "router/replayed" not in outcome.metrics


def test_tokens_sampled_after_an_update_are_no_evidence_of_disagreement(folder, groups):
    """Their context was routed anew, and the record has the choice of the older weights."""

    def in_two_versions(row):
        start, logprobs = row.spans[0].start, row.spans[0].logprobs
        return replace(row, spans=(Span(start, 0, logprobs[:1]), Span(start + 1, 1, logprobs[1:])))

    batch = with_rows([replace(groups[0], records=groups[0].records[:3])], in_two_versions)
    outcome, _ = gradient(make_policy(folder), batch, ages={0: 1, 1: 0})
    assert "on_policy_gap" not in outcome.metrics


def test_a_record_of_another_width_is_refused(folder, groups):
    narrow = with_rows(groups[1:], lambda row: replace(row, experts=row.experts[..., :1]))
    with pytest.raises(ModelError, match=f"routing_replay.*layer 0, which chooses {K}"):
        gradient(make_policy(folder), narrow, IMITATE)


def test_a_router_that_cannot_be_forced_trains_by_itself_and_says_so(groups, tmp_path, caplog):
    model = load(make_mixture(tmp_path, "phimoe"))
    outcome, _ = gradient(make_policy(tmp_path), groups, IMITATE)
    own = torch.cat([reply_logprobs(model, row, None) for row in rows_of(groups)])
    assert outcome.loss == pytest.approx(-own.mean().item(), rel=1e-5)
    assert "without routing replay: the routers of a phimoe model" in caplog.text
