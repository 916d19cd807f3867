"""The Transformers engine with visual tokens pruned part-way through prefill."""

from rollbook_sampler.engines.glimpse.engine import GlimpseEngine

__all__ = ["GlimpseEngine"]
