"""Which fast paths a model may take, and the checks that decide it.

In bfloat16, two right ways to compute a model's states differ by several per cent, which is as
much as a wrong way may. So no check here compares different arithmetic. Each sets up two results
that come from the same operations on the same numbers if the path is right, and so are equal in
any precision. They try the model's code. Rollbook's own kernels are tried by its tests.

A check returns why the path must be off, or None.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from rollbook_core.errors import first_line
from rollbook_core.models.kernels.attention import LayerOptions
from rollbook_core.models.kernels.recurrent import Mixer
from rollbook_core.models.prefix_tree import PrefixTree

if TYPE_CHECKING:
    from rollbook_core.models.causal_lm import CausalLM

CHUNKED_LOGITS = "chunked logits"
TREE_ATTENTION = "tree attention"
EAGER_BLOCKS = "its own attention in blocks"
PREFIX_SHARING = "prefix sharing"
RECURRENT_TREES = "recurrent layers on prefix trees"
SHORT_ROPE = "LongRoPE's short factors"
SLIDING_ATTENTION = "sliding-window attention in blocks"
SHARED_DECODING = "shared decoding"
CUDA_GRAPHS = "CUDA graphs"

_COSTS = {
    CHUNKED_LOGITS: "A pass holds the logits of all its tokens.",
    TREE_ATTENTION: "The model's own attention runs, which may be slower.",
    EAGER_BLOCKS: "Memory may grow with the square of a row's length.",
    PREFIX_SHARING: "A group's prompt is computed for each of its rows.",
    RECURRENT_TREES: "They run on one whole row at a time.",
    SHORT_ROPE: "Sequences of every length take the long ones, as in vLLM with a long context.",
    SLIDING_ATTENTION: "A row that is longer than the window is decoded and trained by itself, and "
    "memory grows with the square of its length.",
    SHARED_DECODING: "The Transformers engine decodes each request by itself.",
    CUDA_GRAPHS: "Each decode step launches its kernels one by one.",
}
# Tokens at either end are often reserved ones, whose untrained embeddings are all alike.
_PLACES_IN_VOCABULARY = (0.2, 0.3, 0.4)
# The attention in those kinds of layer that are not named after it.
_ATTENTION_IN = dict.fromkeys(("linear_attention", "conv", "mamba", "mlp", "moe"), "")
_ATTENTION_IN |= {"hybrid": "full_attention", "hybrid_sliding": "sliding_attention"}

Check = Callable[["CausalLM", int], str | None]  # given the first of the token ids to use


@cache
def announce(model_type: str, path: str, reason: str) -> None:
    """Say that a path is off: once in a process, however often the model is loaded."""
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        text = "Running %s without %s: %s. %s"
        logging.getLogger(__name__).warning(text, model_type, path, reason, _COSTS[path])


def same(left: Tensor, right: Tensor) -> bool:
    """Equal but for float32's rounding, which is 40 times finer than one step of bfloat16."""
    return _within(left, right, 1e-4)


@torch.no_grad()
def why_not(check: Check, lm: "CausalLM") -> str | None:
    """A wrong path fails with any tokens. A right one may meet a kernel that does not repeat."""
    for share in _PLACES_IN_VOCABULARY:
        try:
            if (reason := check(lm, int(share * lm.config.vocab_size))) is None:
                break
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, TypeError, ValueError, RuntimeError, IndexError) as error:
            return f"a trial on a few tokens failed ({first_line(error).rstrip('.')})"
    return reason


def head_runs_alone(lm: "CausalLM", first: int) -> str | None:
    """Both sides have the same states, so only the head's own rounding may set them apart."""
    if not isinstance(head := lm.model.get_output_embeddings(), nn.Linear):
        return "its head is not a linear layer"
    tokens = lm.tensor([[first, first + 1, first + 2]])
    gains = lm.tensor([[1], [16], [256]])  # a cap that we do not know of shows in large logits
    with head.register_forward_hook(lambda _head, _inputs, logits: logits * gains):
        expected = lm.model(input_ids=tokens, use_cache=False).logits
        ours = lm.head(lm.body(tokens, use_cache=False)[0])
    rounding = max(1e-4, torch.finfo(ours.dtype).eps)
    if all(_within(*pair, rounding) for pair in zip(ours[0], expected[0], strict=True)):
        return None
    return "its logits are not what its head makes of its states"


