"""Log-probs of the trained tokens of a tree, with logits made a chunk at a time."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollbook_core.distribution import History, cut_tokens, shape_logits
from rollbook_core.network import Network
from rollbook_core.prefix_tree import PrefixTree
from rollbook_core.records import Sampling
from rollbook_learner.examples import Tree


def token_logprobs(network: Network, examples: Tree, chunk_size: int) -> tuple[Tensor, Tensor]:
    """Return the log-prob and the entropy at each trained token, example after example."""
    sampling = examples[0].sampling
    pictures = {each for example in examples for each in example.record.trajectory.pictures}
    tree = PrefixTree.of([example.tokens[:-1] for example in examples], list(pictures))
    states = network.tree_states(tree)
    targets = np.concatenate([example.tokens[example.positions] for example in examples])
    nodes = np.concatenate(
        [path[example.positions - 1] for example, path in zip(examples, tree.paths, strict=True)]
    )
    # Tokens that follow the same prefix share a site: one line of logits. Penalties also
    # depend on where the turn began.
    starts = np.concatenate([example.turn_starts for example in examples]) * sampling.penalises
    _, firsts, sites = np.unique(nodes + starts * len(tree), return_index=True, return_inverse=True)
    histories = _histories(examples) if sampling.penalises else []

    by_site = np.argsort(sites, kind="stable")
    chunks = np.split(
        by_site, np.searchsorted(sites[by_site], range(chunk_size, len(firsts), chunk_size))
    )
    results = []
    for number, members in enumerate(chunks):
        lines = firsts[number * chunk_size : (number + 1) * chunk_size]
        arguments = (
            network,
            states[network.tensor(nodes[lines])],
            network.tensor(sites[members] - number * chunk_size),
            network.tensor(targets[members]),
            sampling,
            [histories[line] for line in lines] if histories else [],
        )
        # The last chunk's backward comes first, so only the others need their logits made again.
        again = torch.is_grad_enabled() and number < len(chunks) - 1
        results.append(
            checkpoint(_chunk, *arguments, use_reentrant=False) if again else _chunk(*arguments)
        )
    restore = network.tensor(np.argsort(by_site))
    logprobs, entropies = (torch.cat(parts)[restore] for parts in zip(*results, strict=True))
    return logprobs, entropies


def _chunk(
    network: Network,
    states: Tensor,
    lines: Tensor,
    targets: Tensor,
    sampling: Sampling,
    histories: list[History],
) -> tuple[Tensor, Tensor]:
    logits = shape_logits(network.head(states), sampling, histories)
    if sampling.truncates:
        cut = cut_tokens(logits, sampling)
        kept = logits.masked_fill(cut, -torch.inf)
        normaliser, chosen = kept.logsumexp(-1)[lines], logits[lines, targets]
        # A sampled token that newer weights would cut is let back in, so it stays finite.
        chosen = chosen - torch.where(cut[lines, targets], normaliser.logaddexp(chosen), normaliser)
        entropy = torch.special.entr(kept.detach().softmax(-1)).sum(-1)
    else:
        logprobs = logits.log_softmax(-1)
        chosen = logprobs[lines, targets]
        entropy = -logprobs.detach().exp().mul_(logprobs.detach()).nansum(-1)
    return chosen, entropy[lines]


def _histories(examples: Tree) -> list[History]:
    return [
        History(example.tokens[:start], example.tokens[start:position])
        for example in examples
        for start, position in zip(example.turn_starts, example.positions, strict=True)
    ]
