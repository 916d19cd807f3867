"""The sampler: inference engines, and the worker that turns tasks into trajectories."""
