"""Advantages by turn, so that a good move in a lost episode is not punished with the rest.

Both kinds compare a turn's discounted return with those of other turns of its group. `returns`
takes the turns of the same number. GiGPO (Feng et al., arXiv 2505.10978) takes those that start
from the same state, and adds the result to the episode's advantage.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, model_validator

from rollbook_core.types import Episode
from rollbook_learner.objectives.advantages import AdvantageOptions, capped_at_limits, estimate

if TYPE_CHECKING:
    from rollbook_storage.queues.groups import Record


class TurnCreditOptions(AdvantageOptions):
    turn_credit: Literal["episode", "returns", "gigpo"] = Field(
        "episode", description="What a turn's advantage comes from."
    )
    gamma: float = Field(0.95, ge=0, le=1, description="Discounts each later turn's reward.")
    step_advantage_weight: float = Field(1.0, gt=0, description="Weight of GiGPO's turn term.")

    @model_validator(mode="after")
    def _turn_credit_fits(self) -> Self:
        if self.turn_credit != "gigpo":
            self.refuse_idle(["step_advantage_weight"], "turn_credit is gigpo")
        if self.turn_credit == "episode":
            self.refuse_idle(["gamma"], "turn_credit is returns or gigpo")
        elif clashing := self.changed(["sign_clamp", "multi_objective_aggregation"]):
            raise ValueError(f"{clashing[0]} is for whole episodes. Remove it, or turn_credit.")
        return self


def credit_turns(records: list[Record], options: TurnCreditOptions) -> list[Record]:
    """Add `turn_advantages` to a group's records, which have the advantages of their episodes."""
    if options.turn_credit == "episode" or any(record.left_out for record in records):
        return records
    is_gigpo = options.turn_credit == "gigpo"
    totals = capped_at_limits(records, [record.reward or 0.0 for record in records])
    comparable: dict[Hashable, list[tuple[int, int, float]]] = defaultdict(list)
    advantages = []
    for place, (record, total) in enumerate(zip(records, totals, strict=True)):
        episode = record.trajectory.episode
        assert episode is not None
        returns = discounted(turn_rewards(record, total), options.gamma)
        for turn, key in enumerate(states(episode) if is_gigpo else range(len(returns))):
            comparable[key].append((place, turn, returns[turn]))
        advantages.append([(record.advantage or 0.0) * is_gigpo] * len(returns))
    for turns in comparable.values():
        if len(turns) > 1:
            found = estimate([value for _, _, value in turns], options)
            for (place, turn, _), advantage in zip(turns, found, strict=True):
                advantages[place][turn] += options.step_advantage_weight * advantage
    return [replace(r, turn_advantages=a) for r, a in zip(records, advantages, strict=True)]


def turn_rewards(record: Record, total: float) -> list[float]:
    """They add up to `total`: whatever was not given by turn belongs to the last."""
    assert record.trajectory.episode is not None
    rewards = [0.0] * len(record.trajectory.episode.turns)
    for term in record.terms:
        for turn, value in enumerate(term.by_turn or ()):
            rewards[turn] += term.weight * (value or 0.0)
    # Rounding alone must not tell two equal turns apart.
    if abs(rest := total - sum(rewards)) > 1e-12 * sum(map(abs, rewards)):
        rewards[-1] += rest
    return rewards


def discounted(rewards: list[float], gamma: float) -> list[float]:
    returns = [0.0]
    for reward in reversed(rewards):
        returns.append(reward + gamma * returns[-1])
    return returns[:0:-1]


def states(episode: Episode) -> list[Hashable]:
    """A turn's state is what the model was last shown: an observation, or its calls' results."""
    found: list[Hashable] = [(episode.opening, ())]
    for turn in episode.turns[:-1]:
        results = tuple((call.name, call.result) for call in turn.calls)
        found.append((turn.observation, results) if turn.observation or results else found[-1])
    return found
