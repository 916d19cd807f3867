"""Spreading the learner over several processes, without changing its result."""
