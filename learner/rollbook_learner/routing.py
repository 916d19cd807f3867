"""Routing replay: a mixture of experts is trained with the experts that the sampler chose.

A router's choice jumps when two of its scores cross, so rounding or a small update can send a token
to other experts than it was sampled with. Replay fixes the choice, and nothing else. The router
runs its own code, but its top-k over the experts returns the recorded ones, with their scores. So
the gate weights follow the model's own formula, whatever that is, and the router gets its gradient.

It all works by hooks, which last for one pass over some micro-batches. Every train engine runs the
trees in the order given, so a rank's first layer with experts marks the start of the next tree.
A checkpointed layer runs again in the backward pass, when other trees may have come between. So
each layer's output names its tree again as its gradient arrives.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollbook_core.errors import ModelError
from rollbook_core.models.experts import ExpertLayer, count_experts, expert_layers
from rollbook_learner.engines.local import TrainEngine
from rollbook_learner.engines.logprobs import FILLER, PackedBatch
from rollbook_learner.parallel.context import local_nodes

if TYPE_CHECKING:
    from rollbook_storage.queues.groups import Group

_UNRECORDED = -1


class _ForcedChoice(TorchFunctionMode):
    """Makes a top-k over the experts return `recorded`, for the tokens that have a record."""

    def __init__(self, recorded: Tensor, num_experts: int) -> None:
        super().__init__()
        self._recorded, self._num_experts = recorded, num_experts
        self._masked = self._unmasked = None
        self.own: Tensor | None = None  # what the router would have chosen

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: tuple[Any, ...] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*arguments, **options or {})
        if function is Tensor.masked_fill:
            self._masked, self._unmasked = result, arguments[0]
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, recorded = arguments[0], self._recorded
        if scores.shape[-1] != self._num_experts or result.indices.shape != recorded.shape:
            return result  # it chooses among groups of experts, or within one
        if scores is self._masked:  # a recorded expert may be in a group that is now left out
            scores = self._unmasked
        self.own = result.indices
        chosen = torch.where(recorded == _UNRECORDED, result.indices, recorded)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


class _Tree:
    """What is known of the nodes of one tree that this rank runs."""

    def __init__(self, batch: PackedBatch, engine: TrainEngine) -> None:
        tree, cp = batch.tree, engine.ranks.cp
        nodes = local_nodes(len(tree), cp)
        # A node counts once for each row that it serves, so that no figure depends on the packing.
        rows = np.bincount(np.concatenate(tree.paths))[nodes] * (not batch.is_filler)
        rows[max(0, len(tree) - cp.index * len(nodes)) :] = 0  # these only fill up the last part
        self.rows = torch.from_numpy(rows).to(engine.device)
        recorded = _experts_by_node(batch)
        self.experts = None
        if recorded is not None:
            self.experts = torch.from_numpy(recorded[nodes]).to(engine.device)
        self.layers_run: set[int] = set()


def _experts_by_node(batch: PackedBatch) -> np.ndarray | None:
    found = None
    for path, experts in zip(batch.tree.paths, batch.experts, strict=False):
        if experts is not None:
            if found is None:
                found = np.full((len(batch.tree), *experts.shape[1:]), _UNRECORDED, np.int16)
            found[path] = experts
    if found is not None and found.shape[-1] > 1:
        found[found[..., -1] == 0] = _UNRECORDED  # an engine leaves zeros in a layer that it missed
    return found


class Routing:
    """Replays and measures the routing of one train engine. Every rank must make the same calls."""

    def __init__(self, engine: TrainEngine, *, replays: bool, reports_load: bool) -> None:
        self._engine, self._reports_load = engine, reports_load
        self._num_experts = count_experts(engine.model.config)
        self._layers = expert_layers(engine.model) if self._num_experts else []
        is_wanted = replays and self._num_experts > 0
        self.replays = is_wanted and self._can_replay()
        self._must_warn = is_wanted and not self.replays and engine.ranks.is_leader
        self._loads: dict[int, Tensor] = {}  # by layer, the tokens that each expert got
        # Tokens in layers: all of them, those replayed, and those weighted by how much differed.
        self._totals = torch.zeros(3, dtype=torch.float64, device=engine.device)
        self._tree: _Tree
        self._choice: _ForcedChoice | None = None

    def warn_if_unable(self, groups: "Sequence[Group]") -> None:
        """Say so once, if the model cannot have replay and these groups were sampled from it."""
        origins = (record.trajectory.origin for group in groups for record in group.records)
        if self._must_warn and "policy" in origins:
            self._must_warn = False
            logging.getLogger(__name__).warning(
                "Training without routing replay: the routers of a %s model cannot be made to "
                "take the sampler's experts. Set model.routing_replay to false to accept that.",
                self._engine.model.config.model_type,
            )

    @contextmanager
    def applied(self, batches: Sequence[list[PackedBatch]]) -> Iterator[None]:
        """Replay and measure while the engine runs exactly these micro-batches."""
        trees = (_Tree(each, self._engine) for packed in batches for each in packed)

        def begin_tree(*_: object) -> None:
            self._tree = next(trees)

        with ExitStack() as hooks:
            for each in self._layers if self.replays or self._reports_load else ():
                if each is self._layers[0]:
                    hooks.enter_context(each.layer.register_forward_pre_hook(begin_tree))
                hooks.enter_context(each.layer.register_forward_hook(self._mark_output))
                count = partial(self._count, each.number)
                hooks.enter_context(each.experts.register_forward_pre_hook(count))
                if self.replays and (router := each.router):
                    force = partial(self._force, each.number)
                    hooks.enter_context(router.register_forward_pre_hook(force))
                    hooks.enter_context(router.register_forward_hook(self._free, always_call=True))
            yield

    def report(self) -> dict[str, float]:
        """Describe the tokens that were trained on since the last call."""
        if not (self.replays or self._reports_load):
            return {}
        loads = {number: counts.cpu().numpy() for number, counts in self._loads.items()}
        by_rank = self._engine.ranks.all_gather_object((self._totals.cpu().numpy(), loads))
        self._loads, self._totals = {}, torch.zeros_like(self._totals)
        tokens, replayed, differing = np.sum([totals for totals, _ in by_rank], 0)
        metrics = {}
        if replayed:
            metrics["router/replayed"] = replayed / tokens
            metrics["router/disagreement"] = differing / replayed
        by_layer: dict[int, np.ndarray] = {}
        for _, loads in by_rank:
            by_layer |= {number: by_layer.get(number, 0) + each for number, each in loads.items()}
        if by_layer:
            shares = np.array([counts / counts.mean() for counts in by_layer.values()])
            metrics["router/max_load"] = shares.max()
            metrics["router/idle_experts"] = (shares == 0).mean()
        return {name: float(value) for name, value in metrics.items()}

    def _mark_output(self, _layer: nn.Module, _inputs: object, output: Any) -> None:
        states, tree = output[0] if isinstance(output, tuple) else output, self._tree
        if states.requires_grad:
            states.register_hook(lambda _: setattr(self, "_tree", tree))

    def _force(self, number: int, _router: nn.Module, _inputs: object) -> None:
        self._choice = None
        if (experts := self._tree.experts) is not None:
            self._choice = _ForcedChoice(experts[:, number].long(), self._num_experts)
            self._choice.__enter__()

    def _free(self, *_: object) -> None:
        if self._choice is not None:
            self._choice.__exit__(None, None, None)

    def _count(self, number: int, _experts: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Counts stay on the device, which is never waited for."""
        tree, chosen, choice = self._tree, inputs[1], self._choice
        if choice is not None and choice.own is None:
            raise ModelError(
                f"model.routing_replay: the sampler's record does not fit the router of layer "
                f"{number}, which chooses {chosen.shape[-1]} experts. Set it to false."
            )
        if not torch.is_grad_enabled() or number in tree.layers_run:
            return
        tree.layers_run.add(number)
        self._totals[0] += tree.rows.sum()
        if choice is not None and choice.own is not None and tree.experts is not None:
            is_own = (chosen[:, :, None] == choice.own[:, None]).any(-1)
            self._totals[1] += (tree.rows * (tree.experts[:, number, 0] != _UNRECORDED)).sum()
            self._totals[2] += (tree.rows * (~is_own).double().mean(-1)).sum()
        if self._reports_load:
            load = self._loads.setdefault(number, tree.rows.new_zeros(self._num_experts))
            load.index_add_(0, chosen.flatten(), tree.rows[:, None].expand_as(chosen).flatten())

    def _can_replay(self) -> bool:
        trials = [_Trial(each, self._num_experts) for each in self._layers]
        with ExitStack() as hooks, torch.no_grad():
            for trial in trials:
                trial.install(hooks)
            self._engine.forward_backward([[FILLER]], lambda *_: None, lambda: None)
        own = [(each.layer.number, each.passed) for each in trials]
        by_rank = self._engine.ranks.all_gather_object(own)
        passed = any(by_rank) and all(ok for found in by_rank for _, ok in found)
        # A record has one choice for each layer.
        return passed and all(len(dict(found)) == len(found) for found in by_rank)


