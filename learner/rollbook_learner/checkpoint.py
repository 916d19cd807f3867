"""What a rank saves of a model and its optimizer, and how they are restored in any layout.

Each rank saves the shards that it holds, as they are. The files say where those lie in the whole
tensors, so a run can resume on other ranks. An adapter is small, and is gathered into PEFT's file.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from peft import PeftModel
from torch import nn

from rollbook_core.models.causal_lm import load_config
from rollbook_core.models.hub import model_folder
from rollbook_core.models.lora import save_adapter
from rollbook_core.weights.shards import Shard, ShardFiles
from rollbook_learner.engines.local import MOMENTS, TrainEngine

if TYPE_CHECKING:
    from rollbook_core.models.settings import ModelSettings

OPTIMIZER = "optimizer"


def model_shards(engine: TrainEngine, dtype: torch.dtype) -> list[Shard]:
    """Return views of the live tensors. Weights are to be stored in `dtype`, buffers as is."""
    shards = []
    for name, tensor in engine.tensors.items():
        if name not in engine.tied_copies and (shard := engine.own_shard(name)):
            is_weight = isinstance(tensor, nn.Parameter)
            shards.append(replace(shard, dtype=dtype) if is_weight else shard)
    return shards


def optimizer_shards(engine: TrainEngine) -> list[Shard]:
    shards = []
    for name in engine.parameters:
        if name in engine.tied_copies or (step := engine.step_count(name)) is None:
            continue
        if engine.ranks.stage.index == 0:
            shards.append(Shard.whole(f"{name}/step", step))
        for key in MOMENTS:
            if shard := engine.own_shard(name, key):
                shards.append(replace(shard, name=f"{name}/{key}"))
    return shards


def restore_optimizer(engine: TrainEngine, folder: Path) -> None:
    files = ShardFiles(folder, OPTIMIZER)
    saved, keys = set(files.names), ("step", *MOMENTS)
    for name in engine.parameters:
        if f"{name}/step" in saved:  # it has none before its first update
            found = dict(files.read(f"{name}/{key}" for key in keys))
            engine.load_optimizer_state(name, {key: found[f"{name}/{key}"] for key in keys})


def write_adapter(engine: TrainEngine, peft_model: PeftModel, folder: Path) -> None:
    own = {name: engine.full_tensor(name).cpu() for name in engine.parameters}
    stages = engine.ranks.all_gather_object(own if engine.ranks.stage.index == 0 else {})
    if engine.ranks.is_leader:
        save_adapter(peft_model, {name: v for stage in stages for name, v in stage.items()}, folder)


def write_config(
    engine: TrainEngine, settings: "ModelSettings", folder: Path, dtype: torch.dtype
) -> None:
    """Write the config that went in, of which the trained model may be only the text part."""
    config = load_config(model_folder(settings), settings)
    if type(config) is type(engine.model.config):
        config.architectures = [type(engine.model).__name__]
    for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.save_pretrained(folder)
