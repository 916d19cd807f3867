"""Spreading the learner over several processes, without changing its result.

A layout (settings.py) gives a size to each kind of parallelism, and mesh.py arranges the ranks to
match. tensor.py, pipeline.py, expert.py and context.py each split a Transformers model in one way,
using the differentiable collectives in collectives.py. The FSDP engine applies them, and
causal_lm.py runs the result. From a model's config alone, checks.py checks a layout and memory.py
estimates what it needs.
"""
