import pytest

from tests.support.models import make_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)
