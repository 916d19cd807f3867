"""The engine interface over vLLM's `AsyncLLM`, with one vLLM request for each rollout.

A running request keeps the adapter that it began with. So when a newer adapter is loaded, the
rollout's request is aborted, and another continues from its tokens so far. Whole models need none
of this: they change under the request, and vLLM reports which version drew each token.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Self

import numpy as np

from rollbook_core.errors import GrammarError, first_line
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.images import Read
from rollbook_core.teaching import TokenScores
from rollbook_core.types import Floats, Ids, MediaItem, Row, Sampling, Weights, derive_seed
from rollbook_sampler.engines import Generation
from rollbook_sampler.engines.vllm.arguments import PROBE_PRIORITY
from rollbook_sampler.engines.vllm.launch import launch, shut_down
from rollbook_sampler.engines.vllm.requests import (
    PromptBuilder,
    Reply,
    VllmPrompt,
    sampling_params,
    scoring_params,
)
from rollbook_sampler.engines.vllm.weights import (
    FullLoader,
    LoraLoader,
    MergedLoraLoader,
    Target,
    WeightLoader,
)
from rollbook_sampler.settings import SamplerSettings

if TYPE_CHECKING:
    from vllm.outputs import RequestOutput
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    from rollbook_core.models.grammar import Grammar


class VllmEngine:
    def __init__(
        self,
        llm: "AsyncLLM",
        loader: WeightLoader,
        prompts: PromptBuilder,
        scratch: TemporaryDirectory[str],
    ) -> None:
        self._llm, self._loader, self._prompts, self._scratch = llm, loader, prompts, scratch
        self._request_ids = itertools.count()
        self._version_lock = asyncio.Lock()  # held while the version changes, or must not
        self.sampled_tokens, self.takes_patches = 0, loader.takes_patches

    @classmethod
    async def start(
        cls, folder: Path, model: ModelSettings, sampler: SamplerSettings, read: Read
    ) -> Self:
        scratch = TemporaryDirectory(prefix="rollbook-adapters-")
        llm = await asyncio.to_thread(launch, folder, model, sampler, Path(scratch.name))
        loader: WeightLoader = FullLoader(llm, folder, model)
        if llm.vllm_config.lora_config:
            loader = LoraLoader(llm, folder, model, Path(scratch.name))
        elif model.use_peft:
            loader = MergedLoraLoader(llm, folder, model, Path(scratch.name))
        try:
            await loader.start()
        except BaseException:
            await shut_down(llm)
            raise
        return cls(llm, loader, PromptBuilder(folder, read), scratch)

    async def generate(
        self,
        prompt: Ids,
        seeds: Sequence[int],
        sampling: Sampling,
        pictures: Sequence[MediaItem] = (),
    ) -> list[Generation]:
        opening = await self._prompt(prompt, pictures)
        try:
            async with asyncio.TaskGroup() as group:
                rollouts = (self._roll_out(Reply(prompt, sampling), opening, s) for s in seeds)
                tasks = [group.create_task(rollout) for rollout in rollouts]
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            raise first from first.__cause__
        return [task.result() for task in tasks]

    async def reply(
        self,
        prompt: Ids,
        seed: int,
        sampling: Sampling,
        pictures: Sequence[MediaItem] = (),
        grammar: "Grammar | None" = None,
        on_token: Callable[[int], None] | None = None,
    ) -> Generation:
        from vllm.exceptions import VLLMValidationError

        opening = await self._prompt(prompt, pictures)
        try:
            return await self._roll_out(Reply(prompt, sampling, grammar, on_token), opening, seed)
        except VLLMValidationError as error:
            if grammar is None:
                raise
            raise GrammarError(f"vLLM refused it: {first_line(error)}") from None

    async def update(self, version: int, weights: Weights | None) -> None:
        # Shielded, because stopping half-way would leave vLLM paused.
        await asyncio.shield(self._update(version, weights))

    async def differing(self, weights: Weights | None) -> list[str]:
        async with self._version_lock:
            return await self._loader.differing(weights)

    async def score(self, tokens: Ids, pictures: Sequence[MediaItem] = ()) -> Floats:
        async with self._version_lock:
            return (await self._score(tokens, np.arange(1, len(tokens)), pictures, 0)).logprobs

    async def score_rows(
        self, rows: Sequence[Row], pictures: Sequence[MediaItem], top_k: int
    ) -> list[TokenScores]:
        scoring = (self._score(row.tokens, row.sampled_positions, pictures, top_k) for row in rows)
        return await asyncio.gather(*scoring)

    async def sleep(self) -> None:
        # At level 1 weights and adapters wait in host memory, for the next patch to apply to.
        await self._llm.sleep(level=1)

    async def wake(self) -> None:
        await self._llm.wake_up()

    async def close(self) -> None:
        await shut_down(self._llm)
        self._scratch.cleanup()

    async def _update(self, version: int, weights: Weights | None) -> None:
        async with self._version_lock:
            await self._loader.load(version, weights)

    async def _score(
        self, tokens: Ids, positions: Ids, pictures: Sequence[MediaItem], top_k: int
    ) -> TokenScores:
        prompt, params = await self._prompt(tokens, pictures), scoring_params(top_k)
        async with self._request(self._loader.current, prompt, params, PROBE_PRIORITY) as outputs:
            [*_, last] = [output async for output in outputs]
        lines = [last.prompt_logprobs[position] for position in positions]
        return TokenScores.of(
            [prompt["prompt_token_ids"][position] for position in positions],
            [{token: each.logprob for token, each in line.items()} for line in lines],
            top_k,
        )

    async def _prompt(self, tokens: Ids, pictures: Sequence[MediaItem]) -> VllmPrompt:
        if not pictures:
            return self._prompts.build(tokens, pictures)
        return await asyncio.to_thread(self._prompts.build, tokens, pictures)

    async def _roll_out(self, reply: Reply, opening: VllmPrompt, seed: int) -> Generation:
        from vllm.v1.engine.exceptions import EngineGenerateError

        try:
            while not reply.ending:
                await self._continue(reply, opening, seed)
        except EngineGenerateError as wrapper:  # which has no message
            reason = wrapper.__cause__ or wrapper
            raise reason from reason.__cause__
        return reply.generation()

    async def _continue(self, reply: Reply, opening: VllmPrompt, seed: int) -> None:
        """Sample until the reply ends, or there is a newer adapter for it to move to."""
        target, sampling, drawn = self._loader.current, reply.sampling, len(reply.tokens)
        # Moving makes the reply so far part of the prompt, which none of these would count.
        can_move = not (sampling.presence_penalty or sampling.frequency_penalty or reply.grammar)
        # Hashed: a continuation must not replay the same noise, and torch's CPU generator
        # reads only the low 32 bits of a seed.
        params = sampling_params(
            replace(sampling, max_new_tokens=sampling.max_new_tokens - drawn),
            derive_seed(seed, drawn),
            reply.grammar,
        )
        prompt = opening | {"prompt_token_ids": opening["prompt_token_ids"] + reply.tokens}
        async with self._request(target, prompt, params) as outputs:
            async for output in outputs:
                if can_move and target is not self._loader.current:
                    await self._llm.abort(output.request_id)
                    # Only a request's last output has the experts of the tokens so far.
                    [*_, last] = [output, *[each async for each in outputs]]
                    reply.keep_experts(last.outputs[0])
                    return
                reply.extend(output.outputs[0], target.version)
                self.sampled_tokens += len(output.outputs[0].token_ids)

    @asynccontextmanager
    async def _request(
        self, target: Target, prompt: VllmPrompt, params: "SamplingParams", priority: int = 0
    ) -> AsyncIterator[AsyncIterator["RequestOutput"]]:
        """Yield a request's stream of outputs. Leaving early aborts it."""
        name = str(next(self._request_ids))
        outputs = self._llm.generate(
            prompt, params, name, lora_request=target.adapter, priority=priority
        )
        target.requests += 1
        try:
            async with aclosing(outputs):
                yield outputs
        finally:
            target.requests -= 1
