"""The one pruned computation, which sampling, the policy and the reference all use.

`glimpse` runs the glimpse tokens after each prompt, and gives a logit for each image token.
`pruned` runs replies after the tokens that were kept. A prompt's own tokens see the whole image up
to `reduce_layer`, and only the kept tokens after it. A reply never sees a pruned token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollbook_core.errors import ModelError
from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.lora import adapters_off
from rollbook_core.models.prefix_tree import PrefixTree
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import family_of
from rollbook_core.models.vision.images import Read
from rollbook_core.types import Floats, Ids, MediaItem
from rollbook_glimpse.design import predictor_config_for, saved_folder
from rollbook_glimpse.embedder import GlimpseEmbedder
from rollbook_glimpse.layerwise import (
    ContinuationForward,
    ContinuationTree,
    LayerwiseForward,
    PromptForward,
)
from rollbook_glimpse.masks import Prompt
from rollbook_glimpse.predictor import Predictor
from rollbook_glimpse.settings import glimpse_of


@dataclass(frozen=True, eq=False, kw_only=True)
class PrunedTree(PrefixTree):
    """The tree of what is left of some rows, with what it takes to compute it."""

    prompts: Sequence[Prompt]
    continuation: ContinuationTree


class GlimpseOutput(NamedTuple):
    logits: list[Tensor]  # for each prompt, [supervised heads, image tokens]
    states: list[Tensor]  # for each answer, those that predict its tokens


class PrunedCausalLM(CausalLM):
    """The predictor always reads the model beneath any adapter, as that is what it was fit to."""

    embedder: GlimpseEmbedder

    def __init__(
        self, model: PreTrainedModel, embedder: GlimpseEmbedder, predictor: Predictor
    ) -> None:
        super().__init__(model, embedder)
        self.predictor, self.predictor_config = (
            predictor.to(self.device),
            predictor.predictor_config,
        )
        slides = "sliding_attention" in (getattr(self.config, "layer_types", None) or ())
        if slides or not (self.takes_callback and self._has_separate_head):
            raise ModelError("model.glimpse needs a decoder with full attention in every layer.")

    @classmethod
    def from_model(
        cls,
        model: PreTrainedModel,
        folder: Path,
        settings: ModelSettings,
        read: Read,
        saved: Path | None = None,
    ) -> Self:
        """Give the model from `folder` the `saved` predictor, else the one that `settings` say."""
        family = family_of(folder)
        glimpse = glimpse_of(settings)
        predictor = Predictor(predictor_config := predictor_config_for(glimpse, family))
        if start := saved or saved_folder(glimpse):
            predictor.load(start)
        assert family is not None
        embedder = GlimpseEmbedder(family, read, settings.feature_cache_gib, predictor_config)
        return cls(model, embedder, predictor)

    def prompt(self, tokens: Ids, pictures: Sequence[MediaItem]) -> Prompt:
        return Prompt.of(tokens, pictures, self.embedder.family)

    def tree_states(self, tree: PrefixTree) -> Tensor:
        if isinstance(tree, PrunedTree):
            return self.pruned(PromptForward(self, tree.prompts), tree.continuation).states
        return super().tree_states(tree)

    def pruned(
        self, prompt_pass: PromptForward, continuation: ContinuationTree
    ) -> LayerwiseForward:
        """Return the continuation's last states, and its keys and values in every layer."""
        replies = ContinuationForward(prompt_pass, continuation, self._embed)
        split = self.predictor_config.reduce_layer + 1
        for layer in range(split):
            replies.run_layer(layer)
        forward = replies.with_survivors()
        for layer in range(split, self.predictor_config.sizes.layers):
            forward.run_layer(layer)
        forward.states = self._decoder.norm(forward.states)
        return forward

    def glimpse(
        self,
        prompt_pass: PromptForward,
        answers: Sequence[Ids] = (),
        dropout_mask: Tensor | None = None,
    ) -> GlimpseOutput:
        """Run glimpse tokens after each prompt, and any answers after those, with nothing pruned.

        `dropout_mask` scales each prompt's [le_layers, le_length, width] glimpse tokens.
        """
        predictor_config, prompts = self.predictor_config, prompt_pass.prompts
        length = predictor_config.design.le_length
        fed = [answer[:-1] for answer in answers] or [np.zeros(0, np.int64)] * len(prompts)
        tails = [(number, np.pad(ids, (length, 0))) for number, ids in enumerate(fed)]
        continuation = ContinuationTree.of([prompt.survivors(None) for prompt in prompts], tails)
        tail = ContinuationForward(prompt_pass, continuation, self._embed)
        paths = list(zip(prompts, continuation.tree.paths, strict=True))
        rows = [np.searchsorted(tail.new, path[len(each.tokens) :]) for each, path in paths]
        glimpses = self.tensor(np.concatenate([own[:length] for own in rows]))
        forward = tail.forward
        with self._in_float32():
            tokens = self.predictor.embeddings().expand(len(prompts), -1, -1, -1)
        if dropout_mask is not None:
            tokens = tokens * dropout_mask
        tokens = tokens.transpose(0, 1).flatten(1, 2)
        by_layer = dict(
            zip(predictor_config.le_layers, tokens.to(forward.states.dtype), strict=True)
        )
        forward.states = forward.states.index_fill(0, glimpses, 0)
        depth = (
            predictor_config.sizes.layers if answers else max(predictor_config.selected_layers) + 1
        )
        for layer in range(depth):
            if layer in by_layer:
                added = by_layer[layer].to(forward.states)
                forward.states = forward.states.index_add(0, glimpses, added)
            tail.run_layer(layer, keep_queries=layer in predictor_config.selected_layers)
        logits = [
            self._logits(prompt, forward, own[length - 1], path[: len(prompt.tokens) + length])
            for (prompt, path), own in zip(paths, rows, strict=True)
        ]
        states = self._decoder.norm(forward.states)
        return GlimpseOutput(logits, [states[own[length - 1 :]] for own in rows] if answers else [])

    @torch.no_grad()
    def keep_probs(self, prompts: Sequence[Prompt]) -> tuple[list[Floats], PromptForward | None]:
        """Return each image token's keep probability, and the prompts' pass if it can go on."""
        with adapters_off(self.model) as has_adapter:
            prompt_pass = PromptForward(self, prompts)
            logits = self.glimpse(prompt_pass).logits
        keep_probs = [each[-1].sigmoid().cpu().numpy() for each in logits]
        return keep_probs, None if has_adapter else prompt_pass

    @torch.no_grad()
    def score(self, tokens: Ids, pictures: Sequence[MediaItem] = ()) -> Floats:
        """An image token scores its keep probability, so that probes check the predictor."""
        scores, prompt = super().score(tokens, pictures), self.prompt(tokens, pictures)
        if prompt.images:
            [keep_probs], _ = self.keep_probs([prompt])
            scores[prompt.image_positions - 1] = np.log(keep_probs.clip(min=1e-30))
        return scores

    def _logits(self, prompt: Prompt, forward: LayerwiseForward, row: int, visible: Ids) -> Tensor:
        """`row` is that of the last glimpse token, which sees the `visible` nodes."""
        if not prompt.images:
            return torch.zeros((1, 0), device=self.device)
        with self._in_float32():
            by_head = []
            for layer in self.predictor_config.selected_layers:
                keys = forward.entries[layer][0][:, self.tensor(visible)].float()
                query = forward.queries[layer][:, row].float().unflatten(0, (len(keys), -1))
                by_head.append((query @ keys.mT).flatten(0, 1))
            scores = torch.cat(by_head)
            scores = (
                scores
                if self.predictor_config.design.use_attention_logits
                else scores.log_softmax(1)
            )
            images = [self.embedder.image_features(self.model, *each) for each in prompt.images]
            counts = [len(image.cells) for image in images]
            maps = scores.T[self.tensor(prompt.image_positions)].split(counts)
            return torch.cat(list(map(self.predictor.attn_fuser, maps, images)), 1)

    def _embed(self, tokens: Ids) -> Tensor:
        embeddings: Tensor = self.model.get_input_embeddings()(self.tensor(tokens))
        return embeddings

    def _in_float32(self) -> torch.autocast:
        return torch.autocast(self.device.type, enabled=False)
