"""Both engines: each token's log-prob must be the reference's, for the version that drew it."""

import asyncio
import gc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import PreTrainedModel

from rollbook.selftest.bench import CONTEXT, VLLM_CACHE_BYTES, Bench
from rollbook.selftest.catalogue import CheckError, Measured, NotTriedError, expect, within
from rollbook.selftest.channel import Channel
from rollbook.selftest.checks.learner import make_groups, step
from rollbook.selftest.models import make_adapter, make_prompt
from rollbook.selftest.reference import load, reference_chosen, run_row, worst
from rollbook.selftest.settings import learner_settings, model_settings
from rollbook_core.types import Row, Sampling, Weights
from rollbook_learner.policy import Policy
from rollbook_sampler.engines import Engine
from rollbook_storage.weights.transport import Held

# For any one token. Another version's log-probs differ by more than 1.
_LIMITS = {"float32": 5e-4, "bfloat16": 0.2}
_PROMPT, _PLAIN = make_prompt(70), Sampling(40)
_SHAPED = Sampling(
    20, temperature=0.8, repetition_penalty=1.2, presence_penalty=0.3, frequency_penalty=0.2
)
Models = Mapping[int, PreTrainedModel]  # the references, by version


def sampling(bench: Bench, backend: str, dtype: str) -> Measured:
    """Groups that share a batch, a later turn that finds its opening cached, and a score."""
    engine, models = bench.engine(backend, dtype, bench.model()), {0: load(bench.model())}
    # In bfloat16, rounding may move a token across a cut.
    shaped = replace(_SHAPED, top_k=100, top_p=0.9, min_p=0.01) if dtype == "float32" else _SHAPED

    async def together() -> tuple[list[Row], list[Row]]:
        others = _sample(engine, shaped, make_prompt(9, 1))
        return await asyncio.gather(_sample(engine, _PLAIN), others)

    plain, others = bench.run(together())
    expect(len({row.tokens.tobytes() for row in plain}) > 1, "all seeds gave the same reply")
    plain += bench.run(_sample(engine, _PLAIN, np.append(plain[0].tokens, _PROMPT[:5]), 1))
    errors = [_gap(plain, _PLAIN, models), _gap(others, shaped, models)]
    errors.append(_score_gap(bench, engine, models[0]))
    return within(worst(errors), _LIMITS[dtype], "a log-prob", _speed(bench, engine))


def update(bench: Bench, backend: str, dtype: str) -> Measured:
    engine, new = bench.engine(backend, dtype, bench.model()), bench.model(seed=1)
    rows = _across_update(bench, engine, None, Weights("full", new))
    error = _gap(rows, _PLAIN, {0: load(bench.model()), 1: load(new)})
    return within(error, _LIMITS[dtype], "a log-prob")


def lora(bench: Bench, backend: str, dtype: str) -> Measured:
    engine = bench.engine(backend, dtype, bench.model(), lora=True)
    error = _gap_across_adapters(bench, engine)
    return within(error, _LIMITS[dtype], "a log-prob", _speed(bench, engine))


def experts(bench: Bench, backend: str, dtype: str) -> Measured:
    engine = bench.engine(backend, dtype, bench.model(mixture=True))
    return _compare_experts(bench, engine, dtype)


def patches(bench: Bench, backend: str, dtype: str) -> Measured:
    """A real learner's versions. Checksums must fail before each load, and hold after it."""
    engine = bench.engine(backend, dtype, bench.model())
    expect(engine.takes_patches, "the engine does not take patches")
    policy = Policy(model_settings(bench.model(), dtype), learner_settings(), 0)
    channel, held = Channel(bench.folder("channel")), None
    for version in (1, 2, 3):
        step(policy, make_groups([9]), rate=1e-5)
        weights = channel.receive(manifest := channel.publish(policy), held)
        expect(weights.kind == ("patch" if held else "full"), "a version did not go as a patch")
        expect(bench.run(engine.differing(weights)), "the checksums miss a load that is not made")
        _, seconds = bench.timed(lambda: _load(bench, engine, version, weights))  # noqa: B023
        held = Held(manifest, None)
    patched = bench.run(engine.score(_PROMPT))
    reference = load(bench.model())
    trained = {name: weight.detach().bfloat16() for name, weight in policy.parameters.items()}
    reference.load_state_dict(trained, strict=False)  # a tied weight is there once
    error = _score_gap(bench, engine, reference)
    _load(bench, engine, 4, channel.receive(manifest))
    is_same = np.array_equal(bench.run(engine.score(_PROMPT)), patched)
    expect(is_same, "patches gave other log-probs than the whole version")
    share = channel.sent[-1].uploaded_bytes / channel.sent[0].uploaded_bytes
    note = f"{share:.0%} of the bytes, loaded in {1000 * seconds:,.0f} ms"
    return within(error, _LIMITS[dtype], "a log-prob", note)


