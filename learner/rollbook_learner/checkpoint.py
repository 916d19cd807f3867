"""Writing a model and its optimizer tensor by tensor, in files that no layout shows in.

Every rank calls these with a folder of its own. Together the folders make one.
"""

import copy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from rollbook_core.models.lora import save_adapter
from rollbook_learner.engines.local import MOMENTS, TrainEngine

_FILE_BYTES = 1 << 30
_LAYER = re.compile(r".*?\.\d+\.")


def bundles(sizes: dict[str, int], limit: int) -> Iterator[list[str]]:
    """Group names up to about `limit`. Layers stay whole: converting may join their tensors."""
    bundle, size, last = list[str](), 0, None
    for name, each in sizes.items():
        layer = found[0] if (found := _LAYER.match(name)) else name
        if layer != last and size >= limit:
            yield bundle
            bundle, size = [], 0
        bundle.append(name)
        size, last = size + each, layer
    if bundle:
        yield bundle


def write_model(engine: TrainEngine, folder: Path, dtype: torch.dtype) -> None:
    from transformers.core_model_loading import revert_weight_conversion

    def read(name: str) -> dict[str, Tensor]:
        whole, is_weight = engine.whole(name), isinstance(engine.tensors[name], nn.Parameter)
        return {name: whole.to(dtype) if is_weight else whole}

    places, size = dict[str, str](), 0
    for file, tensors in _own_files(engine, "model", engine.tensors, read, dtype.itemsize):
        stored = revert_weight_conversion(engine.model, tensors)
        _write(stored, folder / file)
        places |= dict.fromkeys(stored, file)
        size += sum(value.nbytes for value in stored.values())
    written = engine.ranks.all_gather_object((places, size))
    if engine.ranks.is_leader:
        _describe(engine.model, folder, dtype)
        places = {key: file for each, _ in written for key, file in each.items()}
        if set(places.values()) != {"model.safetensors"}:
            index = {"metadata": {"total_size": sum(n for _, n in written)}, "weight_map": places}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_adapter(engine: TrainEngine, adapted: Any, folder: Path) -> None:
    own = {name: engine.whole(name).cpu() for name in engine.parameters}
    stages = engine.ranks.all_gather_object(own if engine.ranks.stage.index == 0 else {})
    if engine.ranks.is_leader:
        save_adapter(adapted, {name: v for stage in stages for name, v in stage.items()}, folder)


def write_optimizer(engine: TrainEngine, folder: Path) -> None:
    def read(name: str) -> dict[str, Tensor]:
        return {f"{name}/{key}": value for key, value in engine.moments(name).items()}

    for file, tensors in _own_files(engine, "optimizer", engine.parameters, read, 8):
        _write(tensors, folder / file)


def restore_optimizer(engine: TrainEngine, folder: Path) -> None:
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(f, "pt")) for f in folder.glob("optimizer*")]
        files = {label: file for file in opened for label in file.keys()}  # noqa: SIM118
        for name in engine.parameters:
            if file := files.get(f"{name}/step"):  # it has none before its first update
                moments = {key: file.get_tensor(f"{name}/{key}") for key in ("step", *MOMENTS)}
                engine.assign_moments(name, moments)


def _own_files(
    engine: TrainEngine,
    stem: str,
    names: dict[str, Any],
    read: Callable[[str], dict[str, Tensor]],
    item_bytes: int,
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """A stage's ranks all gather each tensor, and take turns to keep a file's worth."""
    ranks, stage = engine.ranks, engine.ranks.stage
    sizes = {n: engine.size_of(n) * item_bytes for n in names if n not in engine.borrowed}
    files = list(bundles(sizes, min(_FILE_BYTES, -(-sum(sizes.values()) // stage.size))))
    for number, bundle in enumerate(files):
        is_ours, kept = number % stage.size == stage.index, dict[str, Tensor]()
        for name in bundle:
            tensors = read(name)
            if is_ours:
                kept |= {key: value.cpu() for key, value in tensors.items()}
        if is_ours:
            part = "" if len(files) == ranks.pp.size == 1 else f"-{ranks.pp.index}-{number:05d}"
            yield f"{stem}{part}.safetensors", kept


def _write(tensors: dict[str, Tensor], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Parts of one tensor, such as experts, may not share memory in a file.
    apart = {
        name: value
        if _is_all_its_memory(value)
        else value.clone(memory_format=torch.contiguous_format)
        for name, value in tensors.items()
    }
    save_file(apart, file, metadata={"format": "pt"})


def _is_all_its_memory(value: Tensor) -> bool:
    return value.is_contiguous() and value.nbytes == value.untyped_storage().nbytes()


def _describe(model: Any, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    folder.mkdir(parents=True, exist_ok=True)
    if model.is_remote_code():
        transformers.dynamic_module_utils.custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
