"""The learner: advantages, batching, objectives and the worker that trains and publishes."""
