"""The model being trained, its optimizer and its reference; saving and restoring them."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file

from rollbook_core import adapters
from rollbook_core.cores import rebalance_between_layers
from rollbook_core.cpu_linear import speed_up_linears
from rollbook_core.errors import ModelError
from rollbook_core.hub import model_folder
from rollbook_core.network import Network, compute_dtype, load_model, pick_device
from rollbook_core.settings import ModelSettings
from rollbook_core.vision.families import family_of
from rollbook_core.vision.freezing import frozen_modules
from rollbook_core.vision.images import Read, no_blobs
from rollbook_core.vision.sight import Sight
from rollbook_learner.settings import LearnerSettings

_WEIGHTS, _OPTIMIZER = "weights", "optimizer.safetensors"
_SHARD = "2GB"


class Policy:
    def __init__(
        self,
        model: ModelSettings,
        learner: LearnerSettings,
        seed: int,
        *,
        reference: ModelSettings | None = None,
        checkpoint: Path | None = None,
        read: Read = no_blobs,
    ) -> None:
        """Start from the model as named, or from a folder that `save_checkpoint` wrote."""
        self.kind: Literal["full", "lora"] = "lora" if model.use_peft else "full"
        self.device = pick_device()
        self.dtype = compute_dtype(model, self.device)
        self._adapted: Any = None
        self._read = read
        self.updates = 0
        torch.manual_seed(seed)
        self.network = self._load_trainable(model, checkpoint and checkpoint / _WEIGHTS)
        named = self.network.model.named_parameters()
        self.parameters = {name: value for name, value in named if value.requires_grad}
        self.optimizer = self._make_optimizer(learner)
        if checkpoint is not None:
            self._restore_optimizer(checkpoint / _OPTIMIZER)
        # Under LoRA the starting model is there already, beneath the adapter.
        apart = reference is not None and not (model.use_peft and reference.name == model.name)
        self._reference = self._load_frozen(reference) if reference and apart else None

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def tree_budget(self, wanted: int) -> int:
        return min(n.tree_budget(wanted) for n in (self.network, self._reference) if n is not None)

    def update(self, rate: float) -> None:
        self.updates += 1  # first, so that weights left half updated are never taken for whole
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()

    @contextmanager
    def reference(self) -> Iterator[Network]:
        if self._reference is not None:
            yield self._reference
        else:
            with self._adapted.disable_adapter():
                yield self.network

    def save_weights(self, folder: Path) -> None:
        """Write what samplers load: the adapter, or the model in the precision they run it in."""
        self._save(folder, self.dtype)

    def save_checkpoint(self, folder: Path) -> None:
        self._save(folder / _WEIGHTS, torch.float32)
        moments = {
            f"{name}/{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
        }
        save_file(moments, folder / _OPTIMIZER)

    def _load_trainable(self, settings: ModelSettings, saved: Path | None) -> Network:
        family = family_of(model_folder(settings))
        frozen = frozen_modules(family, settings)
        if not settings.use_peft:
            # Float32 masters: in bfloat16 an update of 1e-6 would round to nothing.
            network = self._load(saved or model_folder(settings), settings, torch.float32)
            for name, parameter in network.model.named_parameters():
                if frozen and re.fullmatch(frozen, name):
                    parameter.requires_grad_(False)
            return network
        network = self._load(model_folder(settings), settings, self.dtype)
        if saved is None:
            self._adapted = adapters.attach_new_adapter(network.model, settings, frozen)
        else:
            self._adapted = adapters.attach_saved_adapter(network.model, saved, trainable=True)
        trained = (name for name, each in network.model.named_parameters() if each.requires_grad)
        if family and settings.fix_vit and not any(re.match(family.mergers, n) for n in trained):
            raise ModelError(
                "model.fix_vit leaves the merger to train, but model.lora_target_modules names no "
                "layer of it. Add one, or set model.freeze_vision_modules in its place."
            )
        return network

    def _load_frozen(self, settings: ModelSettings) -> Network:
        settings = settings.model_copy(update={"freeze_vision_modules": True})
        network = self._load(model_folder(settings), settings, self.dtype)
        network.model.requires_grad_(False)
        return network

    def _load(self, folder: Path, settings: ModelSettings, dtype: torch.dtype) -> Network:
        model = load_model(folder, settings, dtype, self.device)
        speed_up_linears(model, constant=False)
        rebalance_between_layers(model)
        return Network(model, self._sight(settings))

    def _sight(self, settings: ModelSettings) -> Sight | None:
        if (family := family_of(model_folder(settings))) is None:
            return None
        gib = settings.feature_cache_gib
        if settings.freeze_vision_modules:
            return Sight(family, self._read, "features", gib)
        return Sight(family, self._read, "states" if settings.fix_vit else None, gib)

    def _make_optimizer(self, settings: LearnerSettings) -> torch.optim.AdamW:
        matrices = [value for value in self.parameters.values() if value.ndim > 1]
        others = [value for value in self.parameters.values() if value.ndim <= 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices},
            {"params": others, "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(
            groups,
            lr=settings.learning_rate,
            betas=(settings.adam_beta1, settings.adam_beta2),
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def _restore_optimizer(self, file: Path) -> None:
        for label, value in load_file(file).items():
            name, _, key = label.rpartition("/")
            self.optimizer.state[self.parameters[name]][key] = value.to(self.device, copy=True)

    def _save(self, folder: Path, dtype: torch.dtype) -> None:
        if self._adapted is not None:
            adapters.save_adapter(self._adapted, folder)
            return
        model, converted = self.network.model, {}
        # Tied weights must stay one tensor, or both would be written.
        state = model.state_dict(keep_vars=True)
        for value in state.values():
            wanted = dtype if isinstance(value, torch.nn.Parameter) else value.dtype
            converted[id(value)] = value.detach().to("cpu", wanted)
        state = {name: converted[id(value)] for name, value in state.items()}
        model.save_pretrained(folder, state_dict=state, max_shard_size=_SHARD)
