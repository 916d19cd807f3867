"""Environments: what the agent loop asks of one, and those that a config can name.

`base` is the interface, and `names` reads `sampler.environment`. `openenv` plays on an OpenEnv
server, through `openenv_session`. `hosted` plays a TextArena game or a Gymnasium environment, each
episode in a process of its own: `host` is the other side, and `games` is what runs there. A user's
own class is in `rollouts/agent/environment.py`.
"""
