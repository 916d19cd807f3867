"""Changing the policy version in vLLM while requests run.

A whole model is copied over the old weights during a pause. A LoRA adapter is added beside the old
one, which is removed once no request uses it. An adapter that vLLM cannot serve is first merged
into the base model, and then loaded as a whole model.
"""

import asyncio
import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Protocol

from rollbook_core.errors import ModelError, first_line
from rollbook_core.models.lora import save_merged
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Weights
from rollbook_sampler.engines.vllm.launch import shut_down

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.async_llm import AsyncLLM


@dataclass(eq=False)
class Target:
    """What a request is sent to. With no version of its own, vLLM reports each token's."""

    version: int | None = None
    adapter: "LoRARequest | None" = None
    requests: int = 0


class WeightLoader(Protocol):
    current: Target

    async def load(self, version: int, weights: Weights | None) -> None: ...


class FullLoader:
    """Overwrites the weights between two steps. Running requests then rebuild their caches."""

    def __init__(self, llm: "AsyncLLM", base: Path) -> None:
        self._llm, self._base = llm, base
        self._holds_base = True
        self.current = Target()

    async def load(self, version: int, weights: Weights | None) -> None:
        if weights and weights.kind != "full":
            raise ModelError(f"Version {version} is an adapter, but model.use_peft is false.")
        await self._llm.pause_generation(mode="keep", clear_cache=True)
        if weights or not self._holds_base:
            await self._reload(weights.folder if weights else self._base)
        self._holds_base = weights is None
        await self._llm.update_weight_version(str(version))
        await self._llm.resume_generation()

    async def _reload(self, folder: Path) -> None:
        path = str(folder.resolve())
        try:
            await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": path})
        except Exception as error:  # vLLM raises a worker's failure as a bare Exception
            await shut_down(self._llm)  # half-loaded weights are no version at all
            raise ModelError(f"vLLM could not load {folder}: {first_line(error)}") from error


class MergedLoraLoader(FullLoader):
    """For adapters that vLLM cannot serve: each is merged on the CPU, and loaded whole."""

    def __init__(self, llm: "AsyncLLM", base: Path, model: ModelSettings, scratch: Path) -> None:
        super().__init__(llm, base)
        self._model, self._scratch = model, scratch

    async def load(self, version: int, weights: Weights | None) -> None:
        with TemporaryDirectory(dir=self._scratch) as folder:
            if weights:
                merged, dtype = Path(folder), self._llm.model_config.dtype
                await asyncio.to_thread(
                    save_merged, self._base, self._model, weights.folder, merged, dtype
                )
                weights = Weights("full", merged)
            await super().load(version, weights)


class LoraLoader:
    """Gives each adapter a new id and name, which are what vLLM's caches go by."""

    def __init__(self, llm: "AsyncLLM", scratch: Path) -> None:
        self._llm, self._scratch = llm, scratch
        self._ids = itertools.count(1)
        self._retired: list[Target] = []
        self.current = Target(0)

    async def load(self, version: int, weights: Weights | None) -> None:
        if weights and weights.kind != "lora":
            raise ModelError(f"Version {version} is a whole model, but model.use_peft is true.")
        adapter = await self._add(weights.folder) if weights else None
        if self.current.adapter is not None:
            self._retired.append(self.current)
        self.current = Target(version, adapter)
        await self._drop_unused()

    async def _add(self, folder: Path) -> "LoRARequest":
        from vllm.lora.request import LoRARequest

        number = next(self._ids)
        # vLLM reads an adapter again after evicting it, when the caller's folder may be gone.
        copy = self._scratch / str(number)
        adapter = LoRARequest(f"adapter-{number}", number, str(copy))
        try:
            await asyncio.to_thread(shutil.copytree, folder, copy)
            await self._llm.add_lora(adapter)
        except Exception as error:  # vLLM raises a worker's failure as a bare Exception
            shutil.rmtree(copy, ignore_errors=True)
            raise ModelError(f"vLLM could not load {folder}: {first_line(error)}") from error
        return adapter

    async def _drop_unused(self) -> None:
        for target in [target for target in self._retired if not target.requests]:
            assert target.adapter is not None
            self._retired.remove(target)
            await self._llm.remove_lora(target.adapter.lora_int_id)
            shutil.rmtree(target.adapter.lora_path)
