"""A game as an environment. Each episode gets an instance of the class.

rollbook train examples/environments/guess.yaml
"""

import random
import re


class Guess:
    def reset(self, seed: int, highest: int) -> str:
        """Take any of the task's columns. A group's episodes get the same seed."""
        self._secret = random.Random(seed).randint(1, highest)
        return f"It is between 1 and {highest}. Reply with one number."

    def step(self, reply: str) -> tuple[str | None, float, bool]:
        """Return what the model is told, the reward, and whether the episode is over."""
        if not (numbers := re.findall(r"\d{1,9}", reply)):
            return "That is not a number.", -0.1, False
        if (guess := int(numbers[-1])) == self._secret:
            return None, 1.0, True
        return "Higher." if guess < self._secret else "Lower.", 0.0, False