def sleep(bench: Bench, backend: str, dtype: str) -> Measured:
    """The engine must give memory back, and wake with the version that it had."""
    engine = bench.engine(backend, dtype, bench.model(), graphs=True)
    weights = Weights("full", bench.model(seed=1))
    _load(bench, engine, 1, weights)
    bench.run(_sample(engine, _PLAIN))

    def in_use() -> int:
        if backend == "vllm":  # which has processes of its own
            free, whole = torch.cuda.mem_get_info()
            return whole - free
        gc.collect()
        return torch.cuda.memory_allocated()

    awake = in_use()
    bench.run(engine.sleep())
    freed = awake - in_use()
    least = VLLM_CACHE_BYTES if backend == "vllm" else _weight_bytes(weights.folder)
    _, seconds = bench.timed(lambda: bench.run(engine.wake()))
    expect(freed >= 0.9 * least, f"sleeping freed {freed:,} bytes, and not {least:,}")
    expect(not bench.run(engine.differing(weights)), "the engine woke with other weights")
    error = _gap(bench.run(_sample(engine, _PLAIN)), _PLAIN, {1: load(weights.folder)})
    note = f"freed {freed / 2**20:,.0f} MiB, woke in {1000 * seconds:,.0f} ms"
    return within(error, _LIMITS[dtype], "a log-prob", note)


def graphs(bench: Bench, dtype: str) -> Measured:
    """Steps must really be replayed, also once adapters have changed under the recordings."""
    plain_speed = _speed(bench, bench.engine("transformers", dtype, bench.model()))
    engine = bench.engine("transformers", dtype, bench.model(), graphs=True)
    errors = [_gap(_replayed(bench, engine), _PLAIN, {0: load(bench.model())})]
    note = f"{_speed(bench, engine)}, and {plain_speed} without"
    errors.append(_gap_across_adapters(bench, engine))
    adapter = make_adapter(bench.folder("last"), bench.model(), seed=3)
    _replayed(bench, engine)
    _load(bench, engine, 2, Weights("lora", adapter))
    errors.append(_gap(_replayed(bench, engine), _PLAIN, {2: load(bench.model(), adapter)}))
    return within(worst(errors), _LIMITS[dtype], "a log-prob", note)


def graphs_of_experts(bench: Bench) -> Measured:
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        raise NotTriedError("on this GPU, torch's grouped product cannot be recorded")
    engine = bench.engine("transformers", "bfloat16", bench.model(mixture=True), graphs=True)
    _replayed(bench, engine)
    return _compare_experts(bench, engine, "bfloat16")


async def more_tokens(
    engine: Engine, count: int, unless: "asyncio.Task[object] | None" = None
) -> None:
    """Return once the engine has sampled `count` further tokens, or that task has ended."""
    goal = engine.sampled_tokens + count
    async with asyncio.timeout(60):
        while engine.sampled_tokens < goal and not (unless and unless.done()):
            await asyncio.sleep(0.001)


async def _sample(
    engine: Engine, how: Sampling, prompt: np.ndarray = _PROMPT, count: int = 4
) -> list[Row]:
    rows = [each.row for each in await engine.generate(prompt, range(count), how)]
    for row in rows:
        is_whole = len(row.tokens) - len(prompt) == row.sampled_tokens == how.max_new_tokens
        expect(is_whole, "a reply lacks tokens or log-probs")
    return rows


