import json
import os
from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import settings

from rollbook_core.redaction import forget_secrets
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support import servers

os.environ["HF_HUB_OFFLINE"] = "1"
# Without keys or an endpoint, the S3 client would ask the cloud's metadata address, or AWS itself.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:1"
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    for mark in ("vllm", "wheel", "cluster"):
        if mark not in config.getoption("markexpr"):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(mark)])
            items[:] = [item for item in items if not item.get_closest_marker(mark)]


@pytest.fixture(autouse=True)
def _no_secrets_of_other_tests():
    yield
    forget_secrets()


@pytest.fixture
def no_compiler(monkeypatch):
    """Models then run on torch's own operators, as they do on a GPU."""
    monkeypatch.setattr("rollbook_core.models.kernels.compiled.build.library", lambda: None)


@pytest.fixture(params=["compiled", "torch"])
def either_kernels(request):
    if request.param == "torch":
        request.getfixturevalue("no_compiler")


@pytest.fixture
def write(tmp_path):
    """Write bytes, text, or a list of rows as JSONL, and return the path as text."""

    def write(content, name="tasks.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture(scope="session")
def new_server_store():
    """A function that returns settings for an empty Postgres database and MinIO bucket."""
    with ExitStack() as stack:
        try:
            new_database = stack.enter_context(servers.postgres())
            new_bucket = stack.enter_context(servers.minio())
        except servers.MissingServerError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))

        def new_store():
            return StoreSettings(database_url=new_database(), blob_url=new_bucket())

        new_store.postgres, new_store.minio = new_database.server, new_bucket.server
        yield new_store


@pytest.fixture(params=["embedded", "servers"])
def store_settings(request):
    embedded = request.param == "embedded"
    return StoreSettings() if embedded else request.getfixturevalue("new_server_store")()


@pytest.fixture
def store(store_settings, tmp_path):
    with Store(store_settings, tmp_path / "run", create=True) as opened:
        opened.backend.prepare()
        yield opened


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.models import make_model

    return make_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """A function from a family to the folder of a tiny vision-language model."""
    from tests.support.vision import make_vlm

    return cache(lambda family="qwen2_5_vl": make_vlm(tmp_path_factory.mktemp(family), family))
