"""Reading a model's files a layer at a time."""

import json

import pytest
import torch

from rollbook_core.errors import ModelError
from rollbook_core.models.settings import ModelSettings
from rollbook_core.weights.model_files import ModelFiles
from tests.support.models import load, make_model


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
