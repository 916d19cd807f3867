"""The learner's files as tests want them: whole tensors, and model folders."""

from pathlib import Path

import torch

from rollbook.selftest.channel import Channel as Channel
from rollbook_core.weights.checksums import bits
from rollbook_core.weights.model_files import ModelFiles
from rollbook_core.weights.shards import ShardFiles


def read_tensors(folder, stem=""):
    files = ShardFiles(Path(folder), stem)
    return dict(files.read(files.names))


def save_as_model(policy, folder):
    """Write a fully trained policy as Transformers reads it."""
    policy.save_weights(folder)
    base = ModelFiles(Path(policy.settings.name), policy.settings, policy.engine.dtype)
    base.save_trained(ShardFiles(folder), folder)
    for file in folder.glob("shards-*"):
        file.unlink()
    return folder


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        assert ours[name].dtype == values.dtype, name
        assert torch.equal(bits(ours[name]), bits(values)), name
