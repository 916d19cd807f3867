"""The train engine on DeepSpeed's ZeRO, at stage 1, 2 or 3.

DeepSpeed is given the weights, grouped into sharding units, and not the model. It partitions them,
reduces their gradients and steps PyTorch's AdamW, while the forward pass stays the same as in any
other engine.
"""

import logging
import os
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rollbook_core.errors import ConfigError, first_line
from rollbook_core.models.causal_lm import CausalLM
from rollbook_core.models.vision.embedder import VisionEmbedder
from rollbook_core.weights.shards import Place, Shard
from rollbook_learner.engines.deepspeed_config import engine_config
from rollbook_learner.engines.local import MOMENTS
from rollbook_learner.engines.logprobs import FILLER, PackedBatch
from rollbook_learner.engines.sharded import ShardedEngine, ShardingUnit
from rollbook_learner.parallel.mesh import ParallelDims
from rollbook_learner.settings import LearnerSettings

_MAX_BUCKET_NUMEL = 1 << 27


class DeepSpeedEngine(ShardedEngine):
    def __init__(
        self,
        model: PreTrainedModel,
        embedder: VisionEmbedder | None,
        dtype: torch.dtype,
        settings: LearnerSettings,
        ranks: ParallelDims,
    ) -> None:
        super().__init__(model, embedder, dtype, settings, ranks)
        self._deepspeed = _import_deepspeed(self.device)
        self._config = engine_config(settings, bfloat16=dtype == torch.bfloat16)
        zero, trained = self._config["zero_optimization"], model.num_parameters(only_trainable=True)
        self._stage = zero["stage"]
        # Its default takes 2 GB in each backward pass, however little is trained.
        zero.setdefault("reduce_bucket_size", min(trained, _MAX_BUCKET_NUMEL))
        self.tensors = {
            n: v for n, v in model.state_dict(keep_vars=True).items() if n in self._aliases
        }
        self._shapes = {name: value.shape for name, value in self.tensors.items()}
        self._steps = 0
        try:
            self._deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
            self.optimizer = self._adamw(settings)
            self._engine = self._deepspeed.initialize(
                model=self._units(), optimizer=self.optimizer, config=self._config
            )[0]
        except (AssertionError, ValueError) as error:
            cause = " ".join(str(error).split()[:40]) or first_line(error)
            raise ConfigError(
                f"learner.deepspeed: DeepSpeed refuses the config: {cause}"
            ) from error

    def make_optimizer(self, settings: LearnerSettings) -> None:
        """DeepSpeed was initialised with one."""

    def load_tensor(self, name: str, full: Tensor) -> None:
        weight, full = self.tensors[name], full.to(self.device)
        with self._deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            weight.detach().copy_(full)
        if weight.requires_grad:
            self._set_state(weight, full.float(), "fp32_param")

    def finish_loading(self) -> None:
        with torch.no_grad(), self.autocast():
            self.lm = self._engine(lambda: CausalLM(self.model, self._embedder, self.device))
        # An update that changes nothing, as ZeRO has no moments to restore before its first.
        self.forward_backward([[FILLER]], lambda *_: None, lambda: None)
        self.optimizer_step(0.0, None)
        self._set_step_count(0)
        if self._stage < 3:  # it links the moments to the weights for its first group alone
            self._engine.optimizer._relink_hp_params_optimizer_state()

    def clear_gradients(self) -> None:
        """DeepSpeed does, at each step."""

    def optimizer_step(self, learning_rate: float, max_norm: float | None) -> float:
        zero = self._engine.optimizer
        zero.clip_grad = max_norm or 0.0
        for group in zero.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        if zero.overflow:
            return torch.nan
        self._steps += 1
        return float(self._engine.get_global_grad_norm())

    def full_tensor(self, name: str) -> Tensor:
        weight = self.tensors[name]
        if weight.requires_grad:
            return self._deepspeed.utils.safe_get_full_fp32_param(weight)
        with self._deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().clone()

    def own_shard(self, name: str, moment: str | None = None) -> Shard | None:
        weight, shape = self.tensors[name], self._shapes[name]
        if self._stage == 3 and isinstance(weight, nn.Parameter):
            values = self._partition(weight, moment)
            start = self.ranks.index * len(values)
            values = values[: max(0, shape.numel() - start)]  # the rest is padding
        elif not weight.requires_grad:
            return Shard.whole(name, weight.detach()) if self.ranks.is_leader else None
        elif fragment := getattr(weight, "_hp_mapping", None):
            values, start = fragment.get_hp_fragment(moment), fragment.lp_fragment_address.start
        else:
            return None
        place = Place(shape, [start], values.shape)
        return Shard(name, values.detach(), place, values.dtype) if len(values) else None

    def step_count(self, name: str) -> Tensor:
        return torch.tensor(float(self._steps))

    def load_optimizer_state(self, name: str, moments: dict[str, Tensor]) -> None:
        self._set_step_count(max(self._steps, int(moments["step"])))
        for key in MOMENTS:
            self._set_state(
                self.tensors[name], moments[key].to(self.device), "optimizer_state", key
            )

    def _units(self) -> ShardingUnit:
        """Show DeepSpeed the weights without their modules.

        It would hook each module, and expect every rank to call them equally often. It would
        also round the rotary frequencies to bfloat16.
        """
        layers = self._layers()
        inner = {id(weight) for layer in layers for weight in layer.parameters()}
        root = self._unit(weight for weight in self.model.parameters() if id(weight) not in inner)
        for number, layer in enumerate(layers):
            root.add_module(f"layer{number}", unit := self._unit(layer.parameters()))
            layer.forward = partial(unit, layer.forward)
        for value in self.model.buffers():
            value.data = value.to(self.device)
        return root

    def _unit(self, weights: Iterable[nn.Parameter]) -> ShardingUnit:
        unit = ShardingUnit()
        for number, weight in enumerate(weights):
            weight.data = torch.zeros(weight.shape, dtype=self.dtype, device=self.device)
            unit.register_parameter(f"weight{number}", weight)
        if self._stage == 3:  # at once, so that no rank ever has the whole model
            self._deepspeed.zero.Init(unit, config_dict_or_path=self._config, dtype=self.dtype)
        return unit

    def _forward(self, packed: list[PackedBatch]) -> Tensor:
        def run() -> Tensor:
            zero = self._zero_from_vision()
            return self._score_all(packed, [self.lm.tree_states(p.tree) for p in packed], zero)

        with self.computing():
            output: Tensor = self._engine(run)
        return output

    def _backward(self, loss: Tensor, is_last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(is_last)
        self._engine.backward(loss * self.ranks.size)  # it averages, and our losses are shares

    def _partition(self, weight: Any, moment: str | None) -> Tensor:
        """Return ZeRO-3's flat part of a weight. Its public getter would copy it to the GPU."""
        find = self._engine.optimizer._get_fp32_opt_state_partition
        part: Tensor = find(weight, True, moment)[0] if weight.requires_grad else weight.ds_tensor
        return part

    def _set_state(self, weight: Tensor, full: Tensor, what: str, *key: str) -> None:
        if self._stage < 3:
            getattr(self._deepspeed.utils, f"safe_set_full_{what}")(weight, full, *key)
            return
        # Its setter for whole tensors fails on a size that the ranks do not divide.
        padded = nn.functional.pad(full.flatten(), (0, -full.numel() % self.ranks.size))
        part = padded.chunk(self.ranks.size)[self.ranks.index]
        getattr(self._deepspeed.utils, f"safe_set_local_{what}")(weight, part, *key)

    def _set_step_count(self, steps: int) -> None:
        self._steps = steps
        for state in self.optimizer.state.values():
            state["step"].fill_(steps)


def _import_deepspeed(device: torch.device) -> ModuleType:
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = "0"  # each rank sees one GPU
    os.environ["RANK"] = str(torch.distributed.get_rank())
    os.environ["WORLD_SIZE"] = str(torch.distributed.get_world_size())
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute's build, not needed
    return deepspeed
