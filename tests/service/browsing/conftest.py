from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from rollbook.api.app import create_app
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.records import Played
from tests.support.showcase import Showcase


@pytest.fixture(scope="module", params=["embedded", "servers"])
def shown(request, tmp_path_factory, tiny_model):
    """A live run, and two others whose rows must never show. Tests leave it as it is."""
    embedded = request.param == "embedded"
    settings = StoreSettings() if embedded else request.getfixturevalue("new_server_store")()
    with (
        Store(settings, tmp_path_factory.mktemp("shown"), create=True) as store,
        ExitStack() as stack,
    ):
        store.backend.prepare()
        showcase = Showcase(stack, store, tiny_model)
        Played(stack, store, StalenessBudget(2, 0, 100), name="other").step()
        store.ensure_run("unstarted")
        yield showcase


@pytest.fixture(scope="module")
def client(shown):
    with TestClient(create_app(shown.store), base_url="http://127.0.0.1") as opened:
        yield opened
