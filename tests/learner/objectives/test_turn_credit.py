"""Advantages by turn, and of rewards that are normalised apart, against the papers' sums."""

from dataclasses import replace
from random import Random
from statistics import mean, stdev

import numpy as np
import pytest
import torch

from rollbook_core.types import Episode, Row, Span, ToolCall, Turn
from rollbook_learner.objectives.selection import assign_advantages
from rollbook_learner.objectives.settings import ObjectiveSettings
from rollbook_learner.objectives.turn_credit import states
from rollbook_storage.queues.groups import Term
from tests.support.learning import assert_same, flat_gradient, gradient, make_policy, plain_logprobs
from tests.support.models import load
from tests.support.records import group, trajectory

APART = {"multi_objective_aggregation": "normalize_then_sum"}


def played(games, bonus=0.0):
    """A game is its turns, each as (reward, next state). Turn n is two tokens from position 4 n."""

    def episode(place, game):
        turns = tuple(Turn("move", "completed", observation=state) for _, state in game)
        spans = [Span(4 * n + 4, 0, np.zeros(2, np.float32), turn=n + 1) for n in range(len(game))]
        row = Row(np.arange(spans[-1].stop) + 10 + place, tuple(spans))
        return trajectory(rows=(row,), ending="done", episode=Episode(turns, opening="A"))

    paid = [[reward for reward, _ in game] for game in games]
    found = group([2 * sum(each) + bonus for each in paid], [episode(*e) for e in enumerate(games)])
    terms = [[Term("game", 2, sum(each), each), Term("bonus", 1, bonus)] for each in paid]
    pairs = zip(found.records, terms, strict=True)
    return replace(found, records=[replace(record, terms=each) for record, each in pairs])


def advantages(scored, **objective):
    return assign_advantages(scored, ObjectiveSettings(**objective), 0, None).records


def normalised(value, among):
    return (value - mean(among)) / (stdev(among) + 1e-4) if len(among) > 1 else 0


def by_the_papers(games, bonus, credit, gamma, weight):
    rewards = [[2 * reward for reward, _ in game] for game in games]
    for each in rewards:
        each[-1] += bonus
    turns = [
        (i, t, ["A", *(s for _, s in game)][t] if credit == "gigpo" else t)
        for i, game in enumerate(games)
        for t in range(len(game))
    ]
    found, totals = [[] for _ in games], list(map(sum, rewards))

    def to_go(i, t):
        return sum(gamma ** (k - t) * rewards[i][k] for k in range(t, len(rewards[i])))

    for i, t, key in turns:
        step = normalised(to_go(i, t), [to_go(j, u) for j, u, other in turns if other == key])
        whole = normalised(totals[i], totals)
        found[i].append(whole + weight * step if credit == "gigpo" else step)
    return found


def random_games(seed):
    random = Random(seed)
    return [
        [
            (random.choice([0, 0, 1, -0.3]), random.choice("ABC"))
            for _ in range(random.randint(1, 5))
        ]
        for _ in range(random.randint(2, 6))
    ]


@pytest.mark.parametrize(
    ("credit", "gamma", "weight"), [("returns", 0.9, 1), ("returns", 0, 1), ("gigpo", 0.8, 0.5)]
)
def test_each_turns_advantage(credit, gamma, weight):
    options = {"turn_credit": credit, "gamma": gamma, "step_advantage_weight": weight}
    for seed in range(60):
        games, bonus = random_games(seed), seed % 2 * 0.7
        found = advantages(played(games, bonus), **options)
        expected = by_the_papers(games, bonus, credit, gamma, weight)
        for record, by_turn in zip(found, expected, strict=True):
            assert record.turn_advantages == pytest.approx(by_turn, abs=1e-9)


def test_equal_totals_still_teach_which_move_paid():
    scored = played([[(1, "B"), (0, "C")], [(0, "B"), (1, "C")]])
    assert {record.left_out for record in advantages(scored)} == {"zero_advantage"}
    found = advantages(scored, turn_credit="returns", gamma=0.5, advantage_estimator="mean")
    assert [(r.left_out, r.turn_advantages) for r in found] == [
        (None, [0.5, -1]),
        (None, [-0.5, 1]),
    ]


@pytest.mark.parametrize("tokens", [1, 10_000])
def test_each_token_is_trained_with_its_turns_advantage(tiny_model, tokens):
    model, games = load(tiny_model), random_games(5)
    scored, losses = played(games), []
    for record, by_turn in zip(
        scored.records, by_the_papers(games, 0, "gigpo", 0.95, 1), strict=True
    ):
        [row] = record.trajectory.rows
        own = plain_logprobs(model, row)[
            range(row.sampled_tokens), row.tokens[row.sampled_positions]
        ]
        for span, logprobs in zip(row.spans, own.detach().split(2), strict=True):
            span.logprobs[:] = logprobs
        losses.append(-torch.tensor(by_turn).repeat_interleave(2) * own)
    torch.cat(losses).mean().backward()
    objective = {"turn_credit": "gigpo", "drop_zero_advantage": False}
    _, ours = gradient(make_policy(tiny_model), [scored], objective, micro_batch_tokens=tokens)
    assert_same(ours, flat_gradient(model.parameters()), 1e-4)


def test_a_state_is_what_the_model_was_last_shown():
    def calling(result):
        return Turn("", "completed", (ToolCall("1", "look", "{}", result),))

    turns = calling("door"), calling("wall"), Turn("", "failed"), calling("door"), calling("end")
    found = states(Episode(turns))
    assert [found.index(state) for state in found] == [0, 1, 2, 2, 1]


def with_terms(**columns):
    """Each column is a function's weight, and then its scores."""
    terms = [
        [
            Term(name, weight, values[i])
            for name, (weight, *values) in columns.items()
            if values[i] is not None
        ]
        for i in range(4)
    ]
    found = group([sum(term.weight * term.value for term in each) for each in terms])
    pairs = zip(found.records, terms, strict=True)
    return replace(found, records=[replace(record, terms=each) for record, each in pairs])


def test_normalised_apart_a_large_reward_does_not_drown_a_small_one():
    right, length, style = [1, 0, 0, 1], [100, 300, 200, 200], [None, 0.2, 0.4, None]
    scored = with_terms(right=[2, *right], length=[1, *length], style=[0.5, *style])
    expected = [
        2 * normalised(r, right)
        + normalised(n, length)
        + 0.5 * (normalised(s, [0.2, 0.4]) if s else 0)
        for r, n, s in zip(right, length, style, strict=True)
    ]
    found = [record.advantage for record in advantages(scored, **APART)]
    assert found == pytest.approx(expected)
    assert found[0] > found[1]
    summed = advantages(scored)
    assert summed[0].advantage < summed[1].advantage


def test_rewards_that_are_all_flat_give_no_advantage():
    found = advantages(with_terms(a=[1, *[0.1] * 4], b=[3, *[7] * 4]), **APART)
    assert {record.left_out for record in found} == {"zero_advantage"}
