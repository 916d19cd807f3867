"""Finding a model's decoder layers, whatever they are called and whatever wraps them."""

from torch import nn
from transformers import PreTrainedModel


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the layers that every token passes through. A vision tower's are not among them."""
    return _listed_modules(model.base_model.get_decoder())


def _listed_modules(module: nn.Module) -> list[nn.Module]:
    """The members of its own lists of modules, or else of those further down."""
    lists = (each for each in module.children() if isinstance(each, nn.ModuleList))
    own = [layer for each in lists for layer in each if any(True for _ in layer.parameters())]
    return own or [layer for child in module.children() for layer in _listed_modules(child)]
