from functools import cache

import pytest

from tests.support.vision import Studio, make_vlm


@pytest.fixture(scope="session")
def studio_for(tmp_path_factory):
    """Four layers, so that two come before the pruning and two after it."""
    shape = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"hidden_size": 128}
    return cache(lambda name: Studio(make_vlm(tmp_path_factory.mktemp(name), name, **shape)))


@pytest.fixture(params=["qwen2_5_vl", "idefics3"])
def studio(request, studio_for):
    return studio_for(request.param)


@pytest.fixture
def qwen(studio_for):
    return studio_for("qwen2_5_vl")
