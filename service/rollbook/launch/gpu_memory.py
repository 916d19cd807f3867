"""Dividing a GPU's memory between the learner and the samplers' engines.

Each worker works the budget out for itself, from the config and the size of its card, and
`rollbook plan` shows the same one. Nobody goes by how much memory happens to be free, so workers
may start and be replaced in any order.

Side by side, the samplers get half of the card, or less if the learner needs more. When they take
turns, the samplers get what the learner does not keep between its steps.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollbook.config import Config
from rollbook.preflight import layout
from rollbook_learner.settings import LearnerSettings
from rollbook_sampler.engines import MemoryBudget
from rollbook_sampler.settings import SamplerSettings

if TYPE_CHECKING:
    from rollbook_learner.parallel.memory import Estimate

GIB = 2**30
_MOST_FOR_ENGINES = 0.85
_MOST_BY_CHOICE = 0.93  # of the card: no default fills it, as the figures are estimates
# These four are allowances, and have not been measured on a GPU.
_CONTEXT = 3 * GIB // 4  # CUDA's own, in each process
_GRAPHS = GIB  # an engine's CUDA graphs, which stay while it sleeps
_TEACHING = 2 * GIB  # a teacher's activations and logits
_FRAGMENTATION = 1.1
_WITHOUT_KEYS = ("linear_attention", "conv", "mamba")  # their state does not grow with a row
_KEPT_BETWEEN_STEPS = ("weights", "gradients", "optimizer", "reference")
_PREFILL_TOKENS, _PREFILL_TOKENS_ON_SMALL_CARDS, _SMALL_CARD = 16384, 8192, 70 * GIB  # vLLM's


@dataclass(frozen=True)
class Sharing:
    """The fullest GPUs that Ray may make. The default is a GPU for each process."""

    beside_learner: int = 0  # samplers on a learner's GPU
    samplers: int = 1  # on any one GPU
    takes_turns: bool = False
    teachers: int = 0  # on the only GPU
    teacher_weights: int = 0  # bytes, in each of them

    @property
    def is_shared(self) -> bool:
        return self.beside_learner > 0 or self.samplers > 1


@dataclass(frozen=True)
class GpuBudget:
    """In bytes. The engines' figures are those of one sampler."""

    total: int  # less what teachers take
    sharing: Sharing
    estimate: "Estimate"
    gradient_checkpointing: bool
    learner: int  # at its peak
    learner_between_steps: int
    learner_room: int
    engine_weights: int
    engine_overhead: int
    engine_asleep: int
    cache: int
    cache_tokens: int

    @property
    def sampler(self) -> int:
        return self.engine_weights + self.engine_overhead + self.cache

    @property
    def learner_fits(self) -> bool:
        return self.learner <= self.learner_room

    @property
    def samplers_fit(self) -> bool:
        sharing = self.sharing
        beside = self.learner_between_steps + sharing.beside_learner * self.sampler
        fullest = max(sharing.samplers * self.sampler, beside if sharing.beside_learner else 0)
        return fullest <= self.total


def gpu_budget(config: Config, sharing: Sharing, total: int) -> GpuBudget:
    """`config` has had its engine chosen, and `total` is the card's memory."""
    total = max(total - sharing.teachers * (sharing.teacher_weights + _CONTEXT + _TEACHING), GIB)
    asked = config.learner.gradient_checkpointing
    budget = _budget(config, sharing, total, checkpointing=bool(asked))
    if asked is None and not _is_ample(budget, config):
        return _budget(config, sharing, total, checkpointing=True)
    return budget


def fit_learner(config: Config, sharing: Sharing, total: int) -> tuple[LearnerSettings, int | None]:
    """Return the learner's settings for this card, and the most that it may allocate."""
    budget = gpu_budget(config, sharing, total)
    settings = with_checkpointing(config, budget.gradient_checkpointing).learner
    # Its cached blocks would otherwise take the room of a sampler that is being replaced.
    is_capped = sharing.beside_learner and config.sampler.backend.reserves_memory
    return settings, max(budget.learner_room - _CONTEXT, GIB) if is_capped else None


