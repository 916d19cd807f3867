"""Layers that carry a state from token to token, run on a prefix tree.

Gated delta nets, short convolutions and Mamba-2 mix tokens through a state of fixed size, and not
by attention. No mask can keep a tree's branches apart in such a *mixer*. So the tree is cut into
chains, and the mixer's own code runs on each, starting from the state in which the chain above it
ended. The rest of the model still sees one flat row.

Transformers' mixers all read and write their state through a cache. The one that they get here
returns new tensors where the stock one overwrites, so gradients flow from a reply into its prompt.
A model hands its `cache` argument to every mixer, also when a checkpointed layer runs again, so
that argument is how a pass tells its mixers what to do.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache

from rollbook_core.models.prefix_tree import Indices, PrefixTree

# By layer, kind and number, tensors whose first dimension is the batch.
State = dict[tuple[int, str, int], Tensor]
# From [batch, length, width] inputs and the state before them, to outputs and the state after.
# An empty state is the start of a sequence. A single token may overwrite the given state.
Mixer = Callable[[Tensor, State], tuple[Tensor, State]]
# From a layer's number, its mixer and [1, nodes, width] inputs, to the outputs.
Recur = Callable[[int, Mixer, Tensor], Tensor]

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")
# Fewer tokens than this before a fork are run again in each branch, which spares a call.
SHORTEST_CHAIN = 32
# The backward pass of Transformers' plain scans takes time with the square of a call's length.
_LONGEST_CALL = {"cpu": 512, "cuda": 8192}
_PADDING = 0.25  # of the longest chain in a batch


def mixers_in(module: nn.Module) -> list[nn.Module]:
    return [
        each
        for each in module.modules()
        if hasattr(each, "layer_idx") and any(isinstance(c, nn.Conv1d) for c in each.children())
    ]


def take_over_mixers(decoder: nn.Module) -> bool:
    """Have the mixers follow `as_argument` when they are given it, and say if there are any."""
    for module in mixers_in(decoder):
        if not isinstance(module, _Following) and _cache_argument(type(module).forward):
            module.__class__ = _following(type(module))
    return any(isinstance(module, _Following) for module in decoder.modules())


def as_argument(decoder: nn.Module, recur: Recur) -> dict[str, Cache]:
    """Return the keyword argument that makes a decoder's mixers call `recur`."""
    return {_cache_argument(type(decoder).forward) or "cache": _Messenger(recur)}


def as_one_sequence(_layer: int, mixer: Mixer, inputs: Tensor) -> Tensor:
    return mixer(inputs, {})[0]


def of_layer(state: State, layer: int) -> State:
    return {key: part for key, part in state.items() if key[0] == layer}


class _Chain(NamedTuple):
    origin: int  # the node whose state it starts from, or -1
    places: Indices  # among the nodes that are run
    level: float  # chains of lower levels run first


class TreeRecurrence:
    """Runs mixers on a tree. Chains of one length are one batch, and leaves are padded to be so."""

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        nodes: Indices | None = None,
        states: dict[int, State] | None = None,
        keep: Collection[int] = (),
    ) -> None:
        """Inputs are those of `nodes`, by default all.

        `states` has the state after each parent that is not among them. It gains the state after
        each node of `keep`.
        """
        self._nodes = np.arange(len(tree)) if nodes is None else nodes
        self._states, self._keep = {} if states is None else states, set(keep)
        self._batches = _batches(_chains(tree.parents(), self._nodes, self._keep))
        # Mixers run a single token by other code, which has no gradient.
        self._lengths = [
            max(len(batch[0].places), 2 if batch[0].level == math.inf else 1)
            for batch in self._batches
        ]
        places = [
            np.pad(chain.places, (0, length - len(chain.places)), "edge")
            for batch, length in zip(self._batches, self._lengths, strict=True)
            for chain in batch
        ]
        self._places = torch.tensor(np.concatenate(places), device=device)
        # A node's output is that of its first run, which is never padding.
        first_runs = np.unique(np.concatenate(places), return_index=True)[1]
        self._first_runs = torch.tensor(first_runs, device=device)

    def __call__(self, layer: int, mixer: Mixer, inputs: Tensor) -> Tensor:
        sizes = [len(batch) * n for batch, n in zip(self._batches, self._lengths, strict=True)]
        parts = inputs[0].index_select(0, self._places).split(sizes)
        reached: dict[int, State] = {-1: {}}
        outputs = []
        for batch, part in zip(self._batches, parts, strict=True):
            origins = [chain.origin for chain in batch]
            starts = [
                reached[n] if n in reached else of_layer(self._states[n], layer) for n in origins
            ]
            state = {key: torch.cat([start[key] for start in starts]) for key in starts[0]}
            output, state = _in_pieces(mixer, part.unflatten(0, (len(batch), -1)), state)
            outputs.append(output.flatten(0, 1))
            for row, chain in enumerate(batch if batch[0].level < math.inf else ()):
                last = int(self._nodes[chain.places[-1]])
                # Copies, as a view would keep all of the chain's inputs alive.
                reached[last] = {key: each[row : row + 1].clone() for key, each in state.items()}
                if last in self._keep:
                    self._states[last] = self._states.get(last, {}) | reached[last]
        return torch.cat(outputs).index_select(0, self._first_runs)[None]


