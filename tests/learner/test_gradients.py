"""The trainer's gradient against plain per-sequence references, under every layout."""

import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook_core.types import FORCED, Row, Sampling, Span, TokenMasks
from rollbook_learner.examples import examples_of
from rollbook_learner.objectives.algorithm import REFERENCE, LossInputs, Update
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from tests.support.learning import assert_same, flat_gradient, gradient, make_groups, make_policy
from tests.support.models import (
    FAMILIES,
    load,
    make_adapter,
    make_model,
    reference_chosen,
    reference_logprobs,
)
from tests.support.records import group, trajectory

ROW_MEANS = {"token_level_loss": False}
ROW_SUMS = ROW_MEANS | {"skip_length_normalization": True}
OBJECTIVES = [
    *(
        {"loss": name} | how
        for name in ("GRPO", "CE-GRPO", "GSPO", "MINIRL", "CISPO")
        for how in ({}, ROW_MEANS, ROW_SUMS)
    ),
    {"kl_coef": 0.5, "proximal": "recompute", "out_of_date_decay": 0.5},
    {"loss": "CrossEntropy"},
    {"loss": "XPO", "alpha": 0.01},
    {"loss": "DPO", "loss_type": "ipo"},
]


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def model(tiny_model):
    return load(tiny_model)


@pytest.fixture(scope="module")
def policy(tiny_model, other_model):
    return make_policy(tiny_model, reference=other_model)


def logprobs_of(model, record):
    [row], sampling = record.trajectory.rows, record.trajectory.sampling
    return reference_chosen(model, row.tokens, row.spans[0].start, sampling)


def naive_grpo(model, groups, reduce=lambda rows: torch.cat(rows).mean(), reference=None):
    """The textbook formula, one sequence at a time."""
    rows = []
    for each in groups:
        rewards = torch.tensor([record.reward for record in each.records])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for record, a in zip(each.records, advantages, strict=True):
            logprobs = logprobs_of(model, record)
            ratio = (logprobs - torch.tensor(record.trajectory.rows[0].spans[0].logprobs)).exp()
            in_window = ~(((a > 0) & (ratio > 2.2)) | ((a < 0) & (ratio < 0.2)))
            gain = torch.minimum(ratio * a, ratio.clamp(0.8, 1.3) * a)
            rows.append(-gain * in_window * (4 / ratio.detach()).clamp(max=1))
            if reference is not None:
                gap = logprobs_of(reference, record).detach() - logprobs
                rows[-1] = rows[-1] + 0.5 * (gap.exp() - gap - 1)
    model.zero_grad()
    (loss := reduce(rows)).backward()
    return loss.item(), flat_gradient(model.parameters())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("either_kernels")
def test_shared_prefix_gradients_equal_naive_ones_for_every_architecture(family, tmp_path):
    """Among them are sliding windows, ALiBi and recurrent state, which packing would corrupt."""
    model = load(folder := make_model(tmp_path, family))
    groups = make_groups(model, [[1, 3, 20, 60], [5, 5, 40], [2, 9, 1, 30]])

    outcome, ours = gradient(make_policy(folder), groups, loss_seq_chunk_size=50)

    loss, expected = naive_grpo(model, groups)
    assert_same(ours, expected)
    assert outcome.loss == pytest.approx(loss, abs=1e-5)
    assert outcome.trained_tokens == 176


@pytest.mark.parametrize(
    ("objective", "reduce"),
    [
        ({}, lambda rows: torch.cat(rows).mean()),
        (ROW_MEANS, lambda rows: sum(row.mean() for row in rows) / len(rows)),
        (ROW_SUMS, lambda rows: sum(row.sum() for row in rows) / len(rows)),
    ],
)
@pytest.mark.usefixtures("either_kernels")
def test_each_reduction_with_a_kl_term(policy, model, other_model, objective, reduce):
    groups = make_groups(model, [[1, 3, 20, 100], [4, 7]], noise=1.0)
    outcome, ours = gradient(policy, groups, objective | {"kl_coef": 0.5}, micro_batch_tokens=40)
    loss, expected = naive_grpo(model, groups, reduce, load(other_model))
    assert_same(ours, expected)
    assert outcome.loss == pytest.approx(loss, rel=1e-4)
    assert (
        min(
            outcome.metrics[key]
            for key in ("clip_ratio", "out_of_date_ratio", "capped_ratio", "kl")
        )
        > 0
    )


@pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda o: "-".join(map(str, o.values())))
@settings(max_examples=4)
@given(seed=st.integers(0, 999), budget=st.integers(1, 130), chunk=st.integers(5, 60))
def test_the_gradient_does_not_depend_on_the_layout(policy, model, objective, seed, budget, chunk):
    pairs = objective.get("loss") in ("XPO", "DPO")
    lengths = [[1, 100], [3, 20], [2, 2]] if pairs else [[1, 3, 20, 100], [2, 2, 6], [5, 1, 1, 9]]
    groups = make_groups(model, lengths, seed=seed, pairs=pairs)
    whole, expected = gradient(policy, groups, objective, micro_batch_tokens=10_000)

    random.Random(seed).shuffle(groups)
    split, ours = gradient(
        policy, groups, objective, micro_batch_tokens=budget, loss_seq_chunk_size=chunk
    )

    assert_same(ours, expected)
    assert split.loss == pytest.approx(whole.loss, rel=1e-4, abs=1e-5)
    assert split.metrics == pytest.approx(whole.metrics, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"temperature": 0.6},
        {"temperature": 1.3, "top_p": 0.8},
        {"top_k": 20, "min_p": 0.05},
        {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.3, "top_k": 4},
    ],
    ids=str,
)
def test_the_ratio_is_one_on_equal_weights_under_any_sampling_settings(policy, model, changes):
    sampling, members = Sampling(12, **changes), []
    torch.manual_seed(0)
    for _ in range(4):
        tokens, logprobs = [10, 11, 12], []
        for _ in range(12):
            with torch.no_grad():
                row = reference_logprobs(model, [*tokens, 0], 3, sampling)[-1]
            tokens.append(int(torch.multinomial(row.exp(), 1)))
            logprobs.append(float(row[tokens[-1]]))
        members.append(trajectory(tokens[:3], tokens[3:], logprobs=logprobs, sampling=sampling))
    groups = [group([1.0, 0.0, 0.3, 0.9], members)]

    outcome, ours = gradient(policy, groups, ages={0: 0})

    assert outcome.metrics["on_policy_gap"] < 1e-5
    assert_same(ours, naive_grpo(model, groups)[1])


@pytest.mark.parametrize(
    "changes", [{}, {"temperature": 0.6, "min_p": 1e-9}, {"presence_penalty": 0.7}], ids=str
)
def test_a_frozen_head_makes_its_logits_once_for_the_same_gradient(tiny_model, tmp_path, changes):
    adapter = make_adapter(tmp_path, tiny_model, seed=1, rank=16)
    model, policy = load(tiny_model, adapter), make_policy(tiny_model, lora=True)
    theirs = [each.requires_grad_() for name, each in model.named_parameters() if "lora_" in name]
    for own, value in zip(policy.parameters.values(), theirs, strict=True):
        own.data.copy_(value)
    groups = make_groups(model, [[1, 3, 20, 30], [5, 5, 9]], sampling=Sampling(99, **changes))
    sizes, head = [], policy.lm.model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        outcome, ours = gradient(policy, groups, loss_seq_chunk_size=16)

    naive_grpo(model, groups)
    assert_same(ours, flat_gradient(theirs))
    assert max(sizes) == 16
    assert sum(sizes) <= outcome.trained_tokens


