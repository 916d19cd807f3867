"""What the checks of one process share: a device, a folder, tiny models and a running engine."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from transformers import AutoConfig

from rollbook.selftest.models import COMMON, EXPERTS, K, save_model
from rollbook.selftest.settings import model_keys, model_settings
from rollbook_core.models.causal_lm import pick_device
from rollbook_learner.parallel.rendezvous import Rendezvous

if TYPE_CHECKING:
    from rollbook_sampler.engines import Engine

T = TypeVar("T")
CONTEXT = 4096
VLLM_CACHE_BYTES = 256 << 20
# Heads that two ranks can split, in groups, and of a width that real models have.
_DENSE: dict[str, Any] = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_DENSE |= {"max_position_embeddings": CONTEXT, "tie_word_embeddings": True}
_MIXTURE = _DENSE | {"num_experts": EXPERTS, "num_experts_per_tok": K, "moe_intermediate_size": 64}


class Bench:
    def __init__(self, folder: Path, rank: int, stack: ExitStack) -> None:
        self._folder, self._rank, self.device = folder, rank, pick_device()
        self.check = ""  # the name of the one that is running
        self._loop = stack.enter_context(asyncio.Runner())
        self._engine: tuple[object, Engine] | None = None
        stack.callback(self.close_engine)

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    def join(self, ranks: int) -> None:
        """Become a rank of a process group."""
        from rollbook_learner.parallel.mesh import init_process_group

        for mixture in (False, True):  # now, as Transformers saves only on a group's first rank
            self.model(mixture=mixture)
        init_process_group(Rendezvous(self._folder / "ranks", self._rank), ranks)

    def folder(self, name: str) -> Path:
        """Return a folder of the running check's, which all its ranks share."""
        (folder := self._folder / self.check / name).mkdir(parents=True, exist_ok=True)
        return folder

    def model(self, *, mixture: bool = False, seed: int = 0) -> Path:
        """Its weights are saved in bfloat16, so that every precision loads the same numbers."""
        family, changes = ("qwen3_moe", _MIXTURE) if mixture else ("qwen3", _DENSE)
        if not (folder := self._folder / f"{family}-{seed}-{self._rank}").exists():
            config = AutoConfig.for_model(family, **COMMON | changes)
            save_model(folder, config, seed, torch.bfloat16)
        return folder

    def run(self, work: Coroutine[object, object, T]) -> T:
        return self._loop.run(work)

    def synchronize(self) -> None:
        if self.has_gpu:
            torch.cuda.synchronize()

    def timed(self, work: Callable[[], T]) -> tuple[T, float]:
        self.synchronize()
        began, result = time.perf_counter(), work()
        self.synchronize()
        return result, time.perf_counter() - began

    def engine(
        self, backend: str, dtype: str, folder: Path, *, lora: bool = False, graphs: bool = False
    ) -> "Engine":
        """Return an engine at version 0. vLLM is slow to start, so the last one is used again."""
        key = backend, dtype, folder, lora
        if self._engine and self._engine[0] == key and backend == "vllm":
            self.run(self._engine[1].update(0, None))
            return self._engine[1]
        self.close_engine()
        engine: Engine
        if backend == "vllm":
            engine = self._start_vllm(dtype, folder, lora)
        else:
            from rollbook_sampler.engines.transformers.engine import TransformersEngine

            settings = model_settings(folder, dtype, lora=lora)
            engine = TransformersEngine(folder, settings, 1 << 24, cuda_graphs=graphs)
        self._engine = key, engine
        return engine

    def close_engine(self) -> None:
        if self._engine:
            (_, engine), self._engine = self._engine, None
            self.run(engine.close())

    def _start_vllm(self, dtype: str, folder: Path, lora: bool) -> "Engine":
        from rollbook_core.models.settings import ModelSettings
        from rollbook_sampler.settings import SamplerSettings

        # With its cache's size given, vLLM does not mind what else is using the GPU.
        arguments: dict[str, Any] = {"kv_cache_memory_bytes": VLLM_CACHE_BYTES}
        if self.has_gpu:
            arguments["enable_sleep_mode"] = True
        sampler = SamplerSettings(
            engine="vllm", inf_mem_ratio=0.1, max_concurrent_rollouts=8, vllm_args=arguments
        )
        model = ModelSettings.model_validate(model_keys(folder, dtype, lora=lora))
        return self.run(sampler.backend.start(folder, model, sampler))