class _Trial:
    """Tries replay on one layer, during a pass of the model.

    Given its own choice, the router must return exactly what it returns by itself. Given another,
    the experts must be called with that one, and with a weight for each.
    """

    def __init__(self, layer: ExpertLayer, num_experts: int) -> None:
        self.layer, self._num_experts, self.passed = layer, num_experts, False
        self._planted: Tensor | None = None

    def install(self, hooks: ExitStack) -> None:
        if router := self.layer.router:
            hooks.enter_context(router.register_forward_hook(self._plant, with_kwargs=True))
            hooks.enter_context(self.layer.experts.register_forward_pre_hook(self._observe))

    def _plant(
        self, router: nn.Module, arguments: tuple[object], options: dict[str, object], plain: object
    ) -> object:
        def forced(experts: Tensor) -> Any:
            with _ForcedChoice(experts, self._num_experts):
                return router.forward(*arguments, **options)

        if not isinstance(plain, tuple) or not all(isinstance(each, Tensor) for each in plain):
            return plain
        own = next((each for each in plain if not each.is_floating_point()), None)
        if own is None or not all(map(torch.equal, forced(own), plain)):
            return plain
        self._planted = (own + self._num_experts // 2) % self._num_experts
        return forced(self._planted)

    def _observe(self, _experts: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._planted is not None and len(inputs) == 3:
            _, chosen, weights = inputs
            has_weights = bool((weights.isfinite() & (weights != 0)).all())
            self.passed = has_weights and torch.equal(chosen, self._planted)
