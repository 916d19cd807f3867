"""What a forward and a backward pass hold beside the weights: activations and logits.

Each term is a tensor that autograd saves in a Llama-like layer, in bytes a token. Where the size
depends on the shape of the prefix tree, it is that of a tree that forks. Recurrent layers differ
too much for a formula, so one is run on the meta device, and what it saves is counted.
"""

import math

import torch
from torch import nn
from transformers import PreTrainedModel

from rollbook_core.models.kernels import compiled, eager, recurrent
from rollbook_core.models.kernels.attention import DEEP, DEEP_BLOCK, OWN_CODE_BLOCK
from rollbook_core.models.layers import decoder_layers
from rollbook_core.models.settings import ModelSettings
from rollbook_core.models.vision.families import BY_MODEL_TYPE
from rollbook_learner.engines.logprobs import CHUNK_ON_A_CPU
from rollbook_learner.settings import LearnerSettings

_WHOLE_CHUNKS = 256  # tokens that a recurrent layer does not pad


class PassMemory:
    def __init__(
        self,
        built: PreTrainedModel,
        model: ModelSettings,
        learner: LearnerSettings,
        dtype: torch.dtype,
        *,
        on_gpu: bool,
    ) -> None:
        """`built` is the model on the meta device, with what is not trained frozen."""
        self._config, text = built.config, built.config.get_text_config()
        self._depth = text.num_hidden_layers
        # Where layers differ, as in Gemma 4, the first is of the usual kind.
        self._text = text.per_layer_config[0] if text.is_heterogeneous else text
        self._model, self._learner, self._on_gpu = model, learner, on_gpu
        self._itemsize = dtype.itemsize
        # One process trains float32 weights under autocast, so states between layers are float32.
        self._autocasts = not (model.use_peft or learner.is_distributed) and dtype.itemsize < 4
        self._state_size = 4 if self._autocasts else dtype.itemsize
        layers = decoder_layers(built)
        mixers = [mixer for each in layers for mixer in recurrent.mixers_in(each)]
        self._mixer = _saved_by_mixer(mixers[0], text.hidden_size, dtype) if mixers else 0
        self._recurrent_share = len(mixers) / len(layers) if self._mixer else 0
        layer = next((each for each in layers[::-1] if not recurrent.mixers_in(each)), layers[-1])
        self._norms = [name for name, _ in layer.named_modules() if "norm" in name.split(".")[-1]]
        self._is_eager = text._attn_implementation == "eager"
        self._keeps_scores = self._is_eager and not eager.own_code(layer)
        # As kernels/fused.py and kernels/attention.py decide.
        self._is_compiled = not on_gpu and compiled.takes(torch.empty(0, dtype=dtype))
        self._fuses = not learner.is_distributed and "gemma" not in text.model_type
        has_window = "sliding_attention" in (getattr(text, "layer_types", None) or ())
        self._has_masks = has_window or not self._is_compiled
        self._trains_head = any(w.requires_grad for w in built.get_output_embeddings().parameters())

    def parts(self, stage: int, tokens: int, row: int, truncates: bool) -> dict[str, float]:
        logits = self._logits(tokens, truncates) if stage == self._learner.pp_size - 1 else 0
        saved, working = self._activations(stage, tokens, row)
        return {
            # The logits are gone when the layers go backward, and leave them their room.
            "activations": saved + max(0, working - logits),
            "vision encoder": self._vision(tokens, row) if stage == 0 else 0,
            "logits": logits,
        }

    def _activations(self, stage: int, tokens: int, row: int) -> tuple[float, float]:
        """Return what the forward pass leaves, and what one layer needs to go backward."""
        layout, hidden = self._learner, self._text.hidden_size
        layer = (
            self._norms_of_layer() + (self._attention(tokens, row) + self._mlp()) / layout.tp_size
        )
        mixing = 2 * self._norm(hidden) + hidden * self._itemsize + self._mixer + self._mlp()
        average = layer + self._recurrent_share * (mixing - layer)
        kept = hidden * self._state_size if layout.gradient_checkpointing else average
        # A pipeline's first stage has a micro-batch in flight for each stage.
        layers = self._depth // layout.pp_size * (layout.pp_size - stage)
        saved = 0 if layout.activation_offloading else kept * layers
        # Going backward, a layer is made again or fetched, and has gradients of its widest tensors.
        is_absent = layout.gradient_checkpointing or layout.activation_offloading
        working = max(layer, mixing) * is_absent + self._mlp() / 2 / layout.tp_size
        ends = self._norm(hidden) + 3 * hidden * self._state_size  # on the way to the head
        own = tokens / layout.cp_size
        return own * (saved + ends) + self._masks(tokens, row), own * working

    def _norm(self, width: float) -> float:
        """Its input in float32, and for a trained weight the normalised input as well."""
        if self._fuses and (self._on_gpu or (self._is_compiled and self._model.use_peft)):
            return width * self._state_size  # fused: the input alone
        return width * (4 if self._model.use_peft else 4 + self._state_size)

    def _norms_of_layer(self) -> float:
        """The norms, and what the projections keep of their results."""
        hidden, (queries, keys) = self._text.hidden_size, self._widths()
        split = {"q_norm": queries / self._learner.tp_size, "k_norm": keys / self._learner.tp_size}
        widths = [split.get(name.split(".")[-1], hidden) for name in self._norms] or [hidden] * 2
        # Under autocast, each of five projections casts a copy of its own.
        inputs = (5 if self._autocasts else 2) * hidden
        adapters = 7 * self._model.lora_r if self._model.use_peft else 0
        return sum(map(self._norm, widths)) + (inputs + adapters) * self._itemsize

    def _widths(self) -> tuple[int, int]:
        """Of a token's queries, and of its keys."""
        text, heads = self._text, getattr(self._text, "num_attention_heads", 1)
        head = getattr(text, "head_dim", None) or text.hidden_size // heads
        return heads * head, (getattr(text, "num_key_value_heads", None) or heads) * head

    def _attention(self, tokens: int, row: int) -> float:
        queries, keys = self._widths()
        if self._keeps_scores:  # in float32, and again as they meet the values
            scores = getattr(self._text, "num_attention_heads", 0) * tokens
            return 4 * queries * self._itemsize + 8 * scores
        if self._is_eager or not self._has_masks:
            return 2 * (queries + keys) * self._itemsize
        if self._on_gpu:  # keys are repeated for each head, and a shallow tree's for each block
            keys = queries * (1 if row > DEEP else 2)
        elif row <= DEEP:
            keys *= 4
        outputs = queries * (1 if row > DEEP else 2)
        return (queries + 2 * keys + outputs) * self._itemsize

    def _masks(self, tokens: int, row: int) -> float:
        if self._is_eager:  # one block's scores, in several forms and with their gradients
            return 16 * OWN_CODE_BLOCK * row * int(getattr(self._text, "num_attention_heads", 0))
        if not self._has_masks:
            return 0
        if row <= DEEP:  # each node has a row that covers its path and its block
            return tokens * (2 * max(row, DEEP_BLOCK) if self._on_gpu else row) * self._itemsize
        return 0 if self._on_gpu else 2 * DEEP_BLOCK * row * self._itemsize

    def _mlp(self) -> float:
        """The gate before and after its activation, the other branch, and their product."""
        text = self._text
        inner = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        if chosen := getattr(text, "num_experts_per_tok", None):
            # Each chosen expert also has a copy of the token's state, and an output.
            inner = chosen * (getattr(text, "moe_intermediate_size", inner) + text.hidden_size // 2)
        # The compiled gate does not keep its activation.
        is_compiled = self._fuses and self._is_compiled and not chosen
        return float((3 if is_compiled else 4) * inner * self._itemsize)

    def _vision(self, tokens: int, row: int) -> float:
        """A frozen encoder's cache, or a trained one's activations with a picture for each row."""
        if (family := BY_MODEL_TYPE.get(self._config.model_type)) is None:
            return 0
        if self._model.freeze_vision_modules or self._model.fix_vit:
            return self._model.feature_cache_gib * 2**30
        vision, layout = self._config.vision_config, self._learner
        pictures = math.ceil(tokens / row)
        patches = family.most_patches(self._config, tokens, pictures)
        if self._model.max_pixels:
            patches = min(patches, pictures * self._model.max_pixels // vision.patch_size**2)
        width, depth = vision.hidden_size, getattr(vision, "depth", 0) or vision.num_hidden_layers
        inner = vision.intermediate_size * (4 if vision.hidden_act == "silu" else 2)
        layer = 2 * self._norm(width) + (8 * width + inner) * self._itemsize
        kept = width * self._state_size if layout.gradient_checkpointing else layer
        saved = 0 if layout.activation_offloading else kept * depth
        working = layer if layout.gradient_checkpointing or layout.activation_offloading else 0
        pixels = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        return float(patches * (pixels * self._itemsize + saved + working))

    def _logits(self, tokens: int, truncates: bool) -> float:
        layout, rows = self._learner, min(tokens, self._learner.loss_seq_chunk_size)
        if not (self._on_gpu or self._trains_head or layout.is_distributed):
            rows = min(rows, CHUNK_ON_A_CPU)
        if truncates:  # gathered whole, and sorted with 64-bit indices
            return float(32 * rows * self._text.vocab_size)
        # The logits, the same less their maximum, and the exponentials of those.
        return float(3 * 4 * rows * self._text.vocab_size / layout.tp_size)


def _saved_by_mixer(mixer: nn.Module, width: int, dtype: torch.dtype) -> float:
    """Return the bytes that each further token adds, or 0 if its kernels need a real device."""

    def saved(length: int) -> int:
        storages = set[torch.UntypedStorage]()
        inputs = torch.empty(1, length, width, dtype=dtype, device="meta", requires_grad=True)
        note = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: storages.add(tensor.untyped_storage()), lambda _: inputs
        )
        with torch.enable_grad(), note:
            mixer(inputs)
        return sum(each.nbytes() for each in storages)

    try:
        return (saved(2 * _WHOLE_CHUNKS) - saved(_WHOLE_CHUNKS)) / _WHOLE_CHUNKS
    except (RuntimeError, ValueError, TypeError):
        return 0
