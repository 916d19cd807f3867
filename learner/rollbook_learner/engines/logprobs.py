"""Log-probs of chosen tokens in a tree, with logits made a chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.distribution import History, cut_tokens, shape_logits
from rollbook_core.models.prefix_tree import Indices, PrefixTree
from rollbook_core.models.vision.placeholders import to_model_ids
from rollbook_core.types import Ids, MediaItem, Sampling
from rollbook_learner.examples import PLAIN, Example
from rollbook_learner.parallel.axis import Axis
from rollbook_learner.parallel.tensor import own_tokens

WHOLE = Axis()
_LINES_IN_CPU_CACHE = 64


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """A tree, and the tokens to score in it. Other fields have an entry for each of those."""

    tree: PrefixTree
    sampling: Sampling
    nodes: Indices  # that predict them
    targets: Ids
    sites: Indices  # equal for tokens that are drawn from one line of logits
    histories: list[History] = field(default_factory=list)
    is_filler: bool = False  # run only because the other ranks have work

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        sampling = examples[0].sampling
        pictures = {each for example in examples for each in example.record.trajectory.pictures}
        tree = PrefixTree.of([example.tokens[:-1] for example in examples], list(pictures))
        targets = np.concatenate([example.tokens[example.positions] for example in examples])
        pairs = zip(examples, tree.paths, strict=True)
        nodes = np.concatenate([path[example.positions - 1] for example, path in pairs])
        if not sampling.penalises:
            return cls(tree, sampling, nodes, targets, nodes)
        # Penalties also depend on where the turn began.
        starts = np.concatenate([example.turn_starts for example in examples])
        return cls(tree, sampling, nodes, targets, nodes + starts * len(tree), _histories(examples))

    @classmethod
    def over(cls, tokens: Ids, pictures: Sequence[MediaItem] = ()) -> Self:
        """Score all of `tokens[1:]`, plainly."""
        nodes, tree = np.arange(len(tokens) - 1), PrefixTree.of([tokens[:-1]], pictures)
        return cls(tree, PLAIN, nodes, to_model_ids(tokens, pictures)[1:], nodes)

    def only(self, places: Indices) -> Self:
        return replace(
            self,
            nodes=self.nodes[places],
            targets=self.targets[places],
            sites=self.sites[places],
            histories=[self.histories[place] for place in places] if self.histories else [],
        )


FILLER = replace(PackedBatch.over(np.array([5, 6, 7])), is_filler=True)


def token_logprobs(
    network: CausalLM,
    work: PackedBatch,
    states: Tensor,
    chunk_size: int,
    vocabulary: Axis = WHOLE,
    *,
    head_is_frozen: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the log-prob and the entropy at each of a pass's tokens."""
    is_at_once = head_is_frozen and states.requires_grad
    labels = work.sites
    if is_at_once:  # which needs a line of logits for each different token
        labels = labels * (int(work.targets.max()) + 1) + work.targets
        if network.device.type == "cpu":
            chunk_size = min(chunk_size, _LINES_IN_CPU_CACHE)
    _, firsts, sites = np.unique(labels, return_index=True, return_inverse=True)
    by_site = np.argsort(sites, kind="stable")
    chunks = np.split(
        by_site, np.searchsorted(sites[by_site], range(chunk_size, len(firsts), chunk_size))
    )
    by_chunk = states[network.tensor(work.nodes[firsts])].split(chunk_size)
    results = []
    for number, (members, own) in enumerate(zip(chunks, by_chunk, strict=True)):
        lines = work.only(firsts[number * chunk_size : (number + 1) * chunk_size])
        places = network.tensor(sites[members] - number * chunk_size)
        arguments = network, own, places, network.tensor(work.targets[members]), lines, vocabulary
        if is_at_once:
            results.append(tuple(each[places] for each in _with_gradient(network, own, lines)))
        # The last chunk's backward comes first, so only the others need their logits made again.
        elif torch.is_grad_enabled() and number < len(chunks) - 1:
            results.append(checkpoint(_chunk, *arguments, use_reentrant=False))
        else:
            results.append(_chunk(*arguments))
    restore = network.tensor(np.argsort(by_site))
    logprobs, entropies = (torch.cat(parts)[restore] for parts in zip(*results, strict=True))
    return logprobs, entropies