def _load(bench: Bench, engine: Engine, version: int, weights: Weights) -> None:
    bench.run(engine.update(version, weights))
    if wrong := bench.run(engine.differing(weights)):
        raise CheckError(f"after a load, the checksum of {wrong[0]} is not the version's")


def _across_update(bench: Bench, engine: Engine, old: Weights | None, new: Weights) -> list[Row]:
    """Return rows that version 0 began and 1 ended. A fast engine needs long ones for that."""

    async def attempt(length: int) -> list[Row]:
        await engine.update(0, old)
        running = asyncio.create_task(_sample(engine, Sampling(length), count=2))
        await more_tokens(engine, 6, running)
        await engine.update(1, new)
        return await running

    for length in (60, 600, CONTEXT - 100):
        rows = bench.run(attempt(length))
        if any([span.version for span in row.spans] == [0, 1] for row in rows):
            expect(not bench.run(engine.differing(new)), "the checksums fail after the update")
            return rows
    raise CheckError("no rollout moved to the new version")


def _gap_across_adapters(bench: Bench, engine: Engine) -> float:
    base = bench.model()
    folders = [make_adapter(bench.folder(str(n)), base, seed=n + 1) for n in (0, 1)]
    models = {version: load(base, folder) for version, folder in enumerate(folders)}
    rows = _across_update(bench, engine, *(Weights("lora", folder) for folder in folders))
    return worst([_gap(rows, _PLAIN, models), _score_gap(bench, engine, models[1])])


def _replayed(bench: Bench, engine: Engine) -> list[Row]:
    """Sample once for the graphs to be recorded, and again while counting their launches."""
    bench.run(_sample(engine, _PLAIN))
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        rows = bench.run(_sample(engine, _PLAIN))
    steps, count = _PLAIN.max_new_tokens - 1, replay.call_count
    expect(count > steps / 2, f"only {count} of {steps} decode steps were replayed")
    return rows


@torch.no_grad()
def _compare_experts(bench: Bench, engine: Engine, dtype: str) -> Measured:
    """The reference uses the recorded experts, which must be its own but for near ties."""
    model, errors, agreeing = load(bench.model(mixture=True)), [], []
    for row in bench.run(_sample(engine, _PLAIN)):
        if row.experts is None or len(row.experts) != len(row.tokens) - 1:
            raise CheckError("the engine did not record each token's experts")
        logprobs, own = run_row(model, row.tokens, row.experts)
        errors.append(np.abs(logprobs[len(_PROMPT) - 1 :].numpy() - row.spans[0].logprobs).max())
        agreeing += [(chosen == row.experts[:, layer]).mean() for layer, chosen in own.items()]
    share = float(np.mean(agreeing))
    least = 0.99 if dtype == "float32" else 0.9
    expect(share >= least, f"only {share:.0%} of the recorded experts are the reference's")
    return within(worst(errors), _LIMITS[dtype], "a log-prob", _speed(bench, engine))


@torch.no_grad()
def _gap(rows: Sequence[Row], how: Sampling, models: Models) -> float:
    errors = []
    for row in rows:
        start = row.spans[0].start
        for span in row.spans:
            expected = reference_chosen(models[span.version], row.tokens[: span.stop], start, how)
            errors.append(np.abs(expected[span.start - start :].numpy() - span.logprobs).max())
    return worst(errors)


@torch.no_grad()
def _score_gap(bench: Bench, engine: Engine, model: PreTrainedModel) -> float:
    expected = reference_chosen(model, _PROMPT, 1, _PLAIN).numpy()
    return float(np.abs(bench.run(engine.score(_PROMPT)) - expected).max())


def _speed(bench: Bench, engine: Engine) -> str:
    if bench.has_gpu:  # where the first batch of a shape loads kernels, or records a graph
        bench.run(_sample(engine, _PLAIN, count=8))
    rows, seconds = bench.timed(lambda: bench.run(_sample(engine, _PLAIN, count=8)))
    return f"{sum(row.sampled_tokens for row in rows) / seconds:,.0f} tokens/s"


def _weight_bytes(folder: Path) -> int:
    return (folder / "model.safetensors").stat().st_size
