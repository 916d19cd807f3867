"""The async interface of the Transformers engine.

All model work happens on one thread, a step of the batch at a time. So the event loop stays free,
and an update or a score runs between two steps without any lock.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch

from rollbook_core.cpu_sharing import busy
from rollbook_core.errors import RunError
from rollbook_core.models.vision.images import Read, no_blobs
from rollbook_core.teaching import TokenScores
from rollbook_core.types import Floats, Ids, MediaItem, Row, Sampling, Weights
from rollbook_sampler.engines import Generation
from rollbook_sampler.engines.transformers.batch import Batch
from rollbook_sampler.engines.transformers.graphs import CudaRecorder
from rollbook_sampler.engines.transformers.policy import Policy
from rollbook_sampler.engines.transformers.requests import Request
from rollbook_sampler.engines.transformers.scoring import score_rows

if TYPE_CHECKING:
    from rollbook_core.models.grammar import Grammar
    from rollbook_core.models.settings import ModelSettings

P = ParamSpec("P")
T = TypeVar("T")


class TransformersEngine:
    policy_class, batch_class = Policy, Batch
    takes_patches = True

    def __init__(
        self,
        folder: Path,
        model: "ModelSettings",
        cache_bytes: int = 0,
        read: Read = no_blobs,
        *,
        cuda_graphs: bool = False,
    ) -> None:
        with busy():
            self._policy = self.policy_class(folder, model, read)
        records = cuda_graphs and self._policy.lm.device.type == "cuda"
        self._new_batch = partial(
            self.batch_class, self._policy, cache_bytes, CudaRecorder if records else None
        )
        self._batch = self._new_batch()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._arrivals: list[Request] = []
        self._waiting: dict[Request, asyncio.Future[None]] = {}
        self._stepping: asyncio.Task[None] | None = None

    @property
    def sampled_tokens(self) -> int:
        return self._batch.sampled_tokens

    async def generate(
        self,
        prompt: Ids,
        seeds: Sequence[int],
        sampling: Sampling,
        pictures: Sequence[MediaItem] = (),
    ) -> list[Generation]:
        return await self.complete(Request(prompt, seeds, sampling, pictures))

    async def reply(
        self,
        prompt: Ids,
        seed: int,
        sampling: Sampling,
        pictures: Sequence[MediaItem] = (),
        grammar: "Grammar | None" = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Generation:
        return (
            await self.complete(Request(prompt, [seed], sampling, pictures, grammar, on_token))
        )[0]

    async def complete(self, request: Request) -> list[Generation]:
        self._arrivals.append(request)
        self._waiting[request] = asyncio.get_running_loop().create_future()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        try:
            await self._waiting[request]
        finally:
            request.cancelled = True
            del self._waiting[request]
        return request.generations()

    async def update(self, version: int, weights: Weights | None) -> None:
        await self._on_thread(self._batch.update, version, weights)

    async def differing(self, weights: Weights | None) -> list[str]:
        return await self._on_thread(self._policy.differing, weights)

    async def score(self, tokens: Ids, pictures: Sequence[MediaItem] = ()) -> Floats:
        return await self._on_thread(self._policy.score, tokens, pictures)

    async def score_rows(
        self, rows: Sequence[Row], pictures: Sequence[MediaItem], top_k: int
    ) -> list[TokenScores]:
        return await self._on_thread(score_rows, self._policy.lm, rows, pictures, top_k)

    async def sleep(self) -> None:
        if self._stepping is not None:
            await self._stepping  # which may still be dropping cancelled requests
        self._start_afresh()  # recorded graphs would point to where the weights were
        await self._on_thread(self._policy.offload)

    async def wake(self) -> None:
        await self._on_thread(self._policy.restore)

    async def close(self) -> None:
        if self._stepping is not None:
            self._stepping.cancel()
        self._thread.shutdown()
        self._fail(RunError("The Transformers engine was closed."))

    async def _step_until_idle(self) -> None:
        while self._arrivals or self._batch.requests:
            arrivals, self._arrivals = self._arrivals, []
            try:
                finished = await self._on_thread(self._batch.step, arrivals)
            except Exception as error:  # noqa: BLE001 - it is raised in every waiting caller
                self._fail(error)
                return
            for request in finished:
                if (future := self._waiting.get(request)) and not future.done():
                    future.set_result(None)

    def _start_afresh(self) -> None:
        sampled = self._batch.sampled_tokens
        self._arrivals, self._batch = [], self._new_batch()
        self._batch.sampled_tokens = sampled

    def _fail(self, error: Exception) -> None:
        self._start_afresh()
        for future in self._waiting.values():
            if not future.done():
                future.set_exception(error)

    async def _on_thread(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        def call() -> T:
            with torch.inference_mode(), busy():
                return function(*args, **kwargs)

        return await asyncio.get_running_loop().run_in_executor(self._thread, call)
