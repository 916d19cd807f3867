"""Reading a model's files a layer at a time."""

import json

import pytest
import torch

from rollbook_core.errors import ModelError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.weights.model_files import ModelFiles
from rollbook_core.weights.shards import SHARDS, Shard, ShardFiles, write_shards
from tests.support.learning import make_policy
from tests.support.models import load, make_model
from tests.support.weights import save_as_model


def test_stored_weights_are_read_as_transformers_reads_them(tmp_path):
    folder = make_model(tmp_path, "qwen3_moe", dtype=torch.bfloat16)
    settings, expected = ModelSettings(name=str(folder)), load(folder).state_dict()
    torch.testing.assert_close(
        dict(ModelFiles(folder, settings, torch.float32).read(expected)), dict(expected)
    )

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 400}))
    with pytest.raises(ModelError, match="does not fit its config"):
        list(ModelFiles(folder, settings, torch.float32).read(expected))
    (folder / "config.json").write_text(json.dumps(config | {"decoder_sparse_step": 2}))
    with pytest.raises(ModelError, match="lacks 3 weights"):
        list(ModelFiles(folder, settings, torch.float32).read(expected))


def test_a_head_that_transformers_leaves_untied_is_saved(tmp_path):
    base = make_model(tmp_path / "base", "qwen2")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    saved = save_as_model(make_policy(base), tmp_path / "saved")
    torch.testing.assert_close(load(saved).state_dict(), load(base).state_dict())


@pytest.mark.parametrize("held", [torch.bfloat16, torch.float16, torch.float32])
def test_checksums_allow_for_the_precision_that_loads_the_files(held, tmp_path):
    values = torch.tensor([1e-7, 0.1, 3.0], dtype=torch.bfloat16)
    write_shards([Shard.whole("w", values)], tmp_path, SHARDS, 0, values.dtype)
    expected = ShardFiles(tmp_path).checksums(held)
    assert not expected.differing({"w": values.to(held)})
    assert expected.differing({"w": 2 * values.to(held)})
