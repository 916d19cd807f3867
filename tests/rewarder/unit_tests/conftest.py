import pytest

from tests.rewarder.support import scorer_of


@pytest.fixture(scope="session")
def scorer():
    with scorer_of({"name": "unit_tests", "timeout": 60}) as scorer:
        yield scorer


@pytest.fixture(scope="session")
def share_scorer():
    with scorer_of({"name": "unit_tests", "timeout": 60, "partial_credit": True}) as scorer:
        yield scorer
