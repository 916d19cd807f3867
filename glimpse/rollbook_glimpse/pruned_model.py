"""The one pruned computation, which sampling, the policy and the reference all use."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rollbook_core.errors import ModelError
from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.lora import adapters_off
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_core.models.vision.images import Read
from rollbook_core.types import Floats, Ids, MediaItem
from rollbook_glimpse.design import blueprint_for, saved_folder
from rollbook_glimpse.embedder import GlimpseEmbedder
from rollbook_glimpse.passes import Continuation, Opening, Sequel, Walk
from rollbook_glimpse.predictor import Predictor
from rollbook_glimpse.selection import Prompt
from rollbook_glimpse.settings import glimpse_of


@dataclass(frozen=True, eq=False, kw_only=True)
class PrunedTree(PrefixTree):
    """The tree of what is left of some rows, with what it takes to compute it."""

    prompts: Sequence[Prompt]
    sequel: Sequel


class Glimpsed(NamedTuple):
    logits: list[Tensor]  # for each prompt, [supervised heads, image tokens]
    states: list[Tensor]  # for each answer, those that predict its tokens


class GlimpseNetwork(CausalLM):
    """The predictor always reads the model beneath any adapter, as that is what it was fit to."""

    embedder: GlimpseEmbedder

    def __init__(self, model: Any, embedder: GlimpseEmbedder, predictor: Predictor) -> None:
        super().__init__(model, embedder)
        self.predictor, self.blueprint = predictor.to(self.device), predictor.blueprint
        slides = "sliding_attention" in (getattr(self.config, "layer_types", None) or ())
        if slides or not (self.takes_callback and self._splits):
            raise ModelError("model.glimpse needs a decoder with full attention in every layer.")

    @classmethod
    def around(
        cls,
        model: Any,
        folder: Path,
        settings: ModelSettings,
        read: Read,
        saved: Path | None = None,
    ) -> Self:
        """Give the model from `folder` the `saved` predictor, else the one that `settings` say."""
        family = family_of(folder)
        glimpse = glimpse_of(settings)
        predictor = Predictor(blueprint := blueprint_for(glimpse, family))
        if start := saved or saved_folder(glimpse):
            predictor.load(start)
        assert family is not None
        embedder = GlimpseEmbedder(family, read, settings.feature_cache_gib, blueprint)
        return cls(model, embedder, predictor)

    def prompt(self, tokens: Ids, pictures: Sequence[MediaItem]) -> Prompt:
        return Prompt.of(tokens, pictures, self.embedder.family)

    def tree_states(self, tree: PrefixTree) -> Tensor:
        if isinstance(tree, PrunedTree):
            return self.pruned(Opening(self, tree.prompts), tree.sequel).states
        return super().tree_states(tree)

    def pruned(self, opening: Opening, sequel: Sequel) -> Walk:
        """Return the sequel's last states, and its keys and values in every layer."""
        replies, split = Continuation(opening, sequel, self._embed), self.blueprint.reduce_layer + 1
        for layer in range(split):
            replies.through(layer)
        walk = replies.with_survivors()
        for layer in range(split, self.blueprint.sizes.layers):
            walk.through(layer)
        walk.states = self._decoder.norm(walk.states)
        return walk

    def glimpse(
        self, opening: Opening, answers: Sequence[Ids] = (), noise: Tensor | None = None
    ) -> Glimpsed:
        """Run glimpse tokens after each prompt, and any answers after those, with nothing pruned.

        `noise` is dropout's factor for each prompt's [le_layers, le_length, width] tokens.
        """
        plan, prompts = self.blueprint, opening.prompts
        length = plan.design.le_length
        fed = [answer[:-1] for answer in answers] or [np.zeros(0, np.int64)] * len(prompts)
        tails = [(number, np.pad(ids, (length, 0))) for number, ids in enumerate(fed)]
        sequel = Sequel.of([prompt.survivors(None) for prompt in prompts], tails)
        tail = Continuation(opening, sequel, self._embed)
        paths = list(zip(prompts, sequel.tree.paths, strict=True))
        lines = [np.searchsorted(tail.new, path[len(each.tokens) :]) for each, path in paths]
        glimpses, walk = self.tensor(np.concatenate([own[:length] for own in lines])), tail.walk
        with self._in_float32():
            tokens = self.predictor.embeddings().expand(len(prompts), -1, -1, -1)
        tokens = (tokens if noise is None else tokens * noise).transpose(0, 1).flatten(1, 2)
        by_layer = dict(zip(plan.le_layers, tokens.to(walk.states.dtype), strict=True))
        walk.states = walk.states.index_fill(0, glimpses, 0)
        for layer in range(plan.sizes.layers if answers else max(plan.selected_layers) + 1):
            if layer in by_layer:
                walk.states = walk.states.index_add(0, glimpses, by_layer[layer].to(walk.states))
            tail.through(layer, watch=layer in plan.selected_layers)
        logits = [
            self._logits(prompt, walk, own[length - 1], path[: len(prompt.tokens) + length])
            for (prompt, path), own in zip(paths, lines, strict=True)
        ]
        states = self._decoder.norm(walk.states)
        return Glimpsed(logits, [states[own[length - 1 :]] for own in lines] if answers else [])

    @torch.no_grad()
    def chances(self, prompts: Sequence[Prompt]) -> tuple[list[Floats], Opening | None]:
        """Return each image token's chance of being needed, and the opening if it can go on."""
        with adapters_off(self.model) as has_adapter:
            opening = Opening(self, prompts)
            logits = self.glimpse(opening).logits
        chances = [each[-1].sigmoid().cpu().numpy() for each in logits]
        return chances, None if has_adapter else opening

    @torch.no_grad()
    def score(self, tokens: Ids, pictures: Sequence[MediaItem] = ()) -> Floats:
        """An image token scores its chance of being kept, so that probes check the predictor."""
        scores, prompt = super().score(tokens, pictures), self.prompt(tokens, pictures)
        if prompt.images:
            [chances], _ = self.chances([prompt])
            scores[prompt.places - 1] = np.log(chances.clip(min=1e-30))
        return scores

    def _logits(self, prompt: Prompt, walk: Walk, line: int, visible: Ids) -> Tensor:
        """`line` is that of the last glimpse token, which sees the `visible` nodes."""
        if not prompt.images:
            return torch.zeros((1, 0), device=self.device)
        with self._in_float32():
            by_head = []
            for layer in self.blueprint.selected_layers:
                keys = walk.entries[layer][0][:, self.tensor(visible)].float()
                query = walk.queries[layer][:, line].float().unflatten(0, (len(keys), -1))
                by_head.append((query @ keys.mT).flatten(0, 1))
            scores = torch.cat(by_head)
            scores = scores if self.blueprint.design.use_attention_logits else scores.log_softmax(1)
            views = [self.embedder.view(self.model, *image) for image in prompt.images]
            maps = scores.T[self.tensor(prompt.places)].split([len(v.cells) for v in views])
            return torch.cat(list(map(self.predictor.attn_fuser, maps, views)), 1)

    def _embed(self, tokens: Ids) -> Tensor:
        embeddings: Tensor = self.model.get_input_embeddings()(self.tensor(tokens))
        return embeddings

    def _in_float32(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=False)
