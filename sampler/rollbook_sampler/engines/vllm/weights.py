"""Changing the policy version in vLLM while requests run.

A whole model is copied over the old weights during a pause, or patched in place. A LoRA adapter is
added beside the old one, which is removed once no request uses it. An adapter that vLLM cannot
serve is first merged into the base model, and then loaded as a whole model.
"""

import asyncio
import itertools
import logging
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Protocol

import torch

from rollbook_core.errors import ModelError, first_line
from rollbook_core.models.lora import save_merged
from rollbook_core.models.settings import ModelSettings
from rollbook_core.types import Weights
from rollbook_core.weights.checksums import Checksums
from rollbook_core.weights.model_files import expected_checksums
from rollbook_core.weights.patches import Changes
from rollbook_core.weights.shards import has_shards
from rollbook_sampler.engines import UnusablePatchError
from rollbook_sampler.engines.vllm.adapters import ServedAdapters, lora_request
from rollbook_sampler.engines.vllm.held_weights import Matching, added_up
from rollbook_sampler.engines.vllm.launch import shut_down

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.async_llm import AsyncLLM

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Target:
    """What a request is sent to. With no version of its own, vLLM reports each token's."""

    version: int | None = None
    adapter: "LoRARequest | None" = None
    requests: int = 0


class WeightLoader(Protocol):
    current: Target
    takes_patches: bool

    async def start(self) -> None:
        """Called while vLLM holds the model as named, which becomes version 0."""

    async def load(self, version: int, weights: Weights | None) -> None: ...

    async def differing(self, weights: Weights | None) -> list[str]: ...


