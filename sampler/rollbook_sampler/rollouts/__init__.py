"""The kinds of rollout: how an assigned task becomes a group of trajectories.

base.py has the interface, and registry.py chooses a run's kind. A single turn is one reply. An
agent plays an episode with tools or an environment. An external agent plays it in a program of
its own, over the REST API. A pair is one rollout of another kind from each of two models.
"""
