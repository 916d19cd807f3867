"""The Transformers engine with visual tokens pruned part-way through prefill."""

from rollbook_glimpse.sampling.engine import GlimpseEngine

__all__ = ["GlimpseEngine"]
