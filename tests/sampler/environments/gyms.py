"""Text environments in Gymnasium's style."""

import os
import random
import re
import subprocess
from pathlib import Path

import gymnasium


class Dice(gymnasium.Env):
    """It draws from the global state at every step, as many published ones do."""

    action_space = observation_space = gymnasium.spaces.Text(100)

    def __init__(self, sides=6):
        self.sides = sides

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return f"{self.np_random.integers(self.sides)} {options}", {}

    def step(self, action):
        if action.startswith("/"):  # it starts a program, names it in this file, and dies
            Path(action).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
            os._exit(1)
        if action == "hang":
            re.match(r"(a+)+$", "a" * 100 + "!")
        if action == "die":
            os._exit(1)
        if action == "raise":
            raise KeyError("dice")
        if action == "four":
            return "", 0, False, {}
        return (
            str(random.randrange(self.sides)),
            1 / len(action or "."),
            action == "stop",
            False,
            {},
        )


gymnasium.register("Dice-v0", Dice, max_episode_steps=3)