@pytest.mark.parametrize("lora", [False, True])
def test_a_grammar_narrows_each_choice_and_what_it_forced_teaches_nothing(
    tiny_model, tmp_path, lora
):
    adapter = make_adapter(tmp_path, tiny_model, seed=1, rank=16) if lora else None
    model, policy = load(tiny_model, adapter), make_policy(tiny_model, lora=lora)
    theirs = [
        p.requires_grad_() for name, p in model.named_parameters() if ("lora_" in name) == lora
    ]
    for own, value in zip(policy.parameters.values(), theirs, strict=True):
        own.data.copy_(value)
    allowed = np.random.default_rng(0).random((2, 256)) < 0.2
    allowed[:, 20:24] = True
    bits, members, means = np.packbits(allowed, axis=1, bitorder="little"), [], []
    for reply, lines in [([20, 21, 22, 23], [0, FORCED, 1, FORCED]), ([20, 21, 23], [1, 0, 0])]:
        tokens = np.array([5, 6, *reply], np.int32)
        logits = model(torch.tensor(tokens[None])).logits[0, 1:-1]
        chosen = {
            place: logits[place, token] - logits[place, np.flatnonzero(allowed[line])].logsumexp(0)
            for place, (token, line) in enumerate(zip(reply, lines, strict=True))
            if line != FORCED
        }
        stored = np.array([chosen[n].item() if n in chosen else 0 for n in range(len(reply))], "f")
        span = Span(2, 0, stored, allowed=TokenMasks(bits, np.array(lines)))
        members.append(trajectory(rows=(Row(tokens, (span,)),)))
        means.append(torch.stack(list(chosen.values())).mean())

    outcome, ours = gradient(policy, [group([1, 0], members)], ROW_MEANS, ages={0: 0})

    (0.5 / (0.5**0.5 + 1e-4) * (means[1] - means[0]) / 2).backward()
    assert_same(ours, flat_gradient(theirs))
    assert (outcome.trained_tokens, outcome.metrics["on_policy_gap"] < 1e-5) == (5, True)


def test_a_reply_that_a_grammar_forced_whole_is_left_out():
    masks = TokenMasks(np.zeros((0, 32), np.uint8), np.array([FORCED] * 2))
    forced = Row(np.array([5, 6, 7]), (Span(1, 0, np.zeros(2, np.float32), allowed=masks),))
    members = [trajectory(rows=(forced,)), trajectory()]
    judged = assign_advantages(group([1, 0], members), ObjectiveSettings(), 0, None)
    assert [record.left_out for record in judged.records] == ["turn_forced", None]


def test_a_token_that_newer_weights_would_cut_keeps_a_finite_gradient(policy):
    members = [trajectory(reply=[20 + i, 30], sampling=Sampling(9, top_k=1)) for i in range(2)]
    outcome, ours = gradient(policy, [group([1, 0], members)])
    assert math.isfinite(outcome.loss)
    assert 0 < ours.norm() < math.inf


def test_a_masked_row_changes_nothing_and_is_not_run(policy, model):
    groups = make_groups(model, [[3, 20], [4, 7]])
    masked = Row(np.full(502, 9, np.int32), (Span(2, 0, np.zeros(500, np.float32), "dropped"),))
    extra = group([1, 0], [trajectory(rows=(masked,))] * 2, number=9)
    _, expected = gradient(policy, groups, ROW_MEANS)
    seen = []
    embedding = policy.lm.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel())):
        _, ours = gradient(policy, [*groups, extra], ROW_MEANS)
        nothing, _ = gradient(policy, [extra])

    assert_same(ours, expected, 0)
    prefixes = {
        tuple(row.tokens[:size])
        for each in groups
        for record in each.records
        for row in record.trajectory.rows
        for size in range(1, len(row.tokens))
    }
    assert seen == [len(prefixes)]
    assert (nothing.skip_reason, nothing.loss, nothing.trained_tokens) == (
        "nothing_to_train",
        None,
        0,
    )


