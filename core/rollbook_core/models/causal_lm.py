"""Loading a Transformers model, and running it on prefix trees.

`CausalLM` splits the model into a body, which makes hidden states, and a head, which makes logits
from only those states that the caller asks for. Not every architecture allows that split, or lets
sequences share a prefix. So each is tried on a few tokens at the start, in fast_paths.py. A model
that fails is run in the plain way, and the user is told.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import transformers
from numpy.typing import ArrayLike
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from rollbook_core.errors import ModelError, first_line
from rollbook_core.models import fast_paths as checks
from rollbook_core.models.experts import count_experts
from rollbook_core.models.fast_paths import (
    CHUNKED_LOGITS,
    EAGER_BLOCKS,
    PREFIX_SHARING,
    RECURRENT_TREES,
    SHORT_ROPE,
    SLIDING_ATTENTION,
    TREE_ATTENTION,
    announce,
    why_not,
)
from rollbook_core.models.hub import is_saved_in_bfloat16
from rollbook_core.models.kernels import attention, cpu_linear, eager, long_rope, recurrent
from rollbook_core.models.layers import text_decoder
from rollbook_core.models.prefix_tree import Indices, PrefixTree
from rollbook_core.models.vision.embedder import ModelInputs, VisionEmbedder
from rollbook_core.models.vision.families import BY_MODEL_TYPE
from rollbook_core.models.vision.placeholders import to_model_ids
from rollbook_core.types import Floats, Ids, MediaItem

if TYPE_CHECKING:
    from rollbook_core.models.settings import ModelSettings

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba", "hybrid", "hybrid_sliding"}
_OTHER_KNOWN_LAYERS = {"mlp", "moe"}
_WINDOW_KEYS = ("sliding_window", "window_size", "attention_chunk_size")


def pick_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_dtype(settings: "ModelSettings", device: torch.device) -> torch.dtype:
    on_gpu = settings.torch_dtype == "auto" and device.type == "cuda"
    return torch.bfloat16 if on_gpu or settings.torch_dtype == "bfloat16" else torch.float32


def load_config(folder: Path, settings: "ModelSettings") -> PreTrainedConfig:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with _explaining_errors(settings):
        remote = settings.trust_remote_code
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote)
    if not settings.slide_window:
        return config
    from rollbook_core.models.settings import with_window  # which needs pydantic

    return with_window(config, settings.sliding_window_length)


def model_class(
    model_type: str, text_part: bool = False
) -> "type[transformers.AutoModelForCausalLM]":
    """Of some multimodal models, Transformers' causal LM is only the text part."""
    from transformers.models.auto import modeling_auto as auto

    if model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        is_whole = model_type in BY_MODEL_TYPE and not text_part
    else:
        is_whole = model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if is_whole:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def may_change_its_weights(config: PreTrainedConfig, settings: "ModelSettings") -> bool:
    """Of Transformers' own models only RWKV does, in its first pass. A copy would miss that."""
    has_own_code = settings.trust_remote_code and hasattr(config, "auto_map")
    return config.model_type == "rwkv" or has_own_code


def load_model(
    folder: Path,
    settings: "ModelSettings",
    dtype: torch.dtype,
    device: torch.device,
    *,
    frozen: bool = False,
) -> PreTrainedModel:
    """Load a model with dropout off, refusing one whose files leave any weight random.

    On an x86 CPU, a `frozen` one's bfloat16 linear layers stay in their files, even for float32.
    """
    config = load_config(folder, settings)
    kind = model_class(config.model_type, settings.text_part)
    options = {"trust_remote_code": settings.trust_remote_code, "output_loading_info": True}
    with _explaining_errors(settings):
        may_map = frozen and dtype == torch.float32 and device.type == "cpu"
        may_map = may_map and not may_change_its_weights(config, settings)
        maps = may_map and cpu_linear.has_onednn() and is_saved_in_bfloat16(folder)
        with cpu_linear.linears_built_in(torch.bfloat16) if maps else nullcontext():
            model, report = kind.from_pretrained(folder, config=config, dtype=dtype, **options)
    if maps:
        cpu_linear.widen_linears(model, model.get_output_embeddings())
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"model.name: {folder} lacks {len(missing)} weights, as {missing[0]}.")
    # Rollbook never reads it, and Transformers refuses to save some that it will load.
    model.generation_config = transformers.GenerationConfig()
    return model.to(device).eval()


