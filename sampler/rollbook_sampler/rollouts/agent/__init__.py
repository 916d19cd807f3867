"""Multi-turn rollouts that the sampler plays itself, with tools or a user's environment.

rollouts.py runs a group's episodes side by side, and loop.py plays one of them. In each turn the
model replies, and then its calls are run (turn.py) or its environment takes a step
(environment.py, or the package `environments`). context.py keeps the episode's token ids exact from
turn to turn, and asks chat.py for what the template puts between replies. demonstrations.py builds
the same ids from a written conversation, for supervised training.
"""