def test_logits_exist_only_for_trained_positions_and_a_chunk_at_a_time(policy):
    members = [trajectory([9] * 200, [20 + i] * 11) for i in range(2)]
    sizes, head = [], policy.lm.model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        gradient(policy, [group([1, 0], members)], loss_seq_chunk_size=8)
    assert sizes[:3] == [8, 8, 5]
    assert max(sizes) == 8


def test_cross_entropy_equals_transformers_own_loss(policy, model):
    groups = make_groups(model, [[3, 20], [7]], sampling=Sampling(99, temperature=0.5))
    outcome, ours = gradient(policy, groups, {"loss": "CrossEntropy"})
    model.zero_grad()
    for row in (
        row for each in groups for record in each.records for row in record.trajectory.rows
    ):
        ids = torch.tensor(row.tokens, dtype=torch.long)[None]
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < row.spans[0].start, -100)
        model(input_ids=ids, labels=labels, num_items_in_batch=30).loss.backward()
    assert_same(ours, flat_gradient(model.parameters()))
    assert outcome.trained_tokens == 30


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo"])
def test_xpo_equals_its_formula_with_coefficients_by_epoch(policy, model, other_model, loss_type):
    from dataclasses import replace

    groups = make_groups(model, [[3, 9], [6, 2], [4, 4]], pairs=True)
    groups = [replace(each, epoch=epoch) for epoch, each in enumerate(groups)]
    objective = {"loss": "XPO", "loss_type": loss_type, "alpha": [0.1, 0.01], "beta": [0.2, 0.3]}
    outcome, ours = gradient(policy, groups, objective)

    reference, total, accuracy = load(other_model), 0, 0
    for each, alpha, beta in zip(groups, [0.1, 0.01, 0.01], [0.2, 0.3, 0.3], strict=True):
        own, other = each.records
        h = [
            logprobs_of(model, r).sum() - logprobs_of(reference, r).sum().detach()
            for r in each.records
        ]
        delta = h[0] - h[1] if own.reward >= other.reward else h[1] - h[0]
        dpo = (
            (delta - 1 / (2 * beta)) ** 2 if loss_type == "ipo" else -(beta * delta).sigmoid().log()
        )
        total = total + (dpo + alpha * logprobs_of(model, other).sum()) / 3
        accuracy = accuracy + (delta > 0) / 3
    model.zero_grad()
    total.backward()
    assert_same(ours, flat_gradient(model.parameters()))
    assert outcome.loss == pytest.approx(total.item(), rel=1e-4)
    assert outcome.metrics["rewards/accuracies"] == pytest.approx(float(accuracy))
    assert outcome.metrics["alpha"] == pytest.approx(0.04)


@pytest.mark.parametrize(("loss_type", "expected"), [("sigmoid", 0.693047), ("ipo", 24.9999)])
def test_xpos_worked_example(loss_type, expected):

    chosen = ObjectiveSettings(loss="XPO", loss_type=loss_type)
    pair = assign_advantages(
        group([1, 0], [trajectory(), trajectory(origin="reference")]), chosen, 0, None
    )
    examples = examples_of(pair, chosen, {0: 0})
    logprobs = torch.tensor([-1.0, -2.0, -4.0, -6.0], dtype=torch.float64)
    tokens = LossInputs(
        *[logprobs] * 5, torch.tensor([0, 0, 1, 1]), {REFERENCE: logprobs}, examples
    )

    share = chosen.algorithm.compute_loss(tokens, Update(4, 2, 0, 1))

    assert share.value.item() == pytest.approx(expected, abs=1e-6)
    logged = {name: value.item() for name, value in share.metrics.items()}
    assert (logged["logps/chosen"], logged["logps/rejected"], logged["objective/entropy"]) == (
        -3,
        -10,
        6.5,
    )
    assert (logged["objective/kl"], logged["objective/scores_margin"]) == (0, 1)
