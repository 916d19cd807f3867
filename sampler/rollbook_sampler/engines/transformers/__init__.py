"""The Transformers engine: any causal LM, on CPU or CUDA, with continuous batching."""

from rollbook_sampler.engines.transformers.engine import TransformersEngine

__all__ = ["TransformersEngine"]