def layers_call_back(lm: "CausalLM", first: int) -> str | None:
    """Given the very call that it would make itself, the model must give its own states."""
    tokens, calls = lm.tensor([[first, first + 1, first + 2]]), []

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
        calls.append(1)
        output = sdpa(query, key, value, is_causal=True, scale=layer.scale, enable_gqa=True)
        return output.transpose(1, 2).contiguous()

    ours = lm.attended_states({"tokens": tokens, "position_ids": lm.tensor([[0, 1, 2]])}, attend)
    if not calls:
        return "its layers do not pass their attention on"
    expected = lm.body(tokens, use_cache=False)[0][0]
    return None if same(ours, expected) else "its attention is not plain causal attention"


def blocks_change_nothing(lm: "CausalLM", first: int) -> str | None:
    """A short chain is one block, for which the model's code gets the mask that it would make."""
    tokens = first + np.arange(3)
    expected = lm.body(lm.tensor(tokens[None]), use_cache=False)[0][0]
    ours = lm.tree_states(PrefixTree.of([tokens]))
    return None if same(ours, expected) else "its layers do not pass their attention on"


def positions_are_taken(lm: "CausalLM", first: int) -> str | None:
    tokens = lm.tensor([[first, first + 1, first + 2]])
    given = lm.body(tokens, position_ids=lm.tensor([[0, 1, 2]]), use_cache=False)[0]
    expected = lm.body(tokens, use_cache=False)[0]
    return None if same(given, expected) else "it does not count positions from 0"


def branches_stay_apart(lm: "CausalLM", first: int) -> str | None:
    """Nodes 1 and 4 are twins, with another branch between them. Node 6 has another parent.

        0 ─ 1 ─ 2 ─ 3        5 ─ 6
        └── 4

    The twins are rows of the same products, also in a mixture of experts. And each sees just two
    keys, whose sum does not depend on the order in which a kernel adds.
    """
    tokens = first + np.array([0, 1, 2, 3, 1, 4, 1])
    positions, ends = np.array([0, 1, 2, 3, 1, 0, 1]), np.array([5, 4, 4, 4, 5, 7, 7])
    paths = [np.arange(4), np.array([0, 4]), np.array([5, 6])]
    states = lm.tree_states(PrefixTree(tokens, positions, ends, paths))
    if not same(states[4], states[1]):
        return "a token's state depends on other branches, or on its place in the row"
    return "it ignores the attention mask" if same(states[6], states[1]) else None


def layers_name_their_window(lm: "CausalLM", first: int) -> str | None:
    """Each layer that slides must say so when it calls back, as it would to FlashAttention."""
    if not lm.calls_back:
        return "that needs tree attention"
    kinds = getattr(lm.config, "layer_types", None)
    kinds = kinds or ["sliding_attention"] * lm.config.num_hidden_layers
    expected = [_ATTENTION_IN.get(kind, kind) for kind in kinds]
    called: list[str] = []

    def attend(query: Tensor, key: Tensor, value: Tensor, layer: LayerOptions) -> Tensor:
        called.append(layer.kind)
        return attend_to_nothing(query, key, value, layer)

    lm.attended_states(short_row(lm, first), attend)
    is_named = called == [kind for kind in expected if kind]
    return None if is_named else "its layers do not name their window"


def states_carry_over(lm: "CausalLM", first: int) -> str | None:
    """Any part of a state that is not a number must spoil the tokens that are run from it.

    Only float32 is precise enough to show also that a row gives the same in two parts as whole.
    """
    is_precise = lm.model.dtype == torch.float32 and not torch.is_autocast_enabled(lm.device.type)
    faults: list[str] = []
    tried: list[int] = []

    def recur(layer: int, mixer: Mixer, inputs: Tensor) -> Tensor:
        tried.append(layer)
        whole, head, tail = mixer(inputs, {})[0], inputs[:, :2], inputs[:, 2:]
        state = mixer(head, {})[1]
        spoiled = (state | {key: part * torch.nan} for key, part in state.items())
        if not state or any(mixer(tail, each)[0].isfinite().all() for each in spoiled):
            faults.append("its layers cannot run several tokens from a given state")
        elif is_precise and not same(mixer(tail, state)[0], whole[:, 2:]):
            faults.append("its layers give other states when a row is run in parts")
        return whole

    lm.attended_states(short_row(lm, first, 4), attend_to_nothing, recur)
    return next(iter(faults), None) if tried else "its layers do not pass their cache on"


def short_row(lm: "CausalLM", first: int, length: int = 2) -> dict[str, Tensor]:
    positions = lm.tensor(np.arange(length)[None])
    return {"tokens": first + positions, "position_ids": positions}


def attend_to_nothing(query: Tensor, _key: Tensor, value: Tensor, _layer: LayerOptions) -> Tensor:
    return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


def _within(left: Tensor, right: Tensor, tolerance: float) -> bool:
    if left.shape != right.shape:
        return False
    return bool((left.float() - right.float()).norm() <= tolerance * right.float().norm())