def fit_sampler(config: Config, sharing: Sharing, total: int) -> SamplerSettings:
    sampler, engines = config.sampler, _engines(config)
    if not sampler.backend.reserves_memory:
        return sampler
    if not sharing.is_shared:
        return sampler.backend.within(sampler, MemoryBudget(_share(sampler, _MOST_FOR_ENGINES)))
    budget = gpu_budget(config, sharing, total)
    share = min((budget.engine_weights + budget.cache) / total, _MOST_FOR_ENGINES)
    engine = MemoryBudget(share, budget.cache // engines, sharing.takes_turns)
    return sampler.backend.within(sampler, engine)


def card_bytes() -> int:
    """Return the memory of this process's GPU, or 0 if it has none."""
    import torch

    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0


def limit_memory(limit: int) -> None:
    """At the limit, torch frees its cached blocks instead of asking for more."""
    import torch

    torch.cuda.set_per_process_memory_fraction(min(limit / card_bytes(), 1.0))


def with_checkpointing(config: Config, checkpointing: bool) -> Config:
    learner = config.learner.model_copy(update={"gradient_checkpointing": checkpointing})
    return config.model_copy(update={"learner": learner})


def _is_ample(budget: GpuBudget, config: Config) -> bool:
    """Whether the learner fits with room to spare, and without taking from the samplers' half."""
    sharing = budget.sharing
    is_squeezed = (
        sharing.beside_learner
        and not sharing.takes_turns
        and config.sampler.inf_mem_ratio is None
        and budget.learner > budget.total / 2
    )
    spare = (1 - _MOST_BY_CHOICE) * budget.total
    return budget.learner + spare <= budget.learner_room and not is_squeezed


def _budget(config: Config, sharing: Sharing, total: int, *, checkpointing: bool) -> GpuBudget:
    estimate = layout.estimate(with_checkpointing(config, checkpointing), on_gpu=True)
    peak = _CONTEXT + round(_FRAGMENTATION * sum(estimate.memory.values()))
    kept = _CONTEXT + round(_FRAGMENTATION * sum(estimate.memory[k] for k in _KEPT_BETWEEN_STEPS))
    sampler, engines = config.sampler, _engines(config)
    weights = engines * estimate.sampler_weights // sampler.inf_tp_size
    working, token, longest = _engine_sizes(config, estimate, total)
    asleep = engines * (_CONTEXT + _GRAPHS)
    overhead = asleep + engines * working

    share = _MOST_FOR_ENGINES / sharing.samplers
    if beside := sharing.beside_learner:
        left = min(1 / 2, 1 - peak / total)
        if sharing.takes_turns:
            left = _MOST_BY_CHOICE - kept / total
        share = min(share, left / beside)
    # With no room for one sequence an engine would not start, so it gets that in any case.
    cache = int(_share(sampler, share) * total) - weights - overhead
    cache = max(cache, engines * longest * token)
    taken = asleep if sharing.takes_turns else weights + overhead + cache
    return GpuBudget(
        total=total,
        sharing=sharing,
        estimate=estimate,
        gradient_checkpointing=checkpointing,
        learner=peak,
        learner_between_steps=kept,
        learner_room=total - beside * taken,
        engine_weights=weights,
        engine_overhead=overhead,
        engine_asleep=asleep,
        cache=cache,
        cache_tokens=cache // token,
    )


def _share(sampler: SamplerSettings, default: float) -> float:
    return default if sampler.inf_mem_ratio is None else sampler.inf_mem_ratio


def _engines(config: Config) -> int:
    """A loss that trains on pairs samples from the reference model too."""
    return 2 if config.samples and config.objective.algorithm.trains_on_pairs else 1


def _engine_sizes(config: Config, estimate: "Estimate", total: int) -> tuple[int, int, int]:
    """Return an engine's working memory, its cache for a token, and its longest sequence."""
    architecture, sampler = layout.model_config(config.model), config.sampler
    text = architecture.get_text_config()
    layer = text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text
    itemsize = estimate.sampler_weights // estimate.parameters
    hidden, heads = layer.hidden_size, getattr(layer, "num_attention_heads", None) or 1
    head = getattr(layer, "head_dim", None) or hidden // heads
    key_heads = max(
        1, (getattr(layer, "num_key_value_heads", None) or heads) // sampler.inf_tp_size
    )
    recurrent = sum(kind in _WITHOUT_KEYS for kind in getattr(text, "layer_types", None) or ())
    token = 2 * max(1, text.num_hidden_layers - recurrent) * key_heads * head * itemsize

    inner = getattr(layer, "intermediate_size", None) or 4 * hidden
    prefill = _PREFILL_TOKENS if total >= _SMALL_CARD else _PREFILL_TOKENS_ON_SMALL_CARDS
    working = prefill * (6 * hidden + 3 * inner) * itemsize
    if architecture is not text:  # a vision encoder, on as many tokens' patches
        working *= 2
    # Float32 logits for each rollout, in the few copies that sampling makes.
    working += 6 * 4 * (sampler.max_concurrent_rollouts or 1) * text.vocab_size
    if config.model.use_peft:  # two slots, whose ranks are rounded up
        working += 2 * 2 * estimate.trained_parameters * itemsize

    longest = getattr(text, "max_position_embeddings", None) or sampler.max_new_tokens
    if sampler.max_prompt_tokens:
        longest = min(longest, sampler.max_prompt_tokens + sampler.max_new_tokens + 1)
    return working, token, longest + 256  # the cache is given out in whole blocks
