"""Gradient checkpointing and activation offloading."""

import pytest
import torch

from rollbook_learner.engines.activations import offloading
from tests.support.learning import assert_same, gradient, make_groups, make_policy
from tests.support.models import load


@pytest.mark.parametrize("option", ["gradient_checkpointing", "activation_offloading"])
def test_saving_memory_changes_no_gradient(tiny_model, option):
    groups = make_groups(load(tiny_model), [[3, 40], [25, 7]])
    expected = gradient(make_policy(tiny_model), groups)[1]
    policy, calls = make_policy(tiny_model, **{option: True}), []
    policy.lm.model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: calls.append(1))
    assert_same(gradient(policy, groups, **{option: True})[1], expected)
    assert len(calls) == 1 + (option == "gradient_checkpointing")


def test_an_offloaded_activation_comes_back_with_its_strides():
    hooks, dense = offloading(), torch.randn(4, 64, 32)
    for value in (dense, dense.transpose(0, 1), dense[:1, :, :30].expand(8, -1, -1)):
        back = hooks.unpack_hook(hooks.pack_hook(value))
        assert back.equal(value)
        assert back.stride() == value.stride()
    assert hooks.pack_hook(dense)[1].data_ptr() != dense.data_ptr()
