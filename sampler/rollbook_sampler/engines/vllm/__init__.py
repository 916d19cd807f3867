"""The vLLM engine. vLLM is imported only once `launch` has set the variables it reads."""

from rollbook_sampler.engines.vllm.engine import VllmEngine

__all__ = ["VllmEngine"]
