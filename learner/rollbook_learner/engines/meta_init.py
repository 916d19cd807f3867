"""Meta init: building a model without its weights, and reading them in a layer at a time.

No rank can hold a large model whole, even for a moment. So the modules are built with no storage
behind their parameters, any adapter is attached, and the engine shards them and allocates only its
own parts. `StoredWeights` then reads the files one layer after another, and each rank keeps its
part of each tensor. It reads through a second model on the meta device, so that Transformers still
applies its own conversions, such as renaming keys and stacking experts.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rollbook_core.errors import ModelError, first_line
from rollbook_core.models.causal_lm import load_config, model_class
from rollbook_core.models.settings import ModelSettings
from rollbook_learner.checkpoint import group_by_layer
from rollbook_learner.engines.local import tensor_aliases


def meta_model(
    config: PreTrainedConfig, settings: ModelSettings, dtype: torch.dtype
) -> PreTrainedModel:
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        model = model_class(config.model_type).from_config(
            config, dtype=dtype, trust_remote_code=settings.trust_remote_code
        )
    model.tie_weights()
    return model.eval()


def model_without_weights(
    folder: Path, settings: ModelSettings, dtype: torch.dtype
) -> PreTrainedModel:
    """Each weight is one number on the CPU, so an adapter can be attached as to the real ones."""
    model = meta_model(load_config(folder, settings), settings, dtype)
    for weight in model.parameters():
        replace_data(weight, torch.zeros((), dtype=weight.dtype).expand(weight.shape))
    return model


def replace_data(weight: nn.Parameter, content: Tensor) -> None:
    """Change a parameter in place, so that tied ones stay tied."""
    torch.utils.swap_tensors(weight, nn.Parameter(content, weight.requires_grad))


class StoredWeights:
    """A model's files, under the names and in the shapes that its modules use."""

    def __init__(self, folder: Path, settings: ModelSettings, dtype: torch.dtype) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._folder = folder
        self._model = meta_model(load_config(folder, settings), settings, dtype)
        self._names = tensor_aliases(self._model)
        self._conversions = get_model_conversion_mapping(self._model)
        self._keys = self._find_keys()
        if missing := [name for name in self._names if not self._stored_as(name)]:
            raise ModelError(f"model.name: {folder} lacks {len(missing)} weights, as {missing[0]}.")

    def read(self, wanted: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors, holding no more than a layer at once."""
        for names in group_by_layer(dict.fromkeys(wanted, 1), 1):
            stored = {name: self._stored_as(name) for name in names}
            self._load([key for alias in stored.values() for key in self._keys[alias]])
            loaded = self._model.state_dict()
            self._model.to("meta")
            yield from ((name, loaded[alias]) for name, alias in stored.items())

    def _stored_as(self, name: str) -> str:
        return next((alias for alias in self._names[name] if alias in self._keys), "")

    def _find_keys(self) -> dict[str, list[tuple[Path, str]]]:
        from transformers.core_model_loading import WeightConverter, rename_source_key

        converters = [each for each in self._conversions if isinstance(each, WeightConverter)]
        renamings = [each for each in self._conversions if not isinstance(each, WeightConverter)]
        own, prefix = self._model.state_dict(), self._model.base_model_prefix
        found: dict[str, list[tuple[Path, str]]] = {}
        for file in self._files():
            with self._open(file) as opened:
                for key in opened.keys():  # noqa: SIM118 - not a dict
                    name, _ = rename_source_key(key, renamings, converters, prefix, own)
                    found.setdefault(name if name in own else key, []).append((file, key))
        return found

    def _files(self) -> list[Path]:
        if (only := self._folder / "model.safetensors").exists():
            return [only]
        index = json.loads((self._folder / "model.safetensors.index.json").read_bytes())
        return [self._folder / name for name in sorted(set(index["weight_map"].values()))]

    def _load(self, keys: list[tuple[Path, str]]) -> None:
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig

        with ExitStack() as stack:
            files = {file: stack.enter_context(self._open(file)) for file in dict(keys)}
            slices = {key: files[file].get_slice(key) for file, key in keys}
            options = LoadStateDictConfig(weight_mapping=self._conversions, dtype=self._model.dtype)
            report, _ = convert_and_load_state_dict_in_model(self._model, slices, options)
        if wrong := [*(each[0] for each in report.mismatched_keys), *report.conversion_errors]:
            raise ModelError(f"model.name: {wrong[0]} in {self._folder} does not fit its config.")

    def _open(self, file: Path) -> safe_open:
        try:
            return safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"model.name: cannot read {file}: {first_line(error)}") from error