@contextmanager
def _explaining_errors(settings: "ModelSettings") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(
            f"model.name: cannot load {settings.name} as a causal language model: "
            f"{first_line(error)}"
        ) from error


class CausalLM:
    """A model, with its vision embedder if it has one."""

    def __init__(
        self,
        model: PreTrainedModel,
        embedder: VisionEmbedder | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.model, self.embedder = model, embedder
        self._decoder = text_decoder(model)
        self.device: torch.device = device or model.device
        self.config = model.config.get_text_config()
        sizes = [getattr(self.config, key, None) for key in _WINDOW_KEYS]
        self._window = min((size for size in sizes if isinstance(size, int) and size), default=None)
        self._two_way_layers = embedder.family.two_way_layers if embedder else ()
        self._reasons: dict[str, str | None] = {}
        self.is_recurrent, self.has_attention = False, True
        self.rope = long_rope.LongRope()
        long_rope.fix_dynamic_scaling(self._decoder)
        self._detect_capabilities()
        self._follow_rope_switch()
        if self._two_way_layers and not (self.calls_back and self._shares_long_rows):
            raise ModelError("model.name: pictures that attend both ways need tree attention.")
        if embedder:
            embedder.family.speed_up_encoder(model)

    @property
    def fast_paths(self) -> dict[str, str | None]:
        """Each path that has been tried: None if it is on, and otherwise why it is off."""
        return dict(self._reasons)

    @property
    def takes_callback(self) -> bool:
        """Whether its layers leave attention to an `attention.Attend`."""
        return self.is_on(TREE_ATTENTION)

    @property
    def calls_back(self) -> bool:
        """Whether all mixing of tokens is left to us, be it by SDPA, its own code or a state."""
        if not self.has_attention:
            return self.is_on(RECURRENT_TREES)
        return self.takes_callback or self.is_on(EAGER_BLOCKS)

    @property
    def _shares_long_rows(self) -> bool:
        return self.tree_budget(sys.maxsize) == sys.maxsize

    @property
    def _has_separate_head(self) -> bool:
        return self.is_on(CHUNKED_LOGITS)

    def is_on(self, path: str) -> bool:
        return path in self._reasons and self._reasons[path] is None

    def decide(self, path: str, why_off: str | None) -> bool:
        """Record whether a fast path is on, tell the user if it is not, and return which."""
        self._reasons[path] = why_off
        if why_off is not None:
            announce(self.model.config.model_type, path, why_off)
        return why_off is None

    def tree_budget(self, wanted: int) -> int:
        """Return how many nodes a forked tree may have; 0 if sequences must be run apart."""
        if not self.is_on(PREFIX_SHARING):
            return 0
        # Our mask replaces the model's, so a window that no layer names must not come to act.
        return min(wanted, self._window) if self._hides_window and self._window else wanted

    @property
    def _hides_window(self) -> bool:
        return self._reasons.get(SLIDING_ATTENTION) is not None

    def body(self, tokens: Tensor | None, **arguments: object) -> tuple[Tensor, ModelOutput]:
        """Return the states that `head` turns into logits, and the model's whole output."""
        if self._has_separate_head:
            output = self._decoder(input_ids=tokens, **arguments)
            return output.last_hidden_state, output
        output = self.model(input_ids=tokens, **arguments)
        return output.logits, output

    def head(self, states: Tensor) -> Tensor:
        if not self._has_separate_head:
            return states
        head = self.model.get_output_embeddings()
        if states.itemsize > head.weight.itemsize:  # Mamba's are float32 in any model
            states = states.to(head.weight.dtype)
        logits: Tensor = head(states)
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        factor = getattr(self.config, "logit_scale", None) or 1
        divisor = getattr(self.config, "logits_scaling", None) or 1
        scale = factor / divisor
        return logits if scale == 1 else logits * scale

    def inputs(self, tree: PrefixTree, nodes: Indices) -> ModelInputs:
        """Return `body`'s arguments for [rows, length] nodes of a tree."""
        if self.embedder and tree.pictures:
            inputs = self.embedder.inputs(self.model, tree, nodes)
        else:
            tokens, positions = self.tensor(tree.tokens[nodes]), self.tensor(tree.positions[nodes])
            inputs = {"tokens": tokens, "position_ids": positions}
        if tree.depth > self.rope.switch:
            marks = self.tensor(self.rope.marks(tree)[nodes])
            inputs["position_ids"] = inputs["position_ids"] + marks
        return inputs

    def shift_after(self, tokens: Ids, pictures: Sequence[MediaItem]) -> int:
        """Return what to add to a later token's index to get its position id."""
        return self.embedder.shift_after(tokens, pictures) if self.embedder and pictures else 0

    def tree_states(self, tree: PrefixTree) -> Tensor:
        """Return [nodes, width] states, each as if the tokens up to it had been run alone."""
        wanted = None
        if 0 < self.rope.switch < tree.depth:
            tree, wanted = self.rope.split(tree)
        states = self.states_from(self.inputs(tree, np.arange(len(tree))[None]), tree)
        return states if wanted is None else states[self.tensor(wanted)]

    def states_from(self, inputs: ModelInputs, tree: PrefixTree) -> Tensor:
        """Return a tree's states from `inputs`, by the best attention that the model allows."""
        if self.calls_back and not (self._hides_window and tree.depth > (self._window or 0)):
            recur = recurrent.TreeRecurrence(tree, self.device) if self.is_recurrent else None
            return self.attended_states(inputs, self.tree_attention(tree), recur)
        if not tree.is_chain:
            inputs["attention_mask"] = self._tree_mask(tree)
        elif not tree.pictures:
            del inputs["position_ids"]  # some architectures take none
        return self.body(**inputs, use_cache=False)[0][0]

    def tree_attention(self, tree: PrefixTree, nodes: Indices | None = None) -> attention.Attend:
        """Return the attention of these nodes, by default all, over the tree."""
        return attention.TreeAttention(tree, self.device, nodes, self._two_way_layers)

    def attended_states(
        self, inputs: ModelInputs, attend: attention.Attend, recur: recurrent.Recur | None = None
    ) -> Tensor:
        """Run one flat row, with `attend` in place of the model's attention.

        Layers with a recurrent state call `recur`. Without it, they take the row for one sequence.
        """
        # Any 4-D mask stops the model from building its own.
        unused = torch.zeros((1, 1, 1, 1), dtype=self.model.dtype, device=self.device)
        inputs = inputs | {"attention_mask": unused, "rollbook_attention": attend}
        if self.is_recurrent:
            inputs |= recurrent.as_argument(self._decoder, recur or recurrent.as_one_sequence)
        return self.body(**inputs, use_cache=False)[0][0]

    @torch.no_grad()
    def score(self, tokens: Ids, pictures: Sequence[MediaItem] = ()) -> Floats:
        """Return the plain log-probs of `tokens[1:]`."""
        logits = self.head(self.tree_states(PrefixTree.of([tokens[:-1]], pictures))).float()
        targets = self.tensor(to_model_ids(tokens, pictures)[1:])
        chosen = logits.log_softmax(-1).gather(-1, targets[:, None])
        return chosen[:, 0].cpu().numpy()

    def tensor(self, indices: ArrayLike) -> Tensor:
        return torch.tensor(indices, dtype=torch.long, device=self.device)

    def _detect_capabilities(self) -> None:
        """A path is on while it is tried, so that its check runs the code that will be used."""
        self._reasons[CHUNKED_LOGITS] = None
        self.decide(CHUNKED_LOGITS, why_not(checks.head_runs_alone, self))
        if not self._try_recurrence():
            self.decide(PREFIX_SHARING, "its layers carry a state from token to token")
            return
        if self.has_attention:
            self._try_attention(TREE_ATTENTION, "sdpa", attention.NAME, checks.layers_call_back)
        if not self.calls_back and self.model.config._attn_implementation != "sdpa":
            self._try_attention(EAGER_BLOCKS, "eager", eager.NAME, checks.blocks_change_nothing)
        if self.calls_back:
            reason = None if self.has_attention else why_not(checks.branches_stay_apart, self)
        elif self.is_recurrent:
            reason = "that needs tree attention"
        else:  # a plain mask may still do
            reason = why_not(checks.positions_are_taken, self)
            reason = reason or why_not(checks.branches_stay_apart, self)
        context = getattr(self.config, "max_position_embeddings", None) or sys.maxsize
        if self.decide(PREFIX_SHARING, reason) and self._window and self._window < context:
            self.decide(SLIDING_ATTENTION, why_not(checks.layers_name_their_window, self))

    def _try_recurrence(self) -> bool:
        """Return whether every layer mixes tokens either by attention or by a state we can fork."""
        layers = set(getattr(self.config, "layer_types", None) or ())
        if not getattr(self.model, "_is_stateful", False) and layers <= _ATTENTION_LAYERS:
            return True
        if unknown := layers - _ATTENTION_LAYERS - _RECURRENT_LAYERS - _OTHER_KNOWN_LAYERS:
            return self.decide(RECURRENT_TREES, f"it has layers of the kind {min(unknown)}")
        if not recurrent.take_over_mixers(self._decoder):
            return self.decide(RECURRENT_TREES, "its layers keep their state in their own way")
        self.is_recurrent = True
        self.has_attention = eager.own_code(self._decoder) is not None
        self.is_recurrent = self.decide(RECURRENT_TREES, why_not(checks.states_carry_over, self))
        return self.is_recurrent

    def _follow_rope_switch(self) -> None:
        if (found := long_rope.switching_embedding(self._decoder)) is None:
            return
        rotary, switch = found
        if not self._shares_long_rows:
            raise ModelError(
                f"model.name: its position scaling changes after {switch:,} tokens, and sampler "
                "and learner can agree across that only with prefix sharing, which it cannot have."
            )
        long_rope.follow_marks(rotary, switch)
        # Routing replay has one record for a token, so a token cannot be run twice.
        why_off = "it is a mixture of experts" if count_experts(self.config) else None
        self.rope = long_rope.LongRope(switch if self.decide(SHORT_ROPE, why_off) else 0)

    def _try_attention(self, path: str, stock: str, ours: str, check: checks.Check) -> None:
        """Put our attention implementation in the place of a `stock` one, if it passes."""
        if self.model.config._attn_implementation not in (stock, ours):
            self.decide(path, f"Transformers does not run it with {stock} attention")
            return
        self.model.set_attn_implementation(ours)
        self._reasons[path] = None
        if not self.decide(path, why_not(check, self) or why_not(checks.branches_stay_apart, self)):
            self.model.set_attn_implementation(stock)

    def _tree_mask(self, tree: PrefixTree) -> Tensor:
        node = torch.arange(len(tree), device=self.device)
        visible = attention.visibility(node, node, self.tensor(tree.ends))
        # Additive, because eager attention silently adds a boolean mask as 0 and 1.
        mask = torch.zeros(visible.shape, dtype=self.model.dtype, device=self.device)
        return mask.masked_fill(~visible, torch.finfo(mask.dtype).min)[None, None]