class FullLoader:
    """Overwrites the weights between two steps. Running requests then rebuild their caches."""

    takes_patches = False

    def __init__(self, llm: "AsyncLLM", base: Path, model: ModelSettings) -> None:
        self._llm, self._base, self._model = llm, base, model
        self._dtype: torch.dtype = llm.model_config.dtype
        self._holds_base = True
        self._proved_patch: Weights | None = None
        self.current = Target()

    async def start(self) -> None:
        await self._llm.update_weight_version("0")
        await self._call(
            "open_base_files", str(self._base), self._model.model_dump(), self._model.text_part
        )
        base = await self._expected(Weights("full", self._base))
        self._matching = Matching(base, await self._held(self._dtype))
        if unproved := self._matching.unproved:
            _log.warning(
                "vLLM has no plain copy of %d of the model's tensors, such as %s. Their loads are "
                "checked by log-probs alone, and not by checksum.",
                len(unproved),
                unproved[0],
            )
        reason = next(filter(None, await self._call("why_no_patches")), None)
        self.takes_patches = not (reason or self._model.use_peft)
        if reason and self._dtype == torch.bfloat16 and not self._model.use_peft:
            _log.warning("Loading each version whole: %s", reason)

    async def load(self, version: int, weights: Weights | None) -> None:
        if weights and weights.kind == "lora":
            raise ModelError(f"Version {version} is an adapter, but model.use_peft is false.")
        await self._llm.pause_generation(mode="keep", clear_cache=True)
        if weights and weights.kind == "patch":
            await self._patch(weights)
        elif weights or not self._holds_base:
            await self._overwrite(weights.folder if weights else self._base)
        self._holds_base = weights is None
        await self._llm.update_weight_version(str(version))
        await self._llm.resume_generation()

    async def differing(self, weights: Weights | None) -> list[str]:
        if weights and weights is self._proved_patch:
            return []
        return await self._compare(await self._expected(weights or Weights("full", self._base)))

    async def _overwrite(self, folder: Path) -> None:
        path = str(folder.resolve())
        async with self._loading(path):
            if has_shards(folder):
                await self._call("load_shards", path)
            else:
                await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": path})

    async def _patch(self, patch: Weights) -> None:
        # Only a checksum would show a patch that a loader has applied wrongly.
        if unproved := Changes(patch.folder).names.intersection(self._matching.unproved):
            raise UnusablePatchError(f"no checksum can prove a patch to {min(unproved)}.")
        path, self._holds_base = str(patch.folder.resolve()), False
        async with self._loading(path):
            refusals = await self._call("apply_patch", path)
        if refusal := next(filter(None, refusals), None):
            raise UnusablePatchError(refusal)
        # Checked within the pause, as the run may go on with the whole version instead.
        if wrong := await self._compare(await self._expected(patch)):
            raise UnusablePatchError(f"vLLM's loader applied a patch wrongly to {wrong[0]}.")
        self._proved_patch = patch

    @asynccontextmanager
    async def _loading(self, path: str) -> AsyncIterator[None]:
        try:
            yield
        except Exception as error:  # vLLM raises a worker's failure as a bare Exception
            await shut_down(self._llm)  # half-loaded weights are no version at all
            raise ModelError(f"vLLM could not load {path}: {first_line(error)}") from error

    async def _expected(self, weights: Weights) -> Checksums:
        return await asyncio.to_thread(expected_checksums, weights, self._model, self._dtype)

    async def _compare(self, expected: Checksums) -> list[str]:
        return self._matching.differing(expected, await self._held(expected.dtype))

    async def _held(self, dtype: torch.dtype) -> dict[str, int]:
        return added_up(await self._call("held_model", str(dtype).removeprefix("torch.")))

    async def _call(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of `worker.Extension` in every worker."""
        results: list[Any] = await self._llm.collective_rpc(method, args=arguments)
        return results


class MergedLoraLoader(FullLoader):
    """For adapters that vLLM cannot serve: each is merged on the CPU, and loaded whole."""

    def __init__(self, llm: "AsyncLLM", base: Path, model: ModelSettings, scratch: Path) -> None:
        super().__init__(llm, base, model)
        self._scratch = scratch

    async def load(self, version: int, weights: Weights | None) -> None:
        with TemporaryDirectory(dir=self._scratch) as folder:
            if weights:
                await asyncio.to_thread(
                    save_merged, self._base, self._model, weights.folder, Path(folder), self._dtype
                )
                weights = Weights("full", Path(folder))
                self._merged = await self._expected(weights)
            await super().load(version, weights)

    async def differing(self, weights: Weights | None) -> list[str]:
        return await (self._compare(self._merged) if weights else super().differing(None))


class LoraLoader:
    """Gives each adapter a new id and name, which are what vLLM's caches go by."""

    takes_patches = False

    def __init__(self, llm: "AsyncLLM", base: Path, model: ModelSettings, scratch: Path) -> None:
        self._llm, self._base, self._model, self._scratch = llm, base, model, scratch
        self._ids = itertools.count(1)
        self._retired: list[Target] = []
        self.current = Target(0)

    async def start(self) -> None:
        dtype = self._llm.model_config.dtype
        self._served = await asyncio.to_thread(ServedAdapters, self._base, self._model, dtype)

    async def load(self, version: int, weights: Weights | None) -> None:
        if weights and weights.kind != "lora":
            raise ModelError(f"Version {version} is a whole model, but model.use_peft is true.")
        adapter = await self._add(weights.folder) if weights else None
        if self.current.adapter is not None:
            self._retired.append(self.current)
        self.current = Target(version, adapter)
        await self._drop_unused()

    async def differing(self, weights: Weights | None) -> list[str]:
        if weights is None:
            return []
        expected = await asyncio.to_thread(self._served.checksums, weights.folder)
        number = self.current.adapter.lora_int_id if self.current.adapter else 0
        held = added_up(await self._llm.collective_rpc("held_adapter", args=(number,)))
        return sorted(n for n in expected.keys() | held if expected.get(n, 0) != held.get(n, 0))

    async def _add(self, folder: Path) -> "LoRARequest":
        number = next(self._ids)
        # vLLM reads an adapter again after evicting it, when the caller's folder may be gone.
        copy = self._scratch / str(number)
        adapter = lora_request(number, copy)
        try:
            await asyncio.to_thread(self._served.copy, folder, copy)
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
