"""Scoring multi-turn rollouts: what an environment paid, and what an episode's ending decides.

An episode that failed gets no reward. One that hit a limit gets 0, unless its environment had paid
it something. Rewards may be negative, so it is also capped at the lowest reward of the episodes in
its group that answered. Otherwise the policy could gain by never answering.
"""

import math
from dataclasses import replace

from rollbook_core.types import (
    ANSWERED,
    AT_A_LIMIT,
    ENDING,
    ENDING_VERSION,
    Episode,
    Score,
    Task,
    Trajectory,
    Verdict,
)
from rollbook_rewarder.reward import Detailed, Outcome, Request, Reward


class EnvironmentReward(Reward[None]):
    """The sum of what the user's environment gave during the episode."""

    def read_reference(self, task: Task) -> None:
        return None

    async def score(self, request: Request, reference: None, indices: list[int]) -> list[Outcome]:
        return [_paid(episode) if episode else None for episode in map(request.episode, indices)]


def _paid(episode: Episode) -> Outcome:
    """What `get_reward` added belongs to the last turn."""
    by_turn = [turn.reward for turn in episode.turns]
    if episode.reward is None or all(each is None for each in by_turn):
        return episode.reward
    if rest := episode.reward - sum(each for each in by_turn if each is not None):
        by_turn[-1] = (by_turn[-1] or 0) + rest
    return Detailed(episode.reward, by_turn=by_turn)


def verdicts_by_ending(request: Request) -> dict[int, Verdict]:
    """Return the verdicts, by index, of the episodes that no reward is asked about."""
    verdicts = {}
    for index, trajectory in enumerate(request.episodes or ()):
        assert trajectory.episode is not None
        if trajectory.ending == "failed_error":
            failure = Score(ENDING, ENDING_VERSION, None, trajectory.episode.error)
            verdicts[index] = Verdict(None, (failure,))
        elif trajectory.ending in AT_A_LIMIT and trajectory.episode.reward is None:
            verdicts[index] = Verdict(0.0, (Score(ENDING, ENDING_VERSION, 0.0),))
    return verdicts


def capped_at_limits(request: Request, verdicts: dict[int, Verdict]) -> dict[int, Verdict]:
    """Lower each episode that hit a limit to the lowest reward of those that answered."""
    if not request.episodes:
        return verdicts
    endings = [trajectory.ending for trajectory in request.episodes]
    rewards = dict(enumerate(request.stored_rewards or ()))
    rewards |= {index: verdict.reward for index, verdict in verdicts.items()}
    cap = math.inf
    for index, reward in rewards.items():
        if reward is not None and endings[index] in ANSWERED:
            cap = min(cap, reward)
    capped = dict(verdicts)
    for index, verdict in verdicts.items():
        if endings[index] in AT_A_LIMIT and verdict.reward is not None and verdict.reward > cap:
            others = [score for score in verdict.scores if score.function != ENDING]
            capped[index] = Verdict(cap, (*others, Score(ENDING, ENDING_VERSION, cap)))
    return capped


def with_answer_schema(task: Task, trajectory: Trajectory) -> Task:
    """Make rewards read the answer where the agent loop found it."""
    episode = trajectory.episode
    if episode is None or not episode.answer_schema:
        return task
    return replace(task, columns=task.columns | {"answer_schema": episode.answer_schema})