def _in_pieces(mixer: Mixer, inputs: Tensor, state: State) -> tuple[Tensor, State]:
    outputs = []
    count = math.ceil(inputs.shape[1] / _LONGEST_CALL[inputs.device.type])
    for piece in inputs.tensor_split(count, dim=1):
        output, state = mixer(piece, state)
        outputs.append(output)
    return torch.cat(outputs, dim=1), state


def _chains(parents: Indices, nodes: Indices, keep: set[int]) -> list[_Chain]:
    """Cut after the nodes of `keep` and at forks. A leaf, whose state nothing needs, comes last."""
    place_of = np.full(len(parents) + 1, -1)  # its last entry serves the parent -1
    place_of[nodes] = np.arange(len(nodes))
    above = place_of[parents[nodes]]
    children = np.bincount(above[above >= 0], minlength=len(nodes))
    is_kept = np.isin(nodes, list(keep))
    leads_on = np.append(above[1:] == np.arange(len(nodes) - 1), False) & (children == 1)
    chains, start = [], 0
    begun: dict[int, _Chain] = {}  # by place, what the chains below it begin with
    for last in np.flatnonzero(~leads_on | is_kept).tolist():
        root = _Chain(int(parents[nodes[start]]), np.zeros(0, np.int64), 0)
        chain = begun.get(int(above[start]), root)
        chain = chain._replace(places=np.append(chain.places, np.arange(start, last + 1)))
        if is_kept[last] or (children[last] and len(chain.places) >= SHORTEST_CHAIN):
            chains.append(chain)
            begun[last] = _Chain(int(nodes[last]), root.places, chain.level + 1)
        elif children[last]:
            begun[last] = chain
        else:
            chains.append(chain._replace(level=math.inf))
        start = last + 1
    return chains


def _batches(chains: list[_Chain]) -> list[list[_Chain]]:
    """Return batches in the order in which they can run, each with its longest chain first."""
    batches: list[list[_Chain]] = []
    for chain in sorted(chains, key=lambda each: (each.level, each.origin < 0, -len(each.places))):
        if batches and _can_join(chain, batches[-1][0]):
            batches[-1].append(chain)
        else:
            batches.append([chain])
    return batches


def _can_join(chain: _Chain, longest: _Chain) -> bool:
    if chain.level != longest.level or (chain.origin < 0) != (longest.origin < 0):
        return False
    # Padding comes after a chain's tokens, so it changes only the final state.
    allowed = max(8, _PADDING * len(longest.places)) if chain.level == math.inf else 0
    return len(longest.places) - len(chain.places) <= allowed


class _Messenger(Cache):
    """Stands in the place of a model's cache, and keeps nothing."""

    def __init__(self, recur: Recur) -> None:
        super().__init__(layers=[])
        self.recur = recur

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


class _Following:
    """Added to a mixer's class. A `forward` set on the layer would make a reference cycle."""

    stock: Any
    layer_idx: int

    def forward(self, *arguments: Any, **options: Any) -> Any:
        given = (each for each in (*arguments, *options.values()) if isinstance(each, _Messenger))
        if (messenger := next(given, None)) is None:
            return self.stock.forward(self, *arguments, **options)
        inputs = arguments[0] if arguments else options["hidden_states"]
        return messenger.recur(self.layer_idx, self._mix, inputs)

    def _mix(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        own, layer = _MixerCache(state), self.layer_idx
        output = self.stock.forward(self, inputs, **{_cache_argument(self.stock.forward): own})
        kinds = {"conv": own.conv_states, "recurrent": own.recurrent_states}
        return output, {(layer, kind, n): each for kind in kinds for n, each in kinds[kind].items()}


def _following(stock: type) -> type:
    return type(stock.__name__, (_Following, stock), {"stock": stock})


class _MixerCache:
    """What a mixer asks of Transformers' cache. One that asks for more fails its trial."""

    record_past = False

    def __init__(self, state: State) -> None:
        self._has_state = bool(state)
        self.conv_states, self.recurrent_states = (
            {number: part for (_, kind, number), part in state.items() if kind == wanted}
            for wanted in ("conv", "recurrent")
        )

    def update_conv_state(
        self, inputs: Tensor, _layer: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """Return the inputs after those that came before them, and keep the last few."""
        if state_idx in self.conv_states:
            inputs = torch.cat([self.conv_states[state_idx], inputs], dim=-1)
        last = inputs[..., -conv_kernel_size:]
        self.conv_states[state_idx] = nn.functional.pad(
            last, (conv_kernel_size - last.shape[-1], 0)
        )
        return inputs

    def update_recurrent_state(self, state: Tensor, _layer: int, state_idx: int = 0) -> Tensor:
        self.recurrent_states[state_idx] = state
        return state

    def get_conv_state(self, _layer: int, state_idx: int = 0) -> Tensor | None:
        return self.conv_states.get(state_idx)

    def get_recurrent_state(self, _layer: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent_states.get(state_idx)

    def get_recurrent_states_to_keep(self, _layer: int) -> int:
        return 0

    def is_recording_past(self, _layer: int) -> bool:
        return False

    def increase_count(self, *_: int) -> None:
        """Lengths are not kept."""

    # Earlier releases of Transformers read the state through these two.
    def has_previous_state(self, *_: int, **__: int) -> bool:
        return self._has_state

    @property
    def layers(self) -> dict[int, "_MixerCache"]:
        return defaultdict(lambda: self)


@cache
def _cache_argument(forward: Callable[..., Any]) -> str:
    """Return the name under which a module takes a cache, or an empty one."""
    names = inspect.signature(forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in names), "")
