"""Scoring rows that were sampled elsewhere. They share their prompt, as in the learner."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.prefix_tree import PrefixTree, pack
from rollbook_core.teaching import TokenScores
from rollbook_core.types import Ids, MediaItem, Row

_TREE_TOKENS = 2048  # beyond a tree's longest row
_LOGITS_AT_ONCE = 256


def score_rows(
    lm: CausalLM, rows: Sequence[Row], pictures: Sequence[MediaItem], top_k: int
) -> list[TokenScores]:
    inputs = [row.tokens[: row.spans[-1].stop - 1] for row in rows]
    found = {}
    for members in pack([inputs], lm.tree_budget(_TREE_TOKENS + max(map(len, inputs)))):
        tree = PrefixTree.of([inputs[place] for _, place in members], pictures)
        states = lm.tree_states(tree)
        for (_, place), path in zip(members, tree.paths, strict=True):
            positions = rows[place].sampled_positions
            chunks = np.split(positions, range(_LOGITS_AT_ONCE, len(positions), _LOGITS_AT_ONCE))
            found[place] = TokenScores.joined(
                [
                    _scores(lm, states[lm.tensor(path[each - 1])], rows[place].tokens[each], top_k)
                    for each in chunks
                ]
            )
    return [found[place] for place in range(len(rows))]


def _scores(lm: CausalLM, states: Tensor, targets: Ids, top_k: int) -> TokenScores:
    logprobs = lm.head(states).float().log_softmax(-1)
    chosen, top = logprobs.gather(-1, lm.tensor(targets)[:, None])[:, 0], logprobs.topk(top_k)
    return TokenScores(*(each.cpu().numpy() for each in (chosen, top.indices, top.values)))
