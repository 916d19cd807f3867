"""Checking a config and its inputs before any worker starts, and preparing the tasks for the store.

A mistake found here costs seconds, and its message names the key or the line. inputs.py runs the
checks that need neither a store nor a model: the task files (datasets.py), and an agent's tools
and environment (agent.py). Then the model is pinned (start_model.py), and the options, the
learner's layout and the prompts are tried on it (model_options.py, layout.py, prompts.py).
identity.py refuses a config that contradicts the stored run. media.py prepares images and clips,
and offline_data.py what a run trains on when sampling is off.
"""