def _with_gradient(network: CausalLM, states: Tensor, work: PackedBatch) -> tuple[Tensor, Tensor]:
    """Differentiate each line now, so that its logits need be neither kept nor made again."""
    alone, lines = states.detach().requires_grad_(), torch.arange(len(states), device=states.device)
    logprobs, entropies = _chunk(network, alone, lines, network.tensor(work.targets), work, WHOLE)
    with torch.autocast(states.device.type, enabled=False):
        [slopes] = torch.autograd.grad(logprobs.sum(), alone)
    return logprobs.detach() + ((states - states.detach()) * slopes).sum(-1), entropies


def _chunk(
    network: CausalLM,
    states: Tensor,
    lines: Tensor,
    targets: Tensor,
    work: PackedBatch,
    vocabulary: Axis,
) -> tuple[Tensor, Tensor]:
    sampling, logits = work.sampling, network.head(states)
    if vocabulary.size > 1 and not (sampling.truncates or sampling.penalises):
        return _from_parts(shape_logits(logits, sampling, []), lines, targets, vocabulary)
    logits = shape_logits(vocabulary.joined(logits, 1), sampling, work.histories)
    if sampling.truncates:
        cut = cut_tokens(logits, sampling)
        kept = logits.masked_fill(cut, -torch.inf)
        normaliser, chosen = kept.logsumexp(-1)[lines], logits[lines, targets]
        # A sampled token that newer weights would cut is let back in, so it stays finite.
        chosen = chosen - torch.where(cut[lines, targets], normaliser.logaddexp(chosen), normaliser)
        entropy = torch.special.entr(kept.detach().softmax(-1)).sum(-1)
    else:
        chosen, entropy = _Chosen.apply(logits, lines, targets)
    return chosen, entropy[lines]


class _Chosen(torch.autograd.Function):
    """Some of a log-softmax and its entropies, in fewer passes over the vocabulary."""

    @staticmethod
    def forward(context: Any, logits: Tensor, lines: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        shifted = logits - logits.amax(-1, keepdim=True)
        weights = shifted.exp()
        totals = weights.sum(-1)
        chosen = shifted[lines, targets] - totals.log()[lines]
        entropy = totals.log() - shifted.mul_(weights).nansum(-1) / totals
        context.save_for_backward(weights, totals, lines, targets)
        context.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(context: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        weights, totals, lines, targets = context.saved_tensors
        by_line = torch.zeros_like(totals).index_add_(0, lines, grad)
        result = weights * (-by_line / totals)[:, None]
        return result.index_put_((lines, targets), grad, accumulate=True), None, None


def _from_parts(
    logits: Tensor, lines: Tensor, targets: Tensor, vocabulary: Axis
) -> tuple[Tensor, Tensor]:
    """Each rank has some columns of the logits, and only numbers for each line travel."""
    normaliser = vocabulary.joined(logits.logsumexp(-1, keepdim=True), 1).logsumexp(-1)
    places, inside = own_tokens(targets, logits.shape[1], vocabulary)
    chosen = vocabulary.total(logits[lines, places].where(inside, 0))
    logprobs = logits.detach() - normaliser.detach()[:, None]
    entropy = vocabulary.reduce(-logprobs.exp().mul_(logprobs).nansum(-1))
    return chosen - normaliser[lines], entropy[lines]


def _histories(examples: Sequence[Example]) -> list[History]:
    return [
        History(example.tokens[:start], example.tokens[start:position])
        for example in examples
        for start, position in zip(example.turn_starts, example.positions, strict=True)
    ]
