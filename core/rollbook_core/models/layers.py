"""Finding a model's decoder and its layers, whatever they are called and whatever wraps them."""

import re

from torch import nn
from transformers import PreTrainedModel


def text_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """Return the language model without its head, and without encoders of other media."""
    is_multimodal = "text_config" in model.config.sub_configs
    return model.base_model.get_decoder() if is_multimodal else model.base_model


def unused_by_text(model: PreTrainedModel) -> str | None:
    """Return a pattern that matches the whole name of whatever text does not reach."""
    decoder = text_decoder(model)
    if decoder is model.base_model:
        return None
    used = decoder, model.get_output_embeddings()
    names = "|".join(re.escape(name) for name, each in model.named_modules() if each in used)
    return rf"(?!({names})(\.|$)).+"


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the layers that every token passes through. A vision tower's are not among them."""
    return _listed_modules(model.base_model.get_decoder())


def _listed_modules(module: nn.Module) -> list[nn.Module]:
    """The members of its own lists of modules, or else of those further down."""
    lists = (each for each in module.children() if isinstance(each, nn.ModuleList))
    own = [layer for each in lists for layer in each if any(True for _ in layer.parameters())]
    return own or [layer for child in module.children() for layer in _listed_modules(child)]
