"""The exchange around split experts, on one rank. The layouts' tests run it on several."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rollbook_learner.parallel.collectives import ParallelGroup
from rollbook_learner.parallel.expert import _dispatch_and_combine
from tests.support.learning import gradient, make_groups, make_policy
from tests.support.mixtures import make_mixture, with_planted_experts
from tests.support.models import load

TOKENS, WIDTH, EXPERTS, K = 64, 32, 16, 8
ALONE = ParallelGroup()


class Waits(TorchDispatchMode):
    """Lists the operators at which a GPU would be waited for, as their result's size is data."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        waits = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operator.tags}
        if operator is torch.ops.aten.index.Tensor:
            waits = any(each is not None and each.dtype == torch.bool for each in arguments[1])
        if waits and "output_size" not in (options or {}):
            self.found.append(str(operator))
        return operator(*arguments, **options or {})


class Reads(TorchFunctionMode):
    """Adds the copies to the host, which on a CPU are no operator."""

    def __init__(self, found):
        super().__init__()
        self._found = found

    def __torch_function__(self, function, _types, arguments=(), options=None):
        if function in (torch.Tensor.tolist, torch.Tensor.cpu):
            self._found.append(function.__name__)
        return function(*arguments, **options or {})


def exchange():
    """Expert e multiplies by ±2 ** (e % 3), which is exact, so only the sums can round."""
    torch.manual_seed(0)
    states = torch.randn(TOKENS, WIDTH).bfloat16().requires_grad_()
    chosen = torch.rand(TOKENS, EXPERTS).topk(K).indices
    weights = (2.0 ** -torch.randint(4, (TOKENS, K))).bfloat16()
    factors = (2.0 ** (torch.arange(EXPERTS) % 3) * (-1) ** torch.arange(EXPERTS)).bfloat16()

    def experts(rows, ids, _weights):
        return rows * factors[ids]

    output = _dispatch_and_combine(experts, EXPERTS, ALONE, ALONE, states, chosen, weights)
    return states, output, (weights.double() * factors[chosen]).sum(1, keepdim=True)


def test_a_tokens_results_and_gradients_are_rounded_once():
    states, output, factor = exchange()
    assert torch.equal(output, (states.double() * factor).bfloat16())
    output.backward(upstream := torch.randn_like(output))
    assert torch.equal(states.grad, (upstream.double() * factor).bfloat16())


class Scatters(TorchDispatchMode):
    """Lists the operators that add to one place twice, which a GPU does in any order."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        if "index_put" in str(operator):
            places = torch.stack(arguments[1], 1)
            self.found += [str(operator)] * (len(places.unique(dim=0)) < len(places))
        elif "index_add" in str(operator) or "scatter" in str(operator):
            self.found.append(str(operator))
        return operator(*arguments, **options or {})


def test_no_sum_depends_on_the_order_of_a_gpus_threads():
    with Scatters() as scatters:
        exchange()[1].sum().backward()
    assert scatters.found == []


def test_a_layer_waits_for_the_device_once():
    with Waits() as waits, Reads(waits.found):
        exchange()[1].sum().backward()
    assert waits.found == ["tolist"]


def test_replay_and_its_metrics_add_no_wait(tmp_path):
    groups = with_planted_experts(make_groups(load(make_mixture(tmp_path)), [[3, 2]]))
    policy, waits = make_policy(tmp_path), Waits()
    block = policy.engine.model.model.layers[0].mlp
    forward, runs = block.forward, []

    def watched(states):
        if not torch.is_grad_enabled():  # the trial at the start
            return forward(states)
        runs.append(len(states))
        with waits, Reads(waits.found):
            return forward(states)

    block.forward = watched
    outcome, _ = gradient(policy, groups, output_router_logits=True)
    assert outcome.metrics["router/replayed"] == len(runs) == 1
    assert waits.found == []
