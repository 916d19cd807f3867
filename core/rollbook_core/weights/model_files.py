"""A Hugging Face model's files, and how their tensors map to those of the model's modules.

Transformers converts tensors as it loads them: it renames keys, and stacks experts. `ModelFiles`
has it do that a layer at a time, through a model on the meta device, so that nobody needs room for
the whole. It also undoes just those conversions that these files needed. What is saved, or handed
to vLLM, then has the names that went in.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from rollbook_core.errors import ModelError, first_line
from rollbook_core.models.causal_lm import load_config, model_class
from rollbook_core.types import Weights
from rollbook_core.weights.checksums import Checksums
from rollbook_core.weights.patches import Changes
from rollbook_core.weights.shards import FILE_BYTES, ShardFiles, has_shards

if TYPE_CHECKING:
    from rollbook_core.models.settings import ModelSettings

_ONLY_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LAYER = re.compile(r".*?\.\d+\.")


def tensor_aliases(model: nn.Module) -> dict[str, list[str]]:
    """Return every name of each stored tensor, by its first. Tied weights have two."""
    found: dict[int, list[str]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        found.setdefault(id(value), []).append(name)
    return {names[0]: names for names in found.values()}


def new_model(
    config: PreTrainedConfig, settings: "ModelSettings", dtype: torch.dtype
) -> PreTrainedModel:
    remote = settings.trust_remote_code
    kind = model_class(config.model_type, settings.text_part)
    return kind.from_config(config, dtype=dtype, trust_remote_code=remote)


def open_tensors(
    folder: Path, settings: "ModelSettings", dtype: torch.dtype
) -> "ShardFiles | ModelFiles":
    """Open a model that the learner saved in shards, or a Hugging Face folder."""
    return ShardFiles(folder) if has_shards(folder) else ModelFiles(folder, settings, dtype)


def expected_checksums(
    weights: Weights, settings: "ModelSettings", dtype: torch.dtype
) -> Checksums:
    """Return what must hold of a model that has loaded a whole version or a patch in `dtype`."""
    if weights.kind == "patch":
        return Changes(weights.folder).checksums()
    return open_tensors(weights.folder, settings, dtype).checksums(dtype)


@torch.no_grad()
def load_in_place(model: nn.Module, files: "ShardFiles | ModelFiles") -> None:
    own = model.state_dict()
    for name, values in files.read(tensor_aliases(model)):
        own[name].copy_(values)


class ModelFiles:
    def __init__(
        self,
        folder: Path,
        settings: "ModelSettings",
        dtype: torch.dtype,
        config: PreTrainedConfig | None = None,
    ) -> None:
        """`config` stands in for the folder's own."""
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._folder = folder
        self.config = config or load_config(folder, settings)
        with torch.device("meta"):
            self.model = new_model(self.config, settings, dtype)
        self.is_text_part = type(self.model.config) is not type(self.config)
        self.model.tie_weights()
        self._aliases = tensor_aliases(self.model)
        self.names = list(self._aliases)
        self._conversions = get_model_conversion_mapping(self.model)
        self._converted: set[str] = set()  # tensors that are more than renamed
        self._keys = self._find_keys()
        if self._keys:  # as `from_pretrained` notes them, for saving
            self.model._weight_conversions = [c for c in self._conversions if c.was_used()]

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield whole tensors under the modules' names, holding no more than a layer at once."""
        if missing := [name for name in self.names if not self._stored_as(name)]:
            raise ModelError(
                f"model.name: {self._folder} lacks {len(missing)} weights, as {missing[0]}."
            )
        for layer in _by_layer(names):
            stored = {name: self._stored_as(name) for name in layer}
            self._load([key for alias in stored.values() for key in self._keys[alias]])
            loaded = self.model.state_dict()
            self.model.to("meta")
            yield from ((name, loaded[alias]) for name, alias in stored.items())

    def checksums(self, dtype: torch.dtype) -> Checksums:
        return Checksums.of(self.read(self.names), dtype)

    def stored_name(self, name: str) -> str | None:
        """Return the key of a module's tensor, if these files have it as it is in memory."""
        alias = self._stored_as(name)
        return self._keys[alias][0][1] if alias and alias not in self._converted else None

    def stored_module(self, module: str) -> str:
        """Return what these files call a linear layer or a layer's experts."""
        if weight := f"{module}.weight" in self._aliases and self.stored_name(f"{module}.weight"):
            return weight.removesuffix(".weight")
        parts = (name for name in self._converted if name.rpartition(".")[0] == module)
        before, experts, _ = next((self._keys[n][0][1] for n in parts), "").partition(".experts.")
        return f"{before}.experts" if experts else module

    def as_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return modules' tensors under the names and in the shapes that these files use."""
        from transformers.core_model_loading import revert_weight_conversion

        stored: dict[str, Tensor] = revert_weight_conversion(self.model, dict(tensors))
        return stored

    def stored_from(self, trained: "ShardFiles | ModelFiles") -> Iterator[tuple[str, Tensor]]:
        """Yield all of a trained model's tensors as these files would have them."""
        # It has a head of its own if the files that it began from had one, whatever the config.
        names = dict.fromkeys([*self.names, *trained.names])
        for layer in _by_layer(names):  # converting may join a layer's tensors
            yield from self.as_stored(dict(trained.read(layer))).items()

    def left_out(self) -> list[tuple[Path, str]]:
        """Return the keys of modules that the model does not load, such as a vision encoder."""
        modules = {name for name, _ in self.model.named_modules(remove_duplicate=False)}
        modules |= {name.removeprefix(f"{self.model.base_model_prefix}.") for name in modules}
        absent = [name for name in self._keys if name.rpartition(".")[0] not in modules]
        return [key for name in absent for key in self._keys[name]]

    def save_trained(self, trained: "ShardFiles | ModelFiles", out: Path) -> None:
        """Write a trained model's tensors as a Hugging Face folder has them, beside the rest."""

        def tensors() -> Iterator[tuple[str, Tensor]]:
            yield from self.stored_from(trained)
            for file, key in self.left_out():
                with self._open(file) as opened:
                    yield key, opened.get_tensor(key)

        _save_in_files(tensors(), out)

    def _stored_as(self, name: str) -> str:
        return next((alias for alias in self._aliases[name] if alias in self._keys), "")

    def _find_keys(self) -> dict[str, list[tuple[Path, str]]]:
        from transformers.core_model_loading import WeightConverter, rename_source_key

        converters = [each for each in self._conversions if isinstance(each, WeightConverter)]
        renamings = [each for each in self._conversions if not isinstance(each, WeightConverter)]
        own, prefix = self.model.state_dict(), self.model.base_model_prefix
        found: dict[str, list[tuple[Path, str]]] = {}
        for file in self._files():
            with self._open(file) as opened:
                for key in opened.keys():  # noqa: SIM118 - not a dict
                    name, converter = rename_source_key(key, renamings, converters, prefix, own)
                    if converter is not None:
                        self._converted.add(name)
                    is_own_key = key in own and name not in own
                    found.setdefault(key if is_own_key else name, []).append((file, key))
        return found

    def _files(self) -> list[Path]:
        if (only := self._folder / _ONLY_FILE).exists():
            return [only]
        if not (index := self._folder / _INDEX).exists():
            return []
        names = json.loads(index.read_bytes())["weight_map"].values()
        return [self._folder / name for name in sorted(set(names))]

    def _load(self, keys: list[tuple[Path, str]]) -> None:
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig

        with ExitStack() as stack:
            files = {file: stack.enter_context(self._open(file)) for file in dict(keys)}
            slices = {key: files[file].get_slice(key) for file, key in keys}
            options = LoadStateDictConfig(weight_mapping=self._conversions, dtype=self.model.dtype)
            report, _ = convert_and_load_state_dict_in_model(self.model, slices, options)
        if wrong := [*(each[0] for each in report.mismatched_keys), *report.conversion_errors]:
            raise ModelError(f"model.name: {wrong[0]} in {self._folder} does not fit its config.")

    def _open(self, file: Path) -> safe_open:
        try:
            return safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            raise ModelError(f"model.name: cannot read {file}: {first_line(error)}") from error


def _by_layer(names: Iterable[str]) -> list[list[str]]:
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(found[0] if (found := _LAYER.match(name)) else name, []).append(name)
    return list(layers.values())


def _save_in_files(tensors: Iterable[tuple[str, Tensor]], out: Path) -> None:
    weight_map, pending, total = dict[str, str](), dict[str, Tensor](), 0

    def flush(name: str | None = None) -> None:
        name = name or f"model-{len(set(weight_map.values())) + 1:05d}.safetensors"
        save_file(pending, out / name, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(pending, name))
        pending.clear()

    out.mkdir(parents=True, exist_ok=True)
    held = 0
    for key, values in tensors:
        if held >= FILE_BYTES:
            flush()
            held = 0
        # Parts of one tensor, such as experts, may not share memory in a file.
        pending[key] = values.clone(memory_format=torch.contiguous_format)
        held, total = held + values.nbytes, total + values.nbytes
    if not weight_map:
        flush(_ONLY_FILE)
        return
    flush()
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (out / _INDEX).write_text(json.dumps(index, indent=2))
