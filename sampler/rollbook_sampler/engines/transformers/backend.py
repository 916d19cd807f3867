"""The Transformers engine's config keys. The driver imports this, so it imports nothing heavy."""

from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from rollbook_core.config import Section
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_sampler.engines import Backend, Engine

if TYPE_CHECKING:
    from rollbook_sampler.settings import SamplerSettings


class TransformersOptions(Section):
    prefix_cache_gib: float | None = Field(
        None,
        ge=0,
        description="Transformers: memory for what earlier turns computed. "
        "Unset: 1 for episodes, else 0.",
    )
    cuda_graphs: bool = Field(
        True,
        description="Transformers on a GPU: replay decode steps as CUDA graphs. "
        "For vLLM, see `vllm_args.enforce_eager`.",
    )


class TransformersBackend(Backend):
    name, title, options = "transformers", "Transformers", TransformersOptions

    async def start(
        self,
        folder: Path,
        model: ModelSettings,
        sampler: "SamplerSettings",
        read: Read = no_blobs,
        *,
        alone: bool = True,
    ) -> Engine:
        from rollbook_sampler.engines.transformers.engine import TransformersEngine

        if (gib := sampler.prefix_cache_gib) is None:
            gib = 1 if sampler.is_multi_turn else 0
        # Recording a CUDA graph would disturb another engine's thread.
        graphs = sampler.cuda_graphs and alone
        return TransformersEngine(folder, model, int(gib * 2**30), read, cuda_graphs=graphs)
