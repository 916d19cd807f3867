"""Policy versions for an engine to load, and the reference models that it must then match."""

import shutil

import pytest

from rollbook_core.types import Weights
from tests.support.engines import LORA_RANK
from tests.support.models import load, make_adapter, make_model


@pytest.fixture(params=["full", "lora"])
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def saved(engine_model, tmp_path_factory):
    """For each kind, the folders of versions 1 to 3 and the references of versions 0 to 3."""
    base, root = engine_model, tmp_path_factory.mktemp("versions")
    full = {v: make_model(root / f"full{v}", seed=v) for v in (1, 2, 3)}
    lora = {v: make_adapter(root / f"lora{v}", base, seed=v, rank=LORA_RANK) for v in (1, 2, 3)}
    return {
        "full": (full, {0: load(base)} | {v: load(folder) for v, folder in full.items()}),
        "lora": (lora, {0: load(base)} | {v: load(base, folder) for v, folder in lora.items()}),
    }


@pytest.fixture
def models(saved, kind):
    return saved[kind][1]


@pytest.fixture
def publish(saved, kind, tmp_path):
    """Load a version, always from one path, which is deleted as soon as the engine allows."""

    async def publish(engine, version):
        folder = shutil.copytree(saved[kind][0][version], tmp_path / "weights")
        await engine.update(version, Weights(kind, folder))
        shutil.rmtree(folder)

    return publish
