"""Log-probs of the trained tokens in a prefix tree, with logits made a chunk at a time.

Logits are the largest tensor of a step, at tokens × vocabulary. So they are made only at nodes that
predict a trained token, once for all the tokens that are drawn from the same distribution, and in
chunks of `loss_seq_chunk_size` rows. Each chunk is reduced to log-probs and entropies at once, and
its logits are dropped. The backward pass then gets by without them in one of two ways:

- Usually the chunk is checkpointed, and its logits are made again.
- If the head is frozen, as under LoRA, the gradient of each log-prob with respect to its hidden
  state is taken straight away. It is as small as the state, and the logits are made only once.
  That is not done where several tokens are scored in each place.

Below, `rows` gives each token's row in a chunk's logits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.distribution import History, cut_tokens, keep_allowed, shape_logits
from rollbook_core.models.kernels import compiled
from rollbook_core.models.kernels.compiled.layers import scaled_exp, softmax_sums
from rollbook_core.models.prefix_tree import Indices, PrefixTree
from rollbook_core.models.vision.placeholders import to_model_ids
from rollbook_core.types import PLAIN, Experts, Ids, MediaItem, Sampling
from rollbook_learner.parallel.collectives import ParallelGroup
from rollbook_learner.parallel.tensor import local_token_ids

if TYPE_CHECKING:
    from rollbook_learner.examples import Example

UNSPLIT = ParallelGroup()
CHUNK_ON_A_CPU = 128  # with fewer rows the head waits for its weights, and with more for its logits


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """A tree, and the tokens to score in it. Other fields have an entry for each of those."""

    tree: PrefixTree
    sampling: Sampling
    nodes: Indices  # that predict them
    targets: Ids
    logit_keys: Indices  # equal for tokens that are drawn from the same row of logits
    histories: list[History] = field(default_factory=list)
    is_filler: bool = False  # run only because the other ranks have work
    experts: Sequence[Experts | None] = ()  # to replay, for each of the tree's paths
    width: int = 1  # how many targets in a row belong to each trained token
    masks: Sequence[bytes | None] = ()  # the tokens that a grammar allowed

    @classmethod
    def of(cls, examples: "Sequence[Example]") -> Self:
        sampling = examples[0].sampling
        pictures = {each for example in examples for each in example.record.trajectory.pictures}
        tree = PrefixTree.of([example.prefix_keys for example in examples], list(pictures))
        for example, path in zip(examples, tree.paths, strict=True):
            tree.tokens[path] = example.tokens[:-1]
        targets = np.concatenate([example.targets for example in examples])
        width = targets.shape[1]
        pairs = zip(examples, tree.paths, strict=True)
        nodes = np.concatenate([path[example.positions - 1] for example, path in pairs])
        nodes, experts = nodes.repeat(width), [example.experts for example in examples]
        batch = cls(tree, sampling, nodes, targets.ravel(), nodes, experts=experts, width=width)
        if any(example.masks for example in examples):
            masks = _masks(examples, width)
            numbers = {mask: number for number, mask in enumerate(dict.fromkeys(masks))}
            batch = replace(batch.keyed_by([numbers[mask] for mask in masks]), masks=masks)
        if sampling.penalises:  # which depend on where the turn began
            starts = np.concatenate([example.turn_starts for example in examples]).repeat(width)
            batch = replace(batch.keyed_by(starts), histories=_histories(examples, width))
        return batch

    def keyed_by(self, values: Sequence[int] | Indices) -> Self:
        """Let tokens share a row of logits only if they also have the same value."""
        keys = self.logit_keys + np.asarray(values) * (self.logit_keys.max() + 1)
        return replace(self, logit_keys=np.unique(keys, return_inverse=True)[1])

    @classmethod
    def over(cls, tokens: Ids, pictures: Sequence[MediaItem] = ()) -> Self:
        """Score all of `tokens[1:]`, plainly."""
        nodes, tree = np.arange(len(tokens) - 1), PrefixTree.of([tokens[:-1]], pictures)
        return cls(tree, PLAIN, nodes, to_model_ids(tokens, pictures)[1:], nodes)

    def select(self, indices: Indices) -> Self:
        return replace(
            self,
            nodes=self.nodes[indices],
            targets=self.targets[indices],
            logit_keys=self.logit_keys[indices],
            histories=[self.histories[index] for index in indices] if self.histories else [],
            masks=[self.masks[index] for index in indices] if self.masks else (),
        )


FILLER = replace(PackedBatch.over(np.array([5, 6, 7])), is_filler=True)


def token_logprobs(
    lm: CausalLM,
    batch: PackedBatch,
    states: Tensor,
    chunk_size: int,
    vocab_group: ParallelGroup = UNSPLIT,
    *,
    head_is_frozen: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the log-prob and the entropy at each of a batch's tokens, from its tree's states."""
    eager_gradient = head_is_frozen and states.requires_grad and batch.width == 1
    keys = batch.logit_keys
    if eager_gradient:  # which needs a row of logits for each different target
        keys = keys * (int(batch.targets.max()) + 1) + batch.targets
        if lm.device.type == "cpu":
            chunk_size = min(chunk_size, CHUNK_ON_A_CPU)
    _, first_tokens, row_of_token = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(row_of_token, kind="stable")
    later_starts = range(chunk_size, len(first_tokens), chunk_size)
    token_chunks = np.split(order, np.searchsorted(row_of_token[order], later_starts))
    state_chunks = states[lm.tensor(batch.nodes[first_tokens])].split(chunk_size)
    results = []
    for number, (tokens, chunk_states) in enumerate(zip(token_chunks, state_chunks, strict=True)):
        start = number * chunk_size
        chunk = batch.select(first_tokens[start : start + chunk_size])
        rows, targets = lm.tensor(row_of_token[tokens] - start), lm.tensor(batch.targets[tokens])
        arguments = lm, chunk_states, rows, targets, chunk, vocab_group
        if eager_gradient:
            logprobs, entropies = _chunk_with_eager_gradient(lm, chunk_states, chunk)
            results.append((logprobs[rows], entropies[rows]))
        # The last chunk's backward comes first, so only the others need their logits made again.
        elif torch.is_grad_enabled() and number < len(token_chunks) - 1:
            results.append(checkpoint(_chunk_logprobs, *arguments, use_reentrant=False))
        else:
            results.append(_chunk_logprobs(*arguments))
    restore = lm.tensor(np.argsort(order))
    logprobs, entropies = (torch.cat(parts)[restore] for parts in zip(*results, strict=True))
    return logprobs, entropies


