"""What is special about scoring multi-turn rollouts."""

import json
from dataclasses import replace
from typing import Any

from rollbook_core.records import Message, Score, Task, Trajectory, Verdict
from rollbook_rewarder.reward import Outcome, Request, Reward

ENDING = "ending"  # stands for the functions in `scores` where the ending decides the reward
_SCORE_ZERO = ("repetition_error", "length_limit_error", "turns_limit_error")


def verdicts_by_ending(request: Request) -> dict[int, Verdict]:
    """Return the verdicts, by place, of the episodes that no reward function is asked about."""
    found = {}
    for place, trajectory in enumerate(request.episodes or ()):
        assert trajectory.episode is not None
        if trajectory.ending == "failed_error":
            found[place] = Verdict(None, (Score(ENDING, "1", None, trajectory.episode.error),))
        # What an environment has already paid is not taken back when the turns run out.
        elif trajectory.ending in _SCORE_ZERO and trajectory.episode.reward is None:
            found[place] = Verdict(0.0, (Score(ENDING, "1", 0.0),))
    return found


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
