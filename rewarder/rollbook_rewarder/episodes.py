"""What is special about scoring multi-turn rollouts."""

import json
import math
from dataclasses import replace
from typing import Any

from rollbook_core.types import (
    ANSWERED,
    AT_A_LIMIT,
    ENDING,
    ENDING_VERSION,
    Message,
    Score,
    Task,
    Trajectory,
    Verdict,
)
from rollbook_rewarder.reward import Outcome, Request, Reward


def verdicts_by_ending(request: Request) -> dict[int, Verdict]:
    """Return the verdicts, by place, of the episodes that no reward function is asked about."""
    found = {}
    for place, trajectory in enumerate(request.episodes or ()):
        assert trajectory.episode is not None
        if trajectory.ending == "failed_error":
            failure = Score(ENDING, ENDING_VERSION, None, trajectory.episode.error)
            found[place] = Verdict(None, (failure,))
        # What an environment has already paid counts when the turns run out.
        elif trajectory.ending in AT_A_LIMIT and trajectory.episode.reward is None:
            found[place] = Verdict(0.0, (Score(ENDING, ENDING_VERSION, 0.0),))
    return found


def capped_at_limits(request: Request, verdicts: dict[int, Verdict]) -> dict[int, Verdict]:
    """Lower each episode that hit a limit to the lowest reward of those that answered."""
    if not request.episodes:
        return verdicts
    endings = [trajectory.ending for trajectory in request.episodes]
    rewards = dict(enumerate(request.rewards or ())) | {p: v.reward for p, v in verdicts.items()}
    answered = (r for place, r in rewards.items() if r is not None and endings[place] in ANSWERED)
    cap, capped = min(answered, default=math.inf), dict(verdicts)
    for place, verdict in verdicts.items():
        if endings[place] in AT_A_LIMIT and verdict.reward is not None and verdict.reward > cap:
            others = (score for score in verdict.scores if score.function != ENDING)
            capped[place] = Verdict(cap, (*others, Score(ENDING, ENDING_VERSION, cap)))
    return capped


def with_answer_schema(task: Task, trajectory: Trajectory) -> Task:
    """Make rewards read the answer where the loop found it."""
    schema = trajectory.episode and trajectory.episode.answer_schema
    return replace(task, columns=task.columns | {"answer_schema": schema}) if schema else task


def describe(request: Request, place: int) -> dict[str, Any] | None:
    """Return the `episode` argument of a user's function."""
    if not request.episodes or (episode := request.episodes[place].episode) is None:
        return None
    messages: list[Message] = []
    for turn in episode.turns:
        messages.append({"role": "assistant", "content": turn.text})
        for call in turn.calls:
            details = {"arguments": json.loads(call.arguments), "failure": call.failure}
            messages.append({"role": "tool", "name": call.name, "content": call.result, **details})
        if turn.observation is not None:
            messages.append({"role": "user", "content": turn.observation})
    return {
        "messages": messages,
        "ending": request.episodes[place].ending,
        "final_answer": episode.final_answer,
        "reward": episode.reward,
    }


class EnvironmentReward(Reward):
    """The sum of what the user's environment gave during the episode."""

    async def score(self, request: Request, reference: Any, places: list[int]) -> list[Outcome]:
        episodes = (request.episodes[p].episode if request.episodes else None for p in places)
        return [episode.reward if episode else None for episode in episodes]