def _chunk_with_eager_gradient(
    lm: CausalLM, states: Tensor, batch: PackedBatch
) -> tuple[Tensor, Tensor]:
    """Differentiate each row now, so that its logits need be neither kept nor made again."""
    detached = states.detach().requires_grad_()
    rows = torch.arange(len(states), device=states.device)
    logprobs, entropies = _chunk_logprobs(
        lm, detached, rows, lm.tensor(batch.targets), batch, UNSPLIT
    )
    with torch.autocast(states.device.type, enabled=False):
        [gradients] = torch.autograd.grad(logprobs.sum(), detached)
    # The second term is zero, and has that gradient.
    return logprobs.detach() + ((states - states.detach()) * gradients).sum(-1), entropies


def _chunk_logprobs(
    lm: CausalLM,
    states: Tensor,
    rows: Tensor,
    targets: Tensor,
    batch: PackedBatch,
    vocab_group: ParallelGroup,
) -> tuple[Tensor, Tensor]:
    sampling, logits = batch.sampling, lm.head(states)
    if vocab_group.size > 1 and not (sampling.truncates or sampling.penalises or batch.masks):
        return _vocab_parallel_logprobs(
            shape_logits(logits, sampling, []), rows, targets, vocab_group
        )
    logits = shape_logits(vocab_group.all_gather(logits, 1), sampling, batch.histories)
    if batch.masks:
        logits = keep_allowed(logits, batch.masks)
    if sampling.truncates:
        cut = cut_tokens(logits, sampling)
        kept = logits.masked_fill(cut, -torch.inf)
        normaliser, chosen = kept.logsumexp(-1)[rows], logits[rows, targets]
        # A sampled token that newer weights would cut is let back in, so it stays finite.
        chosen = chosen - torch.where(cut[rows, targets], normaliser.logaddexp(chosen), normaliser)
        entropy = torch.special.entr(kept.detach().softmax(-1)).sum(-1)
    else:
        fused = _CompiledLogprobs if compiled.takes(logits) else _FusedLogprobs
        chosen, entropy = fused.apply(logits, rows, targets)
    return chosen, entropy[rows]


class _FusedLogprobs(torch.autograd.Function):
    """Some of a log-softmax and its entropies, in fewer passes over the vocabulary."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        shifted = logits - logits.amax(-1, keepdim=True)
        weights = shifted.exp()
        totals = weights.sum(-1)
        chosen = shifted[rows, targets] - totals.log()[rows]
        entropy = totals.log() - shifted.mul_(weights).nansum(-1) / totals
        ctx.save_for_backward(weights, totals, rows, targets)
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        weights, totals, rows, targets = ctx.saved_tensors
        by_row = torch.zeros_like(totals).index_add_(0, rows, grad)
        result = weights * (-by_row / totals)[:, None]
        return result.index_put_((rows, targets), grad, accumulate=True), None, None


class _CompiledLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        best, log_totals, entropy = (each.clone() for each in softmax_sums(logits))
        ctx.save_for_backward(logits, best, log_totals, rows, targets)
        ctx.mark_non_differentiable(entropy)
        return logits[rows, targets] - best[rows] - log_totals[rows], entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        logits, best, log_totals, rows, targets = ctx.saved_tensors
        by_row = torch.zeros_like(best).index_add_(0, rows, grad)
        result = scaled_exp(logits, best, -by_row / log_totals.exp())
        return result.index_put_((rows, targets), grad, accumulate=True), None, None


def _vocab_parallel_logprobs(
    logits: Tensor, rows: Tensor, targets: Tensor, vocab_group: ParallelGroup
) -> tuple[Tensor, Tensor]:
    """Each rank has some columns of the logits, and only a few numbers for each row travel."""
    normaliser = vocab_group.all_gather(logits.logsumexp(-1, keepdim=True), 1).logsumexp(-1)
    indices, inside = local_token_ids(targets, logits.shape[1], vocab_group)
    chosen = vocab_group.all_reduce(logits[rows, indices].where(inside, 0))
    logprobs = logits.detach() - normaliser.detach()[:, None]
    entropy = vocab_group.all_reduce_in_place(-logprobs.exp().mul_(logprobs).nansum(-1))
    return chosen - normaliser[rows], entropy[rows]


def _masks(examples: "Sequence[Example]", width: int) -> list[bytes | None]:
    return [
        mask
        for example in examples
        for mask in example.masks or [None] * len(example.positions)
        for _ in range(width)
    ]


def _histories(examples: "Sequence[Example]", width: int) -> list[History]:
    return [
        History(example.tokens[:start], example.tokens[start:position])
        for example in examples
        for start, position in zip(example.turn_starts, example.positions, strict=True)
        for _ in range(width)
    ]
