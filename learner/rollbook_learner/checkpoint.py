"""Saving a model and its optimizer tensor by tensor, in files that do not depend on the layout.

The files hold whole tensors under Transformers' names, so a run can resume on other ranks. The
ranks of a stage gather each tensor together and take turns to keep a file's worth, so none of them
holds the whole model. Every rank writes into a folder of its own, and together those make one.
"""

import copy
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollbook_core.models.lora import save_adapter
from rollbook_learner.engines.local import MOMENTS, TrainEngine

_FILE_BYTES = 1 << 30
_LAYER = re.compile(r".*?\.\d+\.")


def group_by_layer(sizes: dict[str, int], limit: int) -> Iterator[list[str]]:
    """Group names up to about `limit`. Layers stay whole: converting may join their tensors."""
    group, size, last = list[str](), 0, None
    for name, each in sizes.items():
        layer = found[0] if (found := _LAYER.match(name)) else name
        if layer != last and size >= limit:
            yield group
            group, size = [], 0
        group.append(name)
        size, last = size + each, layer
    if group:
        yield group


def write_model(engine: TrainEngine, folder: Path, dtype: torch.dtype) -> None:
    from transformers.core_model_loading import revert_weight_conversion

    def read(name: str) -> dict[str, Tensor]:
        full, is_weight = engine.full_tensor(name), isinstance(engine.tensors[name], nn.Parameter)
        return {name: full.to(dtype) if is_weight else full}

    weight_map, size = dict[str, str](), 0
    for file, tensors in _own_files(engine, "model", engine.tensors, read, dtype.itemsize):
        stored = revert_weight_conversion(engine.model, tensors)
        _write(stored, folder / file)
        weight_map |= dict.fromkeys(stored, file)
        size += sum(value.nbytes for value in stored.values())
    written = engine.ranks.all_gather_object((weight_map, size))
    if engine.ranks.is_leader:
        _write_config(engine.model, folder, dtype)
        weight_map = {key: file for each, _ in written for key, file in each.items()}
        if set(weight_map.values()) != {"model.safetensors"}:
            index = {
                "metadata": {"total_size": sum(n for _, n in written)},
                "weight_map": weight_map,
            }
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_adapter(engine: TrainEngine, peft_model: PeftModel, folder: Path) -> None:
    own = {name: engine.full_tensor(name).cpu() for name in engine.parameters}
    stages = engine.ranks.all_gather_object(own if engine.ranks.stage.index == 0 else {})
    if engine.ranks.is_leader:
        save_adapter(peft_model, {name: v for stage in stages for name, v in stage.items()}, folder)


def write_optimizer(engine: TrainEngine, folder: Path) -> None:
    def read(name: str) -> dict[str, Tensor]:
        return {f"{name}/{key}": value for key, value in engine.optimizer_state(name).items()}

    for file, tensors in _own_files(engine, "optimizer", engine.parameters, read, 8):
        _write(tensors, folder / file)


def restore_optimizer(engine: TrainEngine, folder: Path) -> None:
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(f, "pt")) for f in folder.glob("optimizer*")]
        files = {label: file for file in opened for label in file.keys()}  # noqa: SIM118
        for name in engine.parameters:
            if file := files.get(f"{name}/step"):  # it has none before its first update
                moments = {key: file.get_tensor(f"{name}/{key}") for key in ("step", *MOMENTS)}
                engine.load_optimizer_state(name, moments)


def _own_files(
    engine: TrainEngine,
    stem: str,
    names: dict[str, Tensor],
    read: Callable[[str], dict[str, Tensor]],
    item_bytes: int,
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """A stage's ranks all gather each tensor, and take turns to keep a file's worth."""
    ranks, stage = engine.ranks, engine.ranks.stage
    sizes = {n: engine.numel(n) * item_bytes for n in names if n not in engine.tied_copies}
    files = list(
        group_by_layer(sizes, min(_FILE_BYTES, math.ceil(sum(sizes.values()) / stage.size)))
    )
    for number, names_in_file in enumerate(files):
        is_ours, kept = number % stage.size == stage.index, dict[str, Tensor]()
        for name in names_in_file:
            tensors = read(name)
            if is_ours:
                kept |= {key: value.cpu() for key, value in tensors.items()}
        if is_ours:
            part = "" if len(files) == ranks.pp.size == 1 else f"-{ranks.pp.index}-{number:05d}"
            yield f"{stem}{part}.safetensors", kept


def _write(tensors: dict[str, Tensor], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: _with_own_storage(value) for name, value in tensors.items()},
        file,
        metadata={"format": "pt"},
    )


def _with_own_storage(value: Tensor) -> Tensor:
    """Parts of one tensor, such as experts, may not share memory in a file."""
    if value.is_contiguous() and value.nbytes == value.untyped_storage().nbytes():
        return value
    return value.clone(memory_format=torch.contiguous_format)


def _write_config(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    folder.mkdir(parents=True, exist_ok=True)
    if model.is_remote_code():
        transformers.dynamic_module_utils.custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
